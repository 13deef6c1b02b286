"""A deployment with a relay, as real processes: once by hand, and once through the board."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from secagg import SecAggError
from secagg.reports.comparison import StoredRun
from tests.commands import SITES, enrol_everyone, secagg
from tests.services.hosts import BIN, eventually, kill

pytestmark = pytest.mark.long

SMALL = "local --set attack.count=0 --set rounds=2"
ANYWHERE = "127.0.0.1:0"


class Service:
    def __init__(self, stack, name, line):
        self._log = Path(f"{name}.log")
        with self._log.open("w") as log:
            command = [BIN / "secagg", *line.split()]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        stack.callback(kill, self.process)

    def output(self):
        return self._log.read_text()

    def says(self, pattern, seconds=300):
        def found():
            assert self.process.poll() is None, self.output()
            return re.search(pattern, self.output())

        return eventually(found, seconds)

    def address(self):
        return self.says(r"listening on (\S+)\n")[1]


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield lambda name, line: Service(stack, name, line)
    assert not [log for log in tmp_path.glob("*.log") if "Traceback" in log.read_text()]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def accepted_in(out):
    return [each["accepted"] for each in json.loads((out / "summary.json").read_text())["rounds"]]


def test_a_relay_is_enrolled_by_bulletins_serves_and_is_revoked(start):
    enrol_everyone()
    secagg("org init carrier-root --name carrier")
    secagg("relay init near --name near --org carrier.bulletin.json")
    secagg("org enrol carrier-root near.request.json")
    secagg(f"plan propose {SMALL} *.bulletin.json")
    for name in (*SITES, "carrier"):
        secagg(f"plan sign {name}-root plan.json --yes")
    for folder in ("hub", "near", *SITES):
        secagg(f"accept {folder} *.bulletin.json")
    options = f"--listen {ANYWHERE} --metrics {ANYWHERE} --page {ANYWHERE}"
    hub = f"--coordinator {start('hub', f'coordinator start hub {options}').address()}"
    assert "it admits east, north, west" in secagg(f"relay check near {hub}")
    assert "near, a relay: not connected" in secagg("status hub")

    relay = start("near", f"relay start near {hub} --listen {ANYWHERE}")
    via = f"{hub} --relay {relay.address()}"
    assert "with the certificate of near" in secagg(f"site check east {via}")
    for name in ("east", "west"):
        start(name, f"site start {name} {via}")
    eventually(lambda: secagg("status hub").count(": connected") == 3, 300)
    assert "\nrunning" in secagg("status near")
    with pytest.raises(SecAggError, match="needs 3 sites, and these are not connected: north"):
        secagg("submit hub --out too-few --timeout 2")

    start("north", f"site start north {hub}")
    secagg("submit hub --out first")
    assert accepted_in(Path("first")) == [sorted(SITES)] * 2
    assert relay.output().count("answered gather") == 2
    assert StoredRun.read(Path("first")).sites == sorted(SITES)
    assert "near, a relay: software evidence" in secagg("audit verify first")

    kill(relay.process)
    eventually(lambda: "near, a relay: not connected" in secagg("status hub"))
    assert "waiting" not in secagg("submit hub --out second")
    assert accepted_in(Path("second")) == [sorted(SITES)] * 2

    secagg("org revoke carrier-root near")
    secagg("accept hub carrier.bulletin.json")
    assert "near, a relay: revoked" in secagg("status hub")
    assert "does not admit this relay's key" in secagg(f"relay check near {hub}", status=1)


def test_a_relay_joins_the_board_and_is_in_the_jobs_that_want_it(start):
    address, near = free_address(), free_address()
    options = f"--address {address} --listen {address} --metrics {ANYWHERE} --page {ANYWHERE}"
    hub = start("hub", f"host --dir north --name north {options}")
    hub.address()
    join = "join north/coordinator/invitation.txt"
    for name in SITES:
        start(name, f"{join} --dir {name} --name {name} --relay {near}").says("waiting for a job")
    relay = start("relay", f"{join} --dir east --serve-relay {near}")
    relay.says("east-relay is waiting for a job")

    for number, settings in enumerate(("", "--without east-relay", "--set seed=1"), 1):
        proposed = secagg(f"job propose {SMALL} {settings} --dir north")
        code = re.search(r"code of this plan is (\S+)", secagg("job show --dir north"))[1]
        for name in SITES:
            secagg(f"job approve --code {code} --dir {name}")
        out = Path("north", hub.says(rf"(?s)(.*? is done: (results/\S+)){{{number}}}")[2])
        assert accepted_in(out) == [sorted(SITES)] * 2
        assert ("with the relays east-relay" in proposed) == (number != 2)
        assert ("east-relay, a relay" in secagg(f"audit verify {out}")) == (number != 2)
    assert relay.output().count("answered gather") == 4
    assert "east-relay, a relay: connected" in secagg("status north/coordinator")
    secagg("relay check east/relay")
