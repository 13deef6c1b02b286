"""docs/by-hand.md, run as written on five hosts, with a cut link and a killed site."""

import json
import os
import re
import shutil
import signal
from contextlib import ExitStack, chdir
from pathlib import Path

import pytest

from secagg.protocol.reasons import Cause
from tests.commands import secagg
from tests.services.hosts import HUB_ADDRESS, Host, eventually, kill

MANUAL = Path(__file__).parents[2] / "docs/by-hand.md"
HOSPITALS = ("north", "east", "south", "west")
PUBLIC = ("*.bulletin.json", "*.request.json", "plan.json")


class Federation:
    def __init__(self, folder, stack):
        self.blocks = re.findall(r"```sh\n# (.*?)\n(.*?)```", MANUAL.read_text(), re.DOTALL)
        self.hub = Host(folder / "hub", stack)
        self.hub.run(f"ip address add {HUB_ADDRESS}/32 dev lo")
        self.at = {
            name: Host(folder / name, stack, ORG=name, HUB=f"{HUB_ADDRESS}:9092")
            for name in HOSPITALS
        }
        for number, host in enumerate(self.at.values(), 1):
            host.wire_to(self.hub, number)
        self.services = {}

    def follow_through(self, words):
        """Run the manual's next blocks, up to the one with these words."""
        while True:
            where, script = self.blocks.pop(0)
            hosts = {
                "at each hospital": list(self.at.values()),
                "on the coordinator's machine": [self.hub],
            }.get(where) or [self.at[where.removeprefix("at ")]]
            started = {host: host.start(script) for host in hosts}
            if re.search(r"secagg (submit|\w+ start)", script):
                self.services |= {host.folder.name: each for host, each in started.items()}
            else:
                for host, process in started.items():
                    assert process.wait(300) == 0, host.output()
                self._pass_files_on()
            if words in script:
                return

    def agree_on_the_next_plan(self):
        with chdir(self.hub.folder):
            secagg("plan propose study.toml *.bulletin.json --set rounds=1 --out plan-2.json")
            for host in self.at.values():
                secagg(f"plan sign {host.folder}/root plan-2.json --yes")
            for folder in ("coordinator", *(host.folder / "site" for host in self.at.values())):
                assert "a run is under way" in secagg(f"accept {folder} *.bulletin.json")

    def rounds(self):
        path = self.hub.folder / "results/summary.json"
        return json.loads(path.read_text())["rounds"] if path.exists() else []

    def round_without(self, site):
        return eventually(lambda: next((r for r in self.rounds() if site in r["excluded"]), None))

    def metrics(self):
        request = r"GET /metrics HTTP/1.0\r\n\r\n"
        return self.hub.run(f"exec 3<>/dev/tcp/127.0.0.1/9464; printf '{request}' >&3; cat <&3")

    def _pass_files_on(self):
        hosts = [self.hub, *self.at.values()]
        paths = [path for host in hosts for pattern in PUBLIC for path in host.folder.glob(pattern)]
        newest = {path.name: path for path in sorted(paths, key=lambda p: p.stat().st_mtime_ns)}
        for path in newest.values():
            for host in hosts:
                if host.folder != path.parent:
                    shutil.copy2(path, host.folder)


@pytest.fixture
def federation(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("needs root, to make network namespaces")
    with ExitStack() as stack:
        yield Federation(tmp_path, stack)


@pytest.mark.long
def test_four_hospitals_train_a_model_through_an_outage_and_a_crash(federation):
    hub, west = federation.hub, federation.at["west"]
    federation.follow_through("coordinator start")
    assert "Up to 1 may be missing" in west.output()
    eventually(lambda: "coordinator listening" in hub.output())
    federation.follow_through("secagg submit")
    run = federation.services["hub"]
    eventually(federation.rounds, 300)
    assert federation.rounds()[0]["accepted"] == sorted(HOSPITALS)

    hub.run("ip link set south down")
    assert federation.round_without("south")["causes"]["south"] == Cause.ABSENT
    os.killpg(run.pid, signal.SIGSTOP)  # or the rounds would be over before the link is back
    hub.run("ip link set south up")
    eventually(lambda: 'secagg_site_connected{site="south"} 1.0' in federation.metrics())
    federation.agree_on_the_next_plan()
    os.killpg(run.pid, signal.SIGCONT)
    done = len(federation.rounds())
    eventually(lambda: len(federation.rounds()) > done + 1)

    kill(federation.services["west"])
    west.start("secagg site start site --coordinator $HUB")
    assert federation.round_without("west")["causes"]["west"] == Cause.ABSENT
    os.killpg(run.pid, signal.SIGSTOP)
    eventually(lambda: 'secagg_site_connected{site="west"} 1.0' in federation.metrics())
    os.killpg(run.pid, signal.SIGCONT)

    assert run.wait(300) == 0, hub.output()
    rounds = federation.rounds()
    assert [each["status"] for each in rounds] == ["completed"] * 12
    assert all(len(each["excluded"]) <= 1 for each in rounds)
    assert rounds[-1]["accepted"] == sorted(HOSPITALS)
    assert rounds[-1]["metrics"]["accuracy"] > 0.9
    metrics = federation.metrics()
    assert "secagg_rounds_done 12.0" in metrics
    assert 'secagg_site_reply_bytes{site="east",step="train"}' in metrics
    assert "secagg_site_second_connection_seconds{" not in metrics  # a restart is not one

    federation.follow_through("secagg status")
    assert "run in" in hub.output() and "completed, 12 of 12 rounds done" in hub.output()
    assert "round 1/1" in hub.run("secagg submit coordinator --out second")
    federation.follow_through("accept coordinator west")
    assert federation.blocks == []
    eventually(lambda: "does not admit this site" in west.output())
    assert "west: revoked" in hub.run("secagg status coordinator")
