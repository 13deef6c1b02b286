"""A network with batch norm, through a whole run."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from torch import nn

from secagg import Task
from secagg.config.loading import find_config, load_config
from secagg.experiments.runner import run_config
from secagg.reports.auditing import audit

SMALL = ["engine=inprocess", "sites=5", "rounds=3", "training.steps=8", "attack.count=0"]
UNEQUAL = ["data.split=dirichlet", "training.learning_rate=0.05"]


class Normalised(Task):
    def model(self):
        layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(8 * 6 * 6, 10))


def run(out, *overrides):
    task = f"task.name={__name__}:Normalised"
    config = load_config(find_config("quickstart"), [*SMALL, *UNEQUAL, task, *overrides])
    return run_config(config, out, lambda report: None), load_file(out / "model.safetensors")


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
def test_with_no_attacker_the_filter_leaves_the_model_of_plain_fedavg(tmp_path, scheme):
    _, plain = run(tmp_path / "plain", "baseline=fedavg")
    summary, filtered = run(tmp_path / "filtered", f"aggregation.scheme={scheme}")
    assert [report.excluded for report in summary.rounds] == [{}] * 3
    for name, values in plain.items():
        np.testing.assert_allclose(filtered[name], values, atol=1e-4, err_msg=name)
    assert "the log is whole" in list(audit(tmp_path / "filtered"))[-1]


def test_under_privacy_the_variances_stay_positive_and_the_run_names_the_layer(tmp_path):
    summary, model = run(tmp_path, "filter.rule=none", "privacy.epsilon=4")
    assert (model["1.running_var"] > 0).all()
    assert any("'1.running_var': GroupNorm" in each for each in summary.rounds[0].warnings)


@pytest.mark.long
def test_a_site_that_lowers_a_variance_by_twice_the_usual_length_harms_nothing(tmp_path):
    attack = "sites=6", "attack.count=1", "attack.name=running-statistics", "attack.options={}"
    summary, model = run(tmp_path / "attacked", *attack, "rounds=8")
    honest, _ = run(tmp_path / "honest", "sites=6", "rounds=8")
    assert (model["1.running_var"] > 0).all()
    assert list(summary.rounds[-1].excluded) == ["site-5"]
    assert summary.rounds[-1].metrics["accuracy"] > honest.rounds[-1].metrics["accuracy"] - 0.03
