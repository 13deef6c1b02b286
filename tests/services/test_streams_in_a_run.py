"""Whole runs on the `local` engine, in which a link breaks, a site floods, or a relay cheats."""

import resource
import subprocess
from contextlib import ExitStack

import pytest

from secagg.config.defaults import to_run
from secagg.config.loading import find_config, load_config
from secagg.engines import local
from secagg.engines.apps import prepared_apps
from tests.services.links import link

pytestmark = pytest.mark.long

UPLOAD = 4 * (65 * 1024 + 1025 * 1024 + 1025 * 10)
CAP = 2**29  # on the coordinator's service

FLOODING = """
import sys, httpx, numpy, pathlib
from secagg.enrolment import tls
from secagg.services.flower_runtime.node_auth import signed_headers
from secagg.transports.streams.client import StreamClient

send, folder = StreamClient.send, pathlib.Path(sys.argv[-2])
url = sys.argv[-1].replace("--coordinator=", "https://") + "/v1/fleet/push-object"

def flood(self, name, upload, deadline):
    headers = signed_headers(tls.read_key(folder / tls.NODE_KEY))
    with httpx.Client(verify=tls.pinning(folder), headers=headers, timeout=60) as http:
        assert {http.post(url, content=bytes(2**23)).status_code for _ in range(80)} == {413}
    send(self, name, numpy.zeros(2**32, "u1").data, deadline)

StreamClient.send = flood
"""

ALTERING = """
from secagg.protocol import relay

raw = relay.raw
relay.raw = lambda words: raw(words + 99 * (len(words) == UPLOAD // 4))
""".replace("UPLOAD", str(UPLOAD))


def run(folder, monkeypatch, settings, changed=None, route=str):
    """`changed` gives the code that a party runs before it starts."""
    popen, reports = subprocess.Popen, []

    def start(command, **pipes):
        for party, code in (changed or {}).items():
            if any(word.endswith(f"/{party}") for word in command):
                main = "import runpy; runpy.run_module('secagg.cli.main', run_name='__main__')"
                command = [*command[:2], "-c", f"{code}\n{main}", *command[4:]]
        process = popen(command, **pipes)
        if "coordinator" in command:
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (CAP, CAP))
        return process

    common = ["rounds=2", "sites=5", "model.hidden=[1024, 1024]", "training.learning_rate=0.05"]
    config = to_run(load_config(find_config("local"), [*common, *settings]))
    (out := folder / "out").mkdir(parents=True)
    with monkeypatch.context() as patch, prepared_apps(config, folder, out, reports.append) as apps:
        patch.setattr(local.subprocess, "Popen", start)
        local.serve(apps, route)
    return reports


def test_a_cut_link_costs_little_and_a_flooding_site_only_its_own_place(tmp_path, monkeypatch):
    with ExitStack() as stack:
        wires = []

        def route(address):  # the first site gets the model, and is then cut in its upload
            wires.append(stack.enter_context(link(address, None if wires else 1.95 * UPLOAD)))
            return wires[-1].address

        settings = ["attack.count=0", 'aggregation.judge="coordinator"']
        reports = run(tmp_path, monkeypatch, settings, {"site-4": FLOODING}, route)
    for report in reports:
        assert report.accepted == [f"site-{site}" for site in range(4)]
        assert "more than the plan allows" in report.excluded["site-4"]
    assert wires[0].cuts == 1 and wires[0].bytes - wires[1].bytes < UPLOAD / 10


def test_a_relay_that_alters_is_named_and_the_model_is_the_same(tmp_path, monkeypatch):
    direct = run(tmp_path / "direct", monkeypatch, [])
    relayed = run(tmp_path / "relayed", monkeypatch, ["relays=2"], {"relay-1": ALTERING})
    assert [each.model_sha256 for each in relayed] == [each.model_sha256 for each in direct]
    assert [list(each.excluded) for each in relayed] == [["site-4"]] * 2
    (named,) = (each for report in relayed for each in report.warnings if "relay-" in each)
    assert named.startswith("relay-1 is expelled")
