"""A strategy that a config names by its import string."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg
from safetensors.numpy import load_file

from secagg import SecAggError
from secagg.config.loading import load_config
from secagg.experiments.runner import run_config
from tests.commands import agree, enrol_everyone, secagg

MANUAL = (Path(__file__).parents[2] / "docs/strategies.md").read_text()
SMALL = ["engine=inprocess", "sites=3", "rounds=2", "training.steps=2", "model.hidden=[]"]


class Crash(BaseException):
    pass


class Forgetful(FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


class Shrinking(FedAvg):
    def aggregate_train(self, server_round, replies):
        return ArrayRecord([np.zeros(1)]), None


class Swapping(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        arrays["1.bias"] = ArrayRecord([np.ones(10, np.float32)])["0"]
        return super().configure_train(server_round, arrays, config, grid)


class Private(DifferentialPrivacyClientSideFixedClipping):
    def __init__(self):
        super().__init__(FedAvg(), noise_multiplier=1, clipping_norm=0.1, num_sampled_clients=3)


@pytest.fixture(autouse=True)
def manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.delitem(sys.modules, "my_strategy", raising=False)
    toml, python = re.search(
        r"toml\n(\[strategy\]\nname = \"my.*?)```\s+```python\n(.*?)```", MANUAL, re.S
    ).groups()
    Path("run.toml").write_text(toml)
    Path("my_strategy.py").write_text(python)


def run(out, *overrides, show=print, resume=False):
    config = load_config(Path("run.toml"), [*SMALL, "filter.rule=none", *overrides])
    run_config(config, Path(out), show, resume=resume)
    return load_file(f"{out}/model.safetensors")


def crash(report):
    raise Crash


def named(name):
    return f"strategy.name={name}", "strategy.options={}"


def test_it_takes_its_step_and_keeps_its_state_across_a_crash():
    first, second = (run(f"plain{n}", *named("FedAvg"), f"rounds={n}") for n in (1, 2))
    with pytest.raises(Crash):
        run("own", show=crash)
    for name, found in run("own", resume=True).items():
        np.testing.assert_allclose(found, 0.3 * first[name] + 0.7 * second[name], atol=1e-6)


def test_one_that_cannot_restore_its_state_is_not_resumed():
    with pytest.raises(Crash):
        run("own", *named(f"{__name__}:Forgetful"), show=crash)
    with pytest.raises(SecAggError, match="has no load_state_dict"):
        run("own", *named(f"{__name__}:Forgetful"), resume=True)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (named("Fedavg"), "choose from FedAvg"),
        (named("my_strategy.py:Averaged"), 'give "module:Class"'),
        (named("pathlib:Path"), "not a subclass"),
        (named("nowhere:Strategy"), "No module named 'nowhere'"),
        (named("flwr.serverapp.strategy:FedMedian"), "needs individual updates"),
        (named(f"{__name__}:Shrinking"), "the model's names and shapes"),
        (named(f"{__name__}:Swapping"), "the model as it is"),
        (named(f"{__name__}:Private"), "sites would not clip.*privacy.epsilon"),
        (named("flwr.serverapp.strategy:FedProx"), 'would not pull.*"FedProx"'),
        (["strategy.mean_only=false"], "set strategy.mean_only = true"),
        (["strategy.options={kep=1}"], "unexpected keyword argument 'kep'"),
        (["strategy.name=FedAdam", "strategy.options={eta='1'}"], "eta must be a number"),
    ],
)
def test_one_that_cannot_work_is_refused_with_the_cause(overrides, cause):
    with pytest.raises(SecAggError, match=cause):
        run("own", *overrides)


def test_a_plan_cannot_make_anyone_import_it_but_a_coordinator_that_pins_it():
    enrol_everyone()
    agree("--set strategy.name=my_strategy:Averaged")
    assert "coordinator alone RUNS" in secagg("plan sign north-root plan.json --yes")
    with pytest.raises(SecAggError, match="runs my_strategy:Averaged, and the policy does not pin"):
        secagg("submit hub")
    assert "my_strategy" not in sys.modules
