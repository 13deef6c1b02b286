"""`secagg run`, as a user starts it."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from secagg.config.loading import find_config, load_config
from secagg.engines.switches import SWITCHES
from secagg.experiments.runner import run_config
from secagg.reports.auditing import audit

SECAGG = Path(sys.executable).with_name("secagg")
SMALL = ("--set", "rounds=2", "--set", "sites=4")
UNDISTURBED = ("engine=inprocess", "aggregation.scheme=mask", "aggregation.referee=false")
RESULTS = {
    "report.html",
    "rounds.csv",
    "tensorboard",
    "resolved.toml",
    "versions.json",
    "audit.jsonl",
    "receipts",
    "engine.log",
    "links.jsonl",
    "model.safetensors",
    "summary.json",
}


def secagg(*arguments, cwd):
    return subprocess.run([SECAGG, "run", *arguments], cwd=cwd, capture_output=True, text=True)


def in_this_process(name, out, *overrides):
    return run_config(load_config(find_config(name), ["engine=inprocess", *overrides]), out, print)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize("config", ["quickstart", "ckks"])
def test_the_quickstart_learns_and_excludes_only_its_attacker(tmp_path, config):
    done = secagg(config, "--engine", "inprocess", "--set=rounds=6", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    (out,) = (tmp_path / "runs").iterdir()
    result, model = summary(out), out / "model.safetensors"
    assert (result["format"], result["status"], len(result["rounds"])) == (1, "completed", 6)
    assert all(list(round_["excluded"]) == ["site-9"] for round_ in result["rounds"])
    assert result["rounds"][-1]["metrics"]["accuracy"] >= 0.90
    assert result["model_sha256"] == hashlib.sha256(model.read_bytes()).hexdigest()
    assert load_file(model)["1.weight"].shape == (64, 64)
    assert done.stdout.count("excluded site-9: ") == done.stdout.count("× the median length") == 6


@pytest.mark.skipif(not shutil.which("swtpm"), reason="needs swtpm and tpm2-tools")
def test_a_site_whose_measurement_was_changed_is_kept_out(tmp_path):
    (round_,) = in_this_process("attested", tmp_path, "sites=4", "rounds=1").rounds
    assert round_.accepted == ["site-0", "site-1", "site-2"]
    assert "the plan takes only tpm-emulated from site-3" in round_.excluded["site-3"]
    assert "its PCR 7 is" in (tmp_path / "engine.log").read_text()
    assert "\n".join(audit(tmp_path)).count(": tpm-emulated evidence") == 3


def test_with_no_filter_the_same_attack_wins(tmp_path):
    in_this_process("quickstart", tmp_path, "filter.rule=none", "rounds=6")
    assert summary(tmp_path)["rounds"][-1]["metrics"]["accuracy"] < 0.30


def test_fashion_mnist(tmp_path, fashion_mnist):
    in_this_process("fashion-mnist", tmp_path, "rounds=2", "sites=4", f"data.path={fashion_mnist}")
    assert summary(tmp_path)["rounds"][-1]["metrics"]["accuracy"] > 0.25


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.toml"], "there is no file missing.toml"),
        (["quickstart", "--engine", "cloud"], "engine: Input should be"),
        (["quickstart", "--set", "filter.[bold]=1"], "filter.[bold]: unknown key"),
        (["quickstart", "--set", "attack.name=x", "--engine=inprocess"], "nothing named 'x'"),
        (["fashion-mnist", "--set", "data.path=nowhere"], "data.path: there is no folder"),
        (["quickstart", "--out", "taken"], "already holds summary.json"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(tmp_path, arguments, cause):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/summary.json").write_text("earlier")
    done = secagg(*arguments, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("error: "), cause in line) == (1, True, True)
    assert (tmp_path / "taken/summary.json").read_text() == "earlier"


def test_a_run_in_which_every_round_is_void_fails(tmp_path):
    options = ("--engine=inprocess", "--set=aggregation.min_sites=4", "--out=.")
    done = secagg("quickstart", *SMALL, *options, cwd=tmp_path)
    assert (done.returncode, summary(tmp_path)["status"]) == (1, "failed")
    assert "void: too few sites: 3 were accepted" in done.stdout


def processes_marked(mark):
    """Each live process that inherited `mark`, with its environment."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            entries = path.read_text(errors="replace").split("\0")
        except OSError:
            continue
        if f"SECAGG_TEST_MARK={mark}" in entries:
            found[int(path.parent.name)] = dict(entry.partition("=")[::2] for entry in entries)
    return found


def listening_addresses(pids):
    sockets = set()
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
            sockets.add(os.path.realpath(descriptor).rpartition("socket:")[2].strip("[]"))
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in sockets}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("engine", "setting", "ending", "resumed_on"),
    [
        # Its updates are larger than the gate's limit on one request.
        ("local", "model.hidden=[30000]", signal.SIGKILL, "local"),
        ("simulation", "aggregation.scheme=ckks", signal.SIGINT, "simulation"),
    ],
)
@pytest.mark.long
def test_an_engine_that_is_killed_leaves_nothing_behind_and_resumes_to_the_same_model(
    tmp_path, engine, setting, ending, resumed_on
):
    settings = ["filter.rule=none", "sites=3", "rounds=3", "attack.count=0", "training.steps=2"]
    config = ["local", *(f"--set={each}" for each in (*settings, setting))]
    kill_in_second_round([*config, "--engine", engine], tmp_path, ending)
    done = secagg(*config, "--engine", resumed_on, "--resume", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    (out,) = (tmp_path / "runs").iterdir()
    alone = load_config(find_config("local"), [*settings, setting, *UNDISTURBED])
    assert summary(out) == run_config(alone, tmp_path / "alone", print).model_dump()
    assert {path.name for path in out.iterdir()} == RESULTS
    assert "3 of 3 sites signed" in list(audit(out, receipts=[out / "receipts"]))[-1]


def kill_in_second_round(arguments, tmp_path, ending):
    # The product must set the switches itself, so the test's own are taken away.
    environment = {name: value for name, value in os.environ.items() if name not in SWITCHES}
    # A shell's background job ignores SIGINT, and would hand that on.
    command = ["env", "--default-signal=INT", SECAGG, "run", *arguments]
    environment |= {"SECAGG_TEST_MARK": str(tmp_path), "SPT_NOENV": "1", "https_proxy": "unused"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as run:
        try:
            next(line for line in run.stdout if line.startswith(b"round"))
            children = processes_marked(tmp_path)
            del children[run.pid]
            assert len(children) > 3
            for child in children.values():
                home = Path(child["HOME"])
                assert child.items() >= SWITCHES.items()
                assert (home / "ray_bootstrap_config.yaml").exists()
                assert home != Path.home()
                assert "https_proxy" not in child
            loopback = {"0100007F", "0000000000000000FFFF00000100007F", f"{1 << 24:032X}"}
            assert set() < listening_addresses(children) <= loopback
            time.sleep(0.2)
        finally:
            run.send_signal(ending)
    deadline = time.monotonic() + 60
    while processes_marked(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert processes_marked(tmp_path) == {}
    assert not home.parent.exists()
    (out,) = (tmp_path / "runs").iterdir()
    assert summary(out)["status"] == ("interrupted" if ending == signal.SIGINT else "running")


def test_a_run_whose_output_is_closed_says_that_it_was_interrupted(tmp_path):
    command = [SECAGG, "run", "quickstart", "--engine=inprocess", "--out=out", "--set=sites=4"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as run:
        next(line for line in run.stdout if line.startswith(b"round"))
        run.stdout.close()
    assert summary(tmp_path / "out")["status"] == "interrupted"
