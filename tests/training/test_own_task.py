"""A user's own model, through the real protocol."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from secagg import SecAggError
from secagg.config.loading import load_config
from secagg.errors import ConfigError
from secagg.experiments.runner import run_config
from secagg.training.catalogue import load_trainer

EXAMPLES = Path(__file__).parents[2] / "examples"
TASK = """
import torch
from torch import nn
from torch.utils.data import TensorDataset
import secagg

class Unreadable(TensorDataset):
    def __getitem__(self, row):
        return self.read(row)

    def read(self, row):
        raise OSError("no such scan")

class Mine(secagg.Task):
    classes = ["no", "yes"]

    def __init__(self, fails=""):
        self.fails = fails

    def model(self):
        frozen, first, second = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        frozen.requires_grad_(False)
        second.weight = first.weight
        middle = nn.BatchNorm1d(6), nn.Dropout(0.1)
        return nn.Sequential(frozen, first, *middle, second, nn.Linear(6, 2))

    def data(self, site, path):
        if self.fails == "data":
            raise KeyError("patient 1234")
        inputs = torch.randn(40, 4, generator=torch.Generator().manual_seed(site))
        labels = (inputs[:, 0] > 0).long()
        kind = Unreadable if self.fails == "reading" else TensorDataset
        return kind(inputs[:32], labels[:32]), TensorDataset(inputs[32:], labels[32:])

    def loss(self, outputs, targets, class_weights):
        self.steps = getattr(self, "steps", 0) + outputs.requires_grad
        if self.fails == "later" and self.steps > self.sites:  # past the rehearsal
            raise KeyError("patient 1234")
        return super().loss(outputs, targets, class_weights)
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    (tmp_path / "mine.py").write_text(TASK)
    (tmp_path / "mine.toml").write_text(
        'engine = "inprocess"\nsites = 3\nrounds = 2\nfilter.rule = "none"\n'
        'task.name = "mine.py:Mine"\ntraining.batch_size = 8'
    )
    yield lambda *overrides: load_config(tmp_path / "mine.toml", overrides)
    sys.modules.pop("mine", None)


def test_batch_norm_is_averaged_and_frozen_and_tied_parameters_are_not_sent(config, tmp_path):
    summary = run_config(config("strategy.name=FedAdam"), tmp_path / "out", print)
    model = load_file(tmp_path / "out/model.safetensors")
    assert not {"0.weight", "0.bias", "4.weight"} & model.keys()
    assert (model["2.num_batches_tracked"].dtype, model["2.num_batches_tracked"]) == (np.int64, 8)
    assert model["1.weight"].dtype == np.float32 and (model["2.running_var"] > 0).all()
    assert summary.rounds[-1].metrics["scored_sites"] == 3


def test_training_repeats_exactly_whatever_was_trained_before(config):
    trainer = load_trainer(config())
    first, _, again = (trainer.train(trainer.initial_model(), site, 1)[0] for site in (0, 1, 0))
    assert all((first[name] == again[name]).all() for name in first)


def test_fedprox_keeps_a_site_nearer_the_rounds_model(config):
    def distance(*overrides):
        trainer = load_trainer(config(*overrides))
        start = trainer.initial_model()
        return np.abs(trainer.train(start, 0, 1)[0]["5.weight"] - start["5.weight"]).sum()

    assert distance("strategy.name=FedProx", "strategy.options.proximal_mu=15") < 0.6 * distance()


def test_it_starts_from_a_checkpoint_that_the_plan_names_only_by_its_hash(config, tmp_path):
    module, path = load_trainer(config()).network.module, tmp_path / "start.safetensors"
    state = {name: torch.full_like(tensor, 2) for name, tensor in module.state_dict().items()}
    save_file(state, path)
    settings = config(f"model.init={path}")
    trainer = load_trainer(settings)
    assert (trainer.initial_model()["5.bias"] == 2).all()
    assert (trainer.network.module[0].weight == 2).all()
    assert str(tmp_path) not in settings.plan().model_dump_json()
    for spoilt, cause in (
        (state | {"extra": torch.ones(1)}, "has no tensor 'extra'"),
        ({"5.bias": state["5.bias"]}, "it lacks the tensor"),
        (state | {"5.bias": torch.ones(3)}, r"has shape \(3,\), and the model's \(2,\)"),
    ):
        save_file(spoilt, path)
        with pytest.raises(SecAggError, match=cause):
            load_trainer(config(f"model.init={path}"))
    with pytest.raises(SecAggError, match="does not have the SHA-256"):
        load_trainer(settings)
    torch.save(state, path)
    with pytest.raises(SecAggError, match="is not a safetensors file"):
        load_trainer(config(f"model.init={path}"))


def test_an_error_shows_its_traceback_to_the_user_and_not_to_the_coordinator(config, tmp_path):
    with pytest.raises(SecAggError, match=r'(?s)mine\.py", line \d+, in data.*patient 1234'):
        run_config(config("task.options.fails=data"), tmp_path / "early", print)
    with pytest.raises(SecAggError, match="every round was void"):
        run_config(config("task.options.fails=later"), tmp_path / "late", print)
    assert "patient 1234" in (tmp_path / "late/engine.log").read_text()
    for name in ("summary.json", "audit.jsonl"):
        assert "patient" not in (tmp_path / "late" / name).read_text()


def test_a_traceback_has_all_of_the_users_frames_and_none_of_the_librarys(config):
    with pytest.raises(ConfigError) as raised:
        load_trainer(config("task.options.fails=reading")).rehearse(0)
    frames = re.findall(r'File ".*/(.+)", line \d+, in (.+)', str(raised.value))
    assert frames == [("mine.py", "__getitem__"), ("mine.py", "read")]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("task.name=nowhere.py:Mine", "there is no file"),
        ("task.name=mine:Other", "has no class 'Other'"),
        ("task.name=mine:nn", "is not a subclass of secagg.Task"),
        ("task.options.colour=1", "unexpected keyword argument 'colour'"),
        ("training.class_weights=[1.0]", "give one for each of"),
        ("strategy.options.eta=1", "FedAvg has no option 'eta'"),
    ],
)
def test_a_mistake_is_named(config, override, cause):
    with pytest.raises(SecAggError, match=cause):
        load_trainer(config(override))


def test_a_file_with_the_name_of_an_installed_module_is_not_mistaken_for_it(config, tmp_path):
    (tmp_path / "json.py").write_text(TASK)
    with pytest.raises(SecAggError, match="rename it"):
        config(f"task.name={tmp_path}/json.py:Mine")


def test_the_cnn_example_learns(config, tmp_path):
    settings = load_config(EXAMPLES / "cnn.toml", ["engine=inprocess", "rounds=2", "sites=3"])
    assert run_config(settings, tmp_path / "out", print).rounds[-1].metrics["accuracy"] > 0.7


def test_under_privacy_a_failure_in_training_is_not_told(config, tmp_path):
    settings = config("task.options.fails=later", "privacy.epsilon=1", "rounds=1")
    assert run_config(settings, tmp_path / "out", print).rounds[0].excluded == {}
    assert "so this site sends only noise" in (tmp_path / "out/engine.log").read_text()
