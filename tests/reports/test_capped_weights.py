"""Honest sites of very different sizes: who is told of a capped weight, and what to do about it."""

import html
import json
import re
import warnings

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg

from secagg import InMemoryFederation, SecureMod, SecureStrategy, provision
from secagg.config.schema import Config
from secagg.engines.local_grid import LocalGrid
from secagg.experiments.runner import run_config
from tests.attacks import tasks
from tests.commands import enrol_everyone, secagg
from tests.transports.apps import client_app, initial_arrays

SIZES = (20, 20, 20, 400)
CAPPED = "site-3 claimed a weight of 400 and counts as 60"


def test_weights_given_in_memory_count_in_full():
    updates = [np.full(200, value) for value in (1.0, 1.0, 1.0, 2.0)]
    with warnings.catch_warnings(action="error"):
        result = InMemoryFederation(4, filter="norm").aggregate(updates, SIZES)
    np.testing.assert_allclose(result.mean, 860 / 460, rtol=1e-5)


@pytest.mark.parametrize(
    ("declared", "told"),
    [
        (None, f"{CAPPED}, the cap on a claim;.* `weights=` to `provision`"),
        ((20, 20, 20, 60), f"{CAPPED}, as the plan declares;.* `weights=` to `provision`"),
        (SIZES, None),
    ],
)
def test_a_flower_app_is_told_to_provision_with_weights(tmp_path, caplog, declared, told):
    def claim(site, content):
        content["metrics"]["num-examples"] = SIZES[site]
        return content

    folder = provision(tmp_path, sites=4, weights=declared)
    grid = LocalGrid(client_app([SecureMod(folder)], claim), 4)
    SecureStrategy(FedAvg(fraction_evaluate=0), folder).start(grid, initial_arrays(), num_rounds=1)
    assert re.search(told, caplog.text) if told else "claimed a weight" not in caplog.text


def test_a_run_on_one_machine_declares_the_weights_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "ROWS", SIZES)
    config = tasks.config_for("Signals", filter={"rule": "auto"})
    (report,) = run_config(config, tmp_path, lambda report: None).rounds
    assert "site-3" in report.accepted
    assert not [warning for warning in report.warnings if "weight" in warning]


def test_the_terminal_and_the_report_tell_a_deployment_to_enrol_the_weight(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "ROWS", SIZES)
    # As `plan propose` leaves a plan on the sites' own data, when none was enrolled with a weight.
    plan = Config.plan
    monkeypatch.setattr(Config, "plan", lambda config, weights=None, **more: plan(config, **more))
    (tmp_path / "run.toml").write_text(
        'engine = "inprocess"\nsites = 4\nrounds = 2\ntraining.steps = 2\n'
        'task.name = "tests.attacks.tasks:Signals"'
    )
    terminal = secagg(f"run {tmp_path}/run.toml --out {tmp_path}/out")
    page = html.unescape((tmp_path / "out/report.html").read_text())
    for shown in (terminal, page):
        assert len(re.findall(f"{CAPPED}.*`secagg org enrol .* --weight 400`", shown)) == 1


def test_enrolling_a_site_again_with_its_weight_declares_it_in_the_next_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    enrol_everyone()
    secagg("org enrol east-root east.request.json --weight 400")
    own = "--set data.split=own --set task.name=tests.attacks.tasks:Signals --set attack.count=0"
    secagg(f"plan propose local *.bulletin.json {own} --out plan.json")
    sites = json.loads((tmp_path / "plan.json").read_text())["sites"]
    assert (sites["east"]["weight"], sites["west"].get("weight")) == (400, None)
