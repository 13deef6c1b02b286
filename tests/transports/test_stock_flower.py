"""The shipped app under Flower's own SuperLink and SuperNodes, started as the manual says."""

import os
import re
import shutil
import signal
import ssl
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import Message, RecordDict

from secagg import provision
from secagg.engines.environment import quiet_environment
from secagg.engines.local_grid import LocalGrid
from secagg.protocol.steps import Step
from secagg.protocol.wire import Packet
from secagg.reports.auditing import audit
from secagg.transports.flower import transport
from secagg.transports.links import Trip
from tests.services.hosts import BIN, eventually
from tests.services.test_proxy import certify, free_port, nginx_line
from tests.test_project import ROOT, blocks

MANUAL = "docs/flower.md"
SITES = ("site-0", "site-1", "site-2")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Start a command in a party's folder, which is its home too."""
    monkeypatch.chdir(tmp_path)

    def stop(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def start(party, script):
        environment = quiet_environment(tmp_path / party)
        environment["PATH"] = f"{BIN}:{environment['PATH']}"
        command = ["bash", "-ec", f"exec >>log 2>&1\n{script}"]
        process = subprocess.Popen(command, cwd=party, env=environment, start_new_session=True)
        stack.callback(stop, stack.enter_context(process))
        return process

    with ExitStack() as stack:
        yield start


@pytest.mark.long
def test_the_example_trains_under_stock_flower(start):
    outer, inner = free_port(), free_port()
    project, connection = blocks(MANUAL, "toml")
    switches, link, node, run, listing = (
        line.partition("  #")[0].replace("8000", str(inner))
        for line in blocks(MANUAL, "sh")[0].splitlines()
    )
    provision("all", sites=len(SITES))
    for folder in ("hub/app", "hub/.flwr", *SITES):
        Path(folder).mkdir(parents=True)
    for party, folder in {"hub": "coordinator", **{s: f"sites/{s}" for s in SITES}}.items():
        Path("all", folder).rename(f"{party}/fed")
    shutil.rmtree("all")
    shutil.copy(ROOT / "examples/flower_app.py", "hub/app")
    Path("hub/app/pyproject.toml").write_text(project.replace("rounds = 2", "rounds = 1"))
    Path("hub/.flwr/config.toml").write_text(connection.replace("8000", str(inner)))
    certify("hub", "localhost", certify("ca", "authority"))

    start("hub", nginx_line(ROOT / MANUAL, outer, inner))
    start("hub", f"{switches}\n{link}")
    for number, site in enumerate(SITES):
        shutil.copy("ca.pem", site)
        own = node.replace("hub.north.example:443", f"localhost:{outer}")
        start(site, f"{switches}\n{own.replace('id=0', f'id={number}')} --port {free_port()}")
    eventually(lambda: all("SuperNode ID" in Path(site, "log").read_text() for site in SITES))
    start("hub", f"{switches}\n{run}\n{listing} --format json").wait(1200)

    shown = Path("hub/log").read_text()
    assert re.search(r"slope (2\.9|3\.0)", shown) and "finished:completed" in shown, shown
    assert "secagg: excluded" not in shown
    (log,) = Path("hub/runs").glob("*/audit.jsonl")
    assert "whole: 1 round" in list(audit(log))[-1]
    for site in SITES:
        (kept,) = Path(site, "fed/models").glob("*/model.safetensors")
        assert kept.read_bytes() == log.with_name("model.safetensors").read_bytes()
    route, trust = "/v1/control/list-runs", ssl.create_default_context(cafile="ca.pem")
    asking = {"headers": {"content-type": "application/protobuf"}, "trust_env": False}
    assert httpx.post(f"http://127.0.0.1:{inner}{route}", **asking).status_code == 200
    assert (
        httpx.post(f"https://localhost:{outer}{route}", verify=trust, **asking).status_code == 404
    )


@pytest.mark.parametrize(("earlier", "answered"), [(0.001, False), (60, True)])
def test_nodes_that_are_always_slow_get_time_to_hear_of_the_end(monkeypatch, earlier, answered):
    monkeypatch.setattr(transport, "_FAREWELL_TIMEOUT", 0.001)
    grid = LocalGrid(lambda message, _: Message(message.content, reply_to=message), 1)
    polls = iter([lambda _: time.sleep(0.01) or []] * 3 + [grid.pull_messages])
    slow = SimpleNamespace(push_messages=grid.push_messages, pull_messages=lambda m: next(polls)(m))
    trips = [Trip(site="", step="hello", seconds=earlier, request_bytes=1, reply_bytes=1)]
    farewell = {str(grid.get_node_ids()[0]): Packet(Step.LEAVE, 1, b"leave")}
    ((_, reply),) = transport.GridTransport(slow, "train", 60, RecordDict(), trips).exchange(
        farewell
    )
    assert isinstance(reply, Packet) == answered
