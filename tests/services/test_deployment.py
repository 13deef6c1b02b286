"""docs/deployment.md, run as written: four hospitals, each in a network namespace of its own."""

import json
import os
import re
import signal
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.commands import secagg
from tests.services.hosts import HUB_ADDRESS, Host, eventually, kill

MANUAL = Path(__file__).parents[2] / "docs/deployment.md"
HOSPITALS = ("north", "east", "south", "west")


class Federation:
    """No file passes between its hosts. Only the invitation does, as a variable."""

    def __init__(self, folder, stack):
        self.blocks = re.findall(r"```sh\n# at (.*?)\n(.*?)```", MANUAL.read_text(), re.DOTALL)
        self.at = {
            name: Host(folder / name, stack, ORG=name, HUB=f"{HUB_ADDRESS}:9092")
            for name in HOSPITALS
        }
        self.north = self.at["north"]
        self.north.run(f"ip address add {HUB_ADDRESS}/32 dev lo")
        for number, name in enumerate(HOSPITALS[1:], 1):
            self.at[name].wire_to(self.north, number)
        self.commands = Counter()

    def next_block(self, words):
        where, script = self.blocks.pop(0)
        assert words in script
        names = HOSPITALS if where == "each hospital" else [where]
        self.commands.update(list(names) * script.count("secagg "))
        return names, script

    def start_next(self, words):
        names, script = self.next_block(words)
        invitation = self.north.folder / "coordinator/invitation.txt"
        known = f"INVITATION={invitation.read_text()}" if invitation.exists() else ""
        return {name: self.at[name].start(known + script) for name in names}

    def run_next(self, words):
        names, line = self.next_block(words)
        for name in names:
            self.at[name].call(line)

    def runs(self):
        paths = sorted(self.north.folder.glob("results/*/summary.json"), key=os.path.getmtime)
        return [json.loads(path.read_text()) | {"folder": path.parent} for path in paths]

    def await_jobs(self, count):
        eventually(lambda: self.north.output().count(" is done: results/") == count, 400)


@pytest.fixture
def federation(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("needs root, to make network namespaces")
    with ExitStack() as stack:
        yield Federation(tmp_path, stack)


def test_four_hospitals_join_and_run_two_jobs_through_a_restart(federation):
    north, hosts = federation.north, federation.at.values()
    coordinator = federation.start_next("secagg host")["north"]
    eventually(lambda: "coordinator listening" in north.output())
    sites = federation.start_next("secagg join")
    eventually(lambda: all("is waiting for a job" in host.output() for host in hosts))
    federation.run_next("job propose")
    federation.run_next("job approve")
    assert federation.commands == {"north": 4, "east": 2, "south": 2, "west": 2}
    assert len({re.search(r"code of this plan is (\S+)", host.output())[1] for host in hosts}) == 1

    eventually(federation.runs, 400)
    kill(coordinator)
    assert federation.runs()[0]["status"] != "completed"
    coordinator = north.start("secagg host")
    eventually(lambda: north.output().count("coordinator listening") == 2)
    federation.commands.clear()
    federation.run_next("job propose")  # so the second job is agreed while the first goes on
    federation.run_next("job approve")
    assert federation.commands == {"north": 1, "east": 2, "south": 1, "west": 1}
    federation.await_jobs(2)

    first, second = federation.runs()
    assert [each["status"] for each in first["rounds"]] == ["completed"] * 5
    assert first["rounds"][-1]["metrics"]["accuracy"] > 0.85
    assert [each["accepted"] for each in second["rounds"]] == [sorted(HOSPITALS)] * 2
    for run in (first, second):
        model = (run["folder"] / "model.safetensors").read_bytes()
        for host in hosts:
            assert model in map(Path.read_bytes, host.folder.glob("site/models/*/model.*"))
        roots = " ".join(f"--trust {host.folder}/root/bulletin.json" for host in hosts)
        secagg(f"audit verify {run['folder']} {roots}")
    assert federation.at["west"].call("secagg job list").count(": done") == 2

    federation.run_next("secagg remove west")
    assert federation.blocks == []
    eventually(lambda: "or it was removed" in federation.at["west"].output())
    for process in (coordinator, *sites.values()):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(60)
    for host in hosts:
        assert "Traceback" not in host.output()
        assert not re.search(r"secagg-\w{56}", host.output())  # a log is no place for an invitation
