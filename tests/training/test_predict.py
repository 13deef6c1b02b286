"""`secagg predict` rebuilds the run's own model, or refuses."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from secagg import Task
from secagg.errors import ConfigError
from secagg.storage.model_file import model_bytes, read_model
from tests.commands import secagg

CONFIG = """
engine = "inprocess"
sites = 3
rounds = 1
filter.rule = "none"
data = { name = "table", path = "rows.csv", label = "y", scaling = { a = [0, 1], b = [0, 1] } }
"""


class Frozen(Task):
    def model(self):
        return nn.Sequential(nn.Linear(2, 8).requires_grad_(False), nn.Linear(8, 2))


class Personal(Frozen):
    local_tensors = ("1.bias",)


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 2)), columns=["a", "b"])
    frame.assign(y=frame.a > frame.b).to_csv("rows.csv", index=False)
    return torch.tensor(frame.to_numpy(), dtype=torch.float32)


def write_config(name, *lines):
    Path(name).write_text("\n".join([CONFIG, *lines]))


def risks(folder, config):
    Path("p.csv").unlink(missing_ok=True)
    secagg(f"predict {folder} rows.csv --config {config} --out p.csv")
    return pd.read_csv("p.csv").iloc[:, -1]


def risks_by_torch(rows, *files):
    module = Frozen().model()
    for file in files:
        module.load_state_dict(load_file(file), strict=False)
    return module(rows).softmax(1)[:, 1].detach()


def test_a_config_that_builds_other_frozen_layers_is_refused(rows):
    save_file(Frozen().model().state_dict(), "init.safetensors")
    write_config("other.toml", task := f'task.name = "{__name__}:Frozen"')
    write_config("own.toml", task, 'model.init = "init.safetensors"')
    secagg("run own.toml --out out")
    wanted = risks_by_torch(rows, "init.safetensors", "out/model.safetensors")
    model, card = read_model(path := Path("out/model.safetensors"))
    for _ in range(2):
        np.testing.assert_allclose(risks("out", "own.toml"), wanted, atol=1e-5)
        with pytest.raises(ConfigError, match="other frozen layers"):
            risks("out", "other.toml")
        card.pop("frozen", None)  # as the first release wrote it
        path.write_bytes(model_bytes(model, card))


def test_a_site_predicts_with_its_own_local_tensors(rows):
    save_file(Frozen().model().state_dict(), "init.safetensors")
    write_config("c.toml", f'task.name = "{__name__}:Personal"', 'model.init = "init.safetensors"')
    secagg("run c.toml --out out")
    wanted = risks_by_torch(rows, "init.safetensors", *Path("out/sites/site-2").iterdir())
    np.testing.assert_allclose(risks("out/sites/site-2", "c.toml"), wanted, atol=1e-5)
    with pytest.raises(ConfigError, match="lacks the tensors that stay at each site"):
        risks("out", "c.toml")


def test_a_private_runs_own_config_predicts():
    write_config("private.toml", "privacy.epsilon = 8")
    secagg("run private.toml --out out")
    assert risks("out", "private.toml").between(0, 1).sum() == 90


def test_the_run_and_predict_warn_that_weighted_probabilities_are_not_risks(caplog):
    write_config("weighted.toml", 'training.class_weights = "balanced"')
    assert "are not risks" in secagg("run weighted.toml --out out")
    assert "are not risks" in Path("out/report.html").read_text()
    risks("out", "weighted.toml")
    assert "are not risks" in caplog.text
