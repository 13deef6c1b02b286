"""A site's own log and metrics."""

import json
import logging
import re
import subprocess
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import pytest
from flwr.app import ArrayRecord, Message
from flwr.serverapp.strategy import FedAvg
from prometheus_client.parser import text_string_to_metric_families

from secagg import SecAggError, SecureMod, SecureStrategy, provision
from secagg.engines.local_grid import LocalGrid
from secagg.errors import logger
from secagg.protocol.wire import Packet
from secagg.services.events import LogFormat, log_event, start_log
from secagg.services.site_watch import SiteWatch
from secagg.storage.disk import folder_lock
from secagg.storage.party_folder import STATE
from secagg.transports.flower import records
from tests.commands import SITES, agree, enrol_everyone, secagg
from tests.services.hosts import BIN, eventually
from tests.transports import apps

DOCS = (Path(__file__).parents[2] / "docs/monitoring.md").read_text("utf-8")
FORGED = "one\n2030-01-01T00:00:00.000Z info    two\r\x1b[2J\u2028three"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Start the log as a service does, and afterwards put pytest's own back."""
    monkeypatch.chdir(tmp_path)
    loggers = (logging.root, logging.getLogger("flwr"), logger)
    levels = [each.level for each in loggers]

    def start_in(form, file=Path("site.log")):
        for each in loggers:
            monkeypatch.setattr(each, "handlers", [])
        start_log(file, form)
        return file

    yield start_in
    logging.captureWarnings(False)
    for each, level in zip(loggers, levels, strict=True):
        each.setLevel(level)


def entries(file):
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()]


def read(url):
    return httpx.get(url, timeout=60).raise_for_status().text


def samples(url):
    families = text_string_to_metric_families(read(url))
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


@pytest.mark.parametrize("form", LogFormat)
def test_no_words_and_no_traceback_make_a_second_line(start, form):
    file = start(form)
    log_event("rejected", FORGED)
    try:
        raise ValueError(FORGED)
    except ValueError:
        logger.exception("failed")
    first, second = file.read_text("utf-8").splitlines()
    assert first.isprintable() and second.isprintable()
    assert "ValueError" in second
    if form is LogFormat.JSON:
        assert json.loads(first)["message"] == FORGED


def test_a_log_follows_rotation_and_outlasts_its_folder(start, capsys):
    Path("logs").mkdir()
    file = start(LogFormat.JSON, Path("logs/site.log"))
    assert file.stat().st_mode & 0o007 == 0
    file.rename("old.log")
    log_event("first", "")
    assert [each["event"] for each in entries(file)] == ["first"]
    Path("logs").rename("gone")
    log_event("second", "")
    assert json.loads(capsys.readouterr().err)["event"] == "second"
    Path("logs").mkdir()
    log_event("third", "")
    assert [each["event"] for each in entries(file)] == ["third"]


def test_a_log_that_cannot_be_written_is_named(start):
    with pytest.raises(SecAggError, match=r"--log: cannot write absent/site\.log: No such file"):
        start(LogFormat.TEXT, Path("absent/site.log"))


def watched(watch, folder, spoil=lambda site, content: content):
    """A grid of four sites, of which the last is watched."""
    app = apps.client_app([SecureMod(folder)], spoil)

    def node(message, context):
        if context.node_config["partition-id"] < apps.SITES - 1:
            return app(message, context)
        return watch.answering(message, partial(app, message, context))

    return LocalGrid(node, apps.SITES)


def test_a_site_logs_how_it_fared_in_each_round(start, tmp_path):
    folder, watch = provision(tmp_path / "fed", apps.SITES), SiteWatch("site-3")
    shifts = iter([0.2, 100, None])

    def spoil(site, content):
        if site == 3:
            if (shift := next(shifts)) is None:
                raise OSError("the scanner is off")
            tensors = content["arrays"].to_torch_state_dict()
            tensors["0.weight"] += shift
            content["arrays"] = ArrayRecord(tensors)
        return content

    file = start(LogFormat.JSON)
    strategy = SecureStrategy(FedAvg(fraction_evaluate=0), folder)
    strategy.start(watched(watch, folder, spoil), apps.initial_arrays(), 3)
    own = {each["event"]: each for each in entries(file) if "step" in each}
    assert [own[event]["round"] for event in ("rejected", "passed_over", "failed")] == [1, 2, 3]
    assert "the median" in own["rejected"]["reason"]
    assert "the scanner is off" in own["failed"]["traceback"]
    count = watch.registry.get_sample_value
    assert count("secagg_own_verdicts_total", {"verdict": "rejected"}) == 1
    assert count("secagg_own_failures_total", {"cause": "failed"}) == 1
    assert count("secagg_own_round") == 2


@pytest.mark.parametrize("step", ["confirm", FORGED])
def test_an_unsigned_request_gives_no_verdict_and_no_label(start, tmp_path, step):
    watch = SiteWatch("site-3")
    grid, file = watched(watch, provision(tmp_path / "fed", apps.SITES)), start(LogFormat.JSON)
    content = records.packet_records(Packet(step, 1, b"unsigned"))
    grid.send_and_receive([Message(content, grid.get_node_ids()[-1], "train")])
    assert [(each["event"], each["step"]) for each in entries(file)] == [
        ("refused", "confirm" if step == "confirm" else "other")
    ]


@pytest.mark.long
def test_a_deployed_run_is_seen_from_the_coordinator_and_from_a_site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    enrol_everyone()
    agree("--set rounds=2")
    with ExitStack() as stack:

        def service(line, **options):
            process = subprocess.Popen([BIN / "secagg", *line.split()], text=True, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        ports = "--listen 127.0.0.1:0 --metrics 127.0.0.1:0 --page 127.0.0.1:0"
        said = service(f"coordinator start hub {ports}", stdout=subprocess.PIPE).stdout
        scraped, address, page = re.findall(r"127\.0\.0\.1:\d+", said.readline() + said.readline())
        options = f"--coordinator {address} --metrics 127.0.0.1:0 --log-format json --log"
        for site in SITES:
            service(f"site start {site} {options} {site}.log")
        run, west = service("submit hub --out results"), Path("west.log")
        eventually(lambda: west.exists() and '"training"' in west.read_text(), 300)
        with folder_lock(Path("west", STATE)):  # so it stays connected, and cannot answer
            waiting = r"training: step \w+, for \d+ s, waiting for west\n"
            eventually(lambda: re.search(waiting, secagg("status hub")))
            eventually(lambda: "Waiting for west." in read(f"http://{page}/"))
        assert run.wait(300) == 0
        eventually(lambda: "Completed after 2 of 2 rounds" in read(f"http://{page}/"))

        log = entries(Path("east.log"))
        own = samples(log[0]["url"])
        central = samples(f"http://{scraped}/metrics")
    assert [each["round"] for each in log if each["event"] == "accepted"] == [1, 2]
    assert {"started", "connected", "training", "answered", "model"} <= {e["event"] for e in log}
    assert own["secagg_own_connected",] == 1
    assert own["secagg_own_round",] == own["secagg_own_rounds_begun",] == 2
    uploads = [e["bytes"] for e in log if e["event"] == "answered" and e["step"] == "train"]
    assert own["secagg_own_sent_bytes_total", "train"] == sum(uploads)
    assert central["secagg_site_reply_bytes", "east", "train"] == uploads[-1] > uploads[0]
    names = {key[0].removeprefix("secagg_") for key in (*own, *central)}
    assert {name for name in names | {e["event"] for e in log} if f"`{name}`" not in DOCS} == set()
