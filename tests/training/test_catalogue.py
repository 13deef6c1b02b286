"""A new kind of model is one Trainer and one entry in the catalogue."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from secagg.config.schema import Config
from secagg.experiments.runner import run_config
from secagg.training import catalogue, scores
from secagg.training.trainer import Trainer


class Constant:
    """A task with nothing of PyTorch's: predict one number, which at every site is 3."""

    label = 3.0


class ConstantTrainer(Trainer):
    def __init__(self, config, task):
        super().__init__(config)
        self.labels = np.full(5, task.label)

    def weight(self, site):
        return len(self.labels)

    def initial_model(self):
        return {"value": np.zeros(1, np.float32)}

    def train(self, model, site, round_, poison=None):
        return {"value": self.labels.mean(keepdims=True).astype(np.float32)}, {}

    def train_pooled(self, model, sites, round_):
        return self.train(model, 0, round_)[0]

    def predict(self, model, batches):
        return np.concatenate([np.full(len(batch), model["value"][0]) for batch in batches])

    def tally(self, what, model, site):
        part = scores.blank(classes=0)
        scores.add(part, self.predict(model, [self.labels]), self.labels)
        part["rows"] += len(self.labels)
        return part


def test_a_model_that_is_not_pytorchs_is_trained_attacked_and_scored(tmp_path, monkeypatch):
    kinds = catalogue.trainers() | {Constant: ConstantTrainer}
    monkeypatch.setattr(catalogue, "trainers", lambda: kinds)
    monkeypatch.setitem(sys.modules, "constant", SimpleNamespace(Constant=Constant, __spec__=None))
    config = Config(
        engine="inprocess",
        sites=4,
        rounds=1,
        task={"name": "constant:Constant"},
        filter={"rule": "none"},
        attack={"name": "scale", "count": 1, "options": {"factor": -1}},
    )
    (report,) = run_config(config, tmp_path, print).rounds
    assert report.metrics["mae"] == pytest.approx(1.5, abs=1e-3)  # the mean of 3, 3, 3 and -3
