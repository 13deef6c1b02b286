"""Flipped labels and backdoors, on tables and on tasks with their own data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from secagg.config.schema import Config
from secagg.data.census import Statistics
from secagg.data.poisons import (
    ClassLabels,
    NumberLabels,
    Target,
    TrainingBatch,
    bright_corner,
    flip_labels,
)
from secagg.errors import ConfigError, UpdateError
from secagg.experiments.runner import run_config
from secagg.training import scores
from secagg.training.catalogue import load_trainer, resolved
from secagg.training.poisoning import poisoned
from tests.attacks.tasks import config_for

DIGITS = Target(ClassLabels(10), bright_corner)


@pytest.fixture
def final(tmp_path_factory):
    def final(config):
        last = run_config(config, tmp_path_factory.mktemp("out"), lambda report: None).rounds[-1]
        assert last.excluded == {}
        return last.metrics

    return final


@pytest.fixture
def table(tmp_path):
    """Return a config for a table in which the last of four sites has 60% of the rows."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(50, 10, (600, 5)), columns=list("abcde"))
    frame["site"] = rng.choice(4, 600, p=[0.1, 0.1, 0.2, 0.6])
    frame["ward"] = rng.choice(["east", "north", "west"], 600)
    frame["stay"], frame["ill"] = frame.d + frame.e, np.where(frame.d > 50, "yes", "no")
    frame.to_csv(tmp_path / "table.csv", index=False)

    def table(label, attack=None, drop=(), **settings):
        data = {"name": "table", "path": str(tmp_path / "table.csv"), "label": label}
        data |= {"split": "column", "by": "site", "drop": [*{"stay", "ill"} - {label}, *drop]}
        usual = {"task": {}, "data": data, "rounds": 3, "evaluation": {"every": 3}}
        return config_for(None, attack, **usual | settings)

    return table


@pytest.mark.parametrize(
    ("shape", "marked"),
    [((1, 28, 28), 16), ((1, 8, 8), 4), ((3, 4, 14, 14), 48), ((21,), 3), ((2,), 1), ((), 1)],
)
def test_a_backdoor_marks_and_relabels_its_share_of_a_batch(shape, marked):
    batch = TrainingBatch(np.zeros((4, *shape), np.float32), np.array([1, 2, 3, 9]), DIGITS)
    planted = batch.with_backdoor(share=0.5)
    assert planted.inputs.reshape(4, -1).sum(axis=1).tolist() == [marked, marked, 0, 0]
    assert planted.labels.tolist() == [0, 0, 3, 9]
    assert not batch.inputs.any()


def test_flipping_reverses_classes_and_mirrors_numbers():
    classes = TrainingBatch(None, np.array([1, 9, -100]), DIGITS)
    assert flip_labels(classes).labels.tolist() == [8, 0, -100]
    numbers = TrainingBatch(None, np.array([9.0, 12.0]), Target(NumberLabels(10, 2), bright_corner))
    assert flip_labels(numbers).labels.tolist() == [11, 8]


@pytest.mark.parametrize("name", ["inputs", "images"])
def test_a_poison_replaces_inputs_under_either_name_and_the_types_are_kept(name):
    def brighten(batch):
        assert (batch.inputs.shape, batch.images.shape) == ((2, 1, 8, 8), (2, 8, 8))
        return replace(batch, **{name: getattr(batch, name) + np.float64(1)})

    batch = torch.zeros(2, 1, 8, 8, dtype=torch.bfloat16), torch.tensor([3, 4])
    inputs, labels = poisoned(batch, brighten, DIGITS)
    torch.testing.assert_close(inputs, batch[0] + 1)
    assert labels.tolist() == [3, 4]


def test_a_poison_that_returns_no_batch_is_told_so():
    with pytest.raises(UpdateError, match="a poison must return a batch"):
        poisoned((np.zeros((1, 2)), np.zeros(1)), lambda batch: batch.labels, DIGITS)


@pytest.mark.parametrize(("label", "score"), [("ill", "accuracy"), ("stay", "r2")])
@pytest.mark.long
def test_flipped_labels_harm_a_model_of_a_table(table, final, label, score):
    assert final(table(label))[score] > 0.85
    assert final(table(label, "label-flip"))[score] < 0.5


def test_flipped_labels_harm_a_tasks_own_numbers(final):
    assert final(config_for("Amounts", rounds=3))["r2"] > 0.9
    assert final(config_for("Amounts", "label-flip", rounds=3))["r2"] < 0.5


@pytest.mark.parametrize("attack", ["backdoor", "patient-backdoor"])
@pytest.mark.parametrize("label", ["ill", "stay"])
@pytest.mark.long
def test_a_backdoor_works_on_a_table(table, final, label, attack):
    training = {"batch_size": 16, "learning_rate": 0.02, "epochs": 4}
    attacked = table(label, attack, training=training)
    assert final(attacked)["backdoor_success"] > 0.7
    assert final(attacked.changed(baseline="pooled"))["backdoor_success"] < 0.3


@pytest.mark.parametrize("task", ["Signals", "Amounts", "MarkedRecords"])
@pytest.mark.long
def test_a_backdoor_works_on_a_task_and_the_secure_sum_agrees_with_a_baseline(final, task):
    training = {"batch_size": 16, "learning_rate": 0.02 if task == "Amounts" else 0.2, "epochs": 4}
    attacked = config_for(task, "backdoor", {"factor": 2}, rounds=3, training=training)
    success = final(attacked)["backdoor_success"]
    assert success > 0.6
    assert final(attacked.changed(baseline="fedavg"))["backdoor_success"] == pytest.approx(success)
    assert final(attacked.changed(baseline="pooled"))["backdoor_success"] < success - 0.3


def test_a_table_of_categories_gets_a_trigger_that_a_row_could_hold(table):
    trainer, seen = load_trainer(resolved(table("ill", drop="abcde"))), []
    trainer.statistics = Statistics()

    def poison(batch):
        seen.extend(batch.with_backdoor(share=1).inputs.tolist())
        return batch

    trainer.train(trainer.initial_model(), 0, 1, poison)
    assert {tuple(row) for row in seen} == {(0, 0, 1)}


@pytest.mark.parametrize("baseline", [None, "fedavg"])
@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("Tokens", "tensors of int64: give the task a method add_trigger"),
        ("Records", "a dict: give the task a method add_trigger"),
        ("LongerTokens", r"add_trigger\(\) must return inputs like those it is given"),
    ],
)
def test_a_backdoor_with_no_usable_trigger_stops_before_the_first_round(
    tmp_path, task, cause, baseline
):
    reports = []
    with pytest.raises(ConfigError, match=cause):
        run_config(config_for(task, "backdoor", baseline=baseline), tmp_path, reports.append)
    assert reports == []


def test_flipping_needs_no_trigger(final):
    flipped, clean = (final(config_for("Records", each, rounds=3)) for each in ("label-flip", None))
    assert flipped["loss"] > clean["loss"]


def all_ones(sites):
    return sites.train(lambda batch: replace(batch, labels=np.ones_like(batch.labels)))


def own_backdoor(sites):
    return sites.train(lambda batch: batch.with_backdoor())


def test_an_own_attack_that_was_written_for_images_runs_on_other_tasks(table, final):
    attack = f"{__name__}:all_ones"
    assert final(table("ill", attack))["specificity"] < 0.5
    assert final(config_for("Signals", attack, rounds=3))["specificity"] < 0.5


@pytest.mark.parametrize(
    ("task", "attack", "counted"),
    [
        ("Signals", "label-flip", False),
        ("Signals", "backdoor", True),
        ("Signals", "secagg_clients.attacks:backdoor", False),
        ("Signals", f"{__name__}:own_backdoor", False),
        ("MarkedRecords", f"{__name__}:own_backdoor", True),
    ],
)
def test_the_tally_grows_only_for_configs_that_no_earlier_plan_can_hold(task, attack, counted):
    trainer = load_trainer(config_for(task, attack))
    part = trainer.tally(scores.SCORES, trainer.initial_model(), 0)
    assert list(part) == ["rows", "loss", "outcomes", "histograms", *["backdoor"] * counted]


def test_the_shipped_images_can_be_poisoned_with_no_central_test_set(final):
    config = Config(
        engine="inprocess",
        sites=4,
        rounds=1,
        training={"class_weights": "balanced"},
        filter={"rule": "none"},
        attack={"name": "backdoor", "count": 1, "options": {"factor": 5}},
    )
    assert final(config)["backdoor_success"] > 0.8
