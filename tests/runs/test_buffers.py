"""A task's buffers under names of its own, and its half-precision tensors, through a whole run."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from secagg import Ruling
from secagg.config.schema import Config
from secagg.experiments.runner import run_config
from secagg.training.catalogue import load_trainer
from tests.attacks.tasks import Signals, config_for
from tests.commands import enrol_everyone, secagg

PARAMETERS = {"hidden.weight_orig", "hidden.bias", "head.weight", "head.bias"}
SEEN = []


def recording(seen):
    SEEN.append(set(seen.tensors.names))
    return Ruling()


class _Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.utils.spectral_norm(nn.Linear(28, 16)), nn.Linear(16, 2)
        self.register_buffer("ema[0]", torch.zeros(()))
        self.register_buffer("table", torch.linspace(1, 2, 16))

    def forward(self, inputs):
        hidden = self.hidden(inputs.flatten(1)) * self.table
        if self.training:
            self.get_buffer("ema[0]").lerp_(hidden.detach().mean(), 0.1)
        return self.head(hidden.relu())


class Tracking(Signals):
    """Spectral norm's vectors, a moving average near zero, and a constant table."""

    def model(self):
        return _Tracking()


class Shrinking(Signals):
    """Its variance is a parameter, which training lowers."""

    def model(self):
        module = super().model()
        module.spread = nn.Parameter(torch.full((2,), 0.01))
        module.register_forward_hook(lambda own, _, out: out + 0 * own.spread)
        module.spread.register_hook(lambda _: 2 * module.spread.detach())
        return module


class Half(Signals):
    def model(self):
        module = super().model()
        module.register_buffer("level", torch.tensor([1, -torch.inf], dtype=torch.float16))
        return module


def config_of(task, *attack, **settings):
    return config_for("Signals", *attack, **settings).changed(task={"name": f"{__name__}:{task}"})


def run(config, out, **more):
    return run_config(config, out, lambda report: None, **more)


def test_the_rule_sees_none_of_a_tasks_buffers(tmp_path):
    run(config_of("Tracking", filter={"rule": f"{__name__}:recording"}), tmp_path)
    assert SEEN[-1] == PARAMETERS


@pytest.mark.long
def test_honest_sites_with_such_buffers_all_stay_in_and_get_fedavgs_model(tmp_path):
    summary = run(config_of("Tracking", rounds=12, filter={"rule": "norm"}), tmp_path / "ours")
    run(config_of("Tracking", rounds=12, baseline="fedavg"), tmp_path / "plain")
    assert [report.excluded for report in summary.rounds] == [{}] * 12
    ours, plain = (load_file(tmp_path / each / "model.safetensors") for each in ("ours", "plain"))
    for name, values in plain.items():
        np.testing.assert_allclose(ours[name], values, atol=1e-4, err_msg=name)


def test_one_site_cannot_change_a_constant_table(tmp_path):
    attack = "running-statistics", {"tensor": "table", "length": 0.5}
    config = config_of("Tracking", *attack, filter={"rule": "auto"})
    run(config, tmp_path)
    start = load_trainer(config).initial_model()["table"]
    np.testing.assert_array_equal(load_file(tmp_path / "model.safetensors")["table"], start)


def test_a_site_that_attacks_spectral_norms_vector_is_left_out(tmp_path):
    attack = "running-statistics", {"tensor": "*weight_u", "length": 40}
    config = config_of("Tracking", *attack, filter={"rule": f"{__name__}:recording"})
    assert list(run(config, tmp_path).rounds[0].excluded) == ["site-3"]


def test_a_run_whose_plan_names_no_buffers_resumes_under_that_plan(tmp_path, monkeypatch):
    def interrupt(report):
        raise KeyboardInterrupt

    config = config_of("Tracking", rounds=2, filter={"rule": f"{__name__}:recording"})
    plan = Config.plan
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Config, "plan", lambda own, weights=None, buffers=(): plan(own, weights))
        run_config(config, tmp_path, interrupt)
    SEEN.clear()
    assert run(config, tmp_path, resume=True).status == "completed"
    assert "table" in SEEN[0]


def proposed(task, more=""):
    settings = f"--set task.name={task} --set attack.count=0 {more}"
    secagg(f"plan propose local *.bulletin.json {settings} --out plan.json")
    return json.loads(Path("plan.json").read_text())


@pytest.fixture
def enrolled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    enrol_everyone()


@pytest.mark.parametrize("split", ["iid", "own"])
def test_a_proposed_plan_names_the_buffers_for_its_signers(enrolled, split):
    named = proposed(f"{__name__}:Tracking", f"--set data.split={split}")["filter"]["statistics"]
    assert sorted(named) == ["ema[[]0]", "hidden.weight_u", "hidden.weight_v", "table"]


def test_a_proposer_who_lacks_the_sites_code_gets_a_plan_and_a_warning(enrolled, caplog):
    assert "statistics" not in proposed("not_here:Task", "--set data.split=own")["filter"]
    assert "filter.statistics" in caplog.text


def test_a_plan_in_the_first_format_can_be_proposed_again(enrolled):
    plan = proposed(f"{__name__}:Tracking") | {"format": 1}
    del plan["filter"]["statistics"]
    Path("plan.json").write_text(json.dumps(plan))
    assert proposed(f"{__name__}:Tracking") == plan


def test_a_variance_that_is_no_buffer_takes_no_step_with_momentum(tmp_path):
    rule = {"rule": "norm", "variances": ["spread"]}
    run(config_of("Shrinking", filter=rule, strategy={"name": "FedAdam"}), tmp_path)
    spread = load_file(tmp_path / "model.safetensors")["spread"]
    assert ((spread > 0) & (spread < 0.005)).all()


def test_under_privacy_a_step_leaves_such_a_variance_positive(tmp_path):
    settings = {
        "filter": {"rule": "none", "variances": ["spread"]},
        "strategy": {"name": "FedAdam", "options": {"eta": 1.0}},
        "privacy": {"epsilon": 1000.0, "clip": 0.001},
    }
    run(config_of("Shrinking", rounds=4, **settings), tmp_path)
    assert (load_file(tmp_path / "model.safetensors")["spread"] > 0).all()


def test_a_site_loads_a_value_beyond_half_precision_as_the_largest_and_not_as_infinity():
    trainer = load_trainer(config_of("Half"))
    model = {**trainer.initial_model(), "level": np.array([1e6, -np.inf], np.float32)}
    assert trainer.train(model, 0, 1)[0]["level"].tolist() == [65504, -np.inf]
