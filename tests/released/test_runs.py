"""Runs and models of the first release still verify, resume and predict."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from secagg import SecAggError
from tests.commands import secagg


def rounds_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())["rounds"]


def outline(report):
    return report["status"], report["accepted"], list(report["excluded"])


def test_a_finished_run_verifies_long_after_its_tokens_expired(unpack):
    printed = unpack("finished", days_later=7305)["printed"]
    limit = "it proves whose sum each round was allowed to open, not that a model was made of it\n"
    assert {line: secagg(line).replace(limit, "") for line in printed} == printed


def test_a_finished_run_with_an_altered_log_is_refused(unpack):
    unpack("finished")
    log = Path("run/audit.jsonl")
    log.write_bytes(log.read_bytes().replace(b"training 2", b"training 3"))
    with pytest.raises(SecAggError, match="signature"):
        secagg("audit verify run")


def test_a_finished_runs_config_runs_again_and_the_two_compare(unpack):
    unpack("finished")
    secagg("run run/resolved.toml --out again")
    assert list(map(outline, rounds_of("again"))) == list(map(outline, rounds_of("run")))
    assert_close("again", "run")
    accuracy = rounds_of("run")[-1]["metrics"]["accuracy"]
    assert f"{accuracy:.1%}" in secagg("compare run")
    secagg("compare run again --out both.html")
    assert "again" in Path("both.html").read_text()


def assert_close(ours, theirs):
    """Training gives other last bits on another CPU."""
    new, old = (load_file(Path(folder, "model.safetensors")) for folder in (ours, theirs))
    assert new.keys() == old.keys()
    for name, values in old.items():
        np.testing.assert_allclose(new[name], values, atol=1e-4)


@pytest.mark.parametrize("name", ["masks", "table", "ckks"])
def test_a_run_killed_in_its_second_round_resumes_to_the_released_model(unpack, monkeypatch, name):
    command = unpack(f"killed-{name}")["command"]
    # The referee stays in this process: another would go by the real clock, and so would TLS.
    monkeypatch.setattr("secagg.engines.apps.referee_process", lambda *_: nullcontext())
    (first,) = rounds_of("run")
    secagg(f"{command} --out run --resume")
    new, old = rounds_of("run"), rounds_of("resumed")
    assert {key: new[0][key] for key in first} == first
    # The sites had trained before the kill, so this model is the same on any CPU.
    assert new[1]["model_sha256"] == old[1]["model_sha256"]
    assert new[1]["excluded"] == old[1]["excluded"]
    assert list(map(outline, new)) == list(map(outline, old))
    assert_close("run", "resumed")
    findings = secagg("audit verify run --receipts run/receipts")
    assert findings.count("(training 2)") == 1  # the round went on, and did not start again


def test_a_strike_from_before_the_kill_leads_to_the_same_quarantine(unpack):
    secagg(f"{unpack('killed-masks')['command']} --out run --resume")
    assert rounds_of("run")[2]["excluded"] == rounds_of("resumed")[2]["excluded"]
    assert "in quarantine" in rounds_of("run")[2]["excluded"]["site-3"]


@pytest.mark.parametrize("kind", ["class", "number"])
def test_a_table_model_predicts_what_it_predicted(unpack, kind):
    unpack("tables")
    secagg(f"predict {kind} new.csv --out now.csv")
    old = pd.read_csv(f"{kind}/predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[old.columns], old, atol=1e-5)
