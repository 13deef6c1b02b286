"""A task trains whatever its shapes, gets the scores that fit, or stops early with the cause."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_model
from torch import nn
from torch.nn.functional import cross_entropy

from secagg.errors import ConfigError
from secagg.experiments.runner import run_config
from secagg.training.catalogue import load_trainer
from tests.training import tasks
from tests.training.tasks import Counted, Rows, config_for, scores_of

OF_CLASSES = {"accuracy", "sensitivity", "specificity", "auroc", "auprc", "brier"}
OF_NUMBERS = {"mae", "rmse", "r2"}


@pytest.mark.parametrize(
    ("task", "fitting"),
    [
        (tasks.Labels, set()),
        (tasks.LabelsWithOwnLoss, set()),
        (tasks.SignedTimes, set()),
        (tasks.Tokens, set()),
        (tasks.Dicts, set()),
        (tasks.Amounts, OF_NUMBERS),
        (tasks.Quantiles, OF_NUMBERS),
        (tasks.Pixels, OF_CLASSES),
        (tasks.Tags, OF_CLASSES),
    ],
)
def test_it_trains_and_has_its_loss_and_only_the_scores_that_fit(task, fitting, tmp_path):
    config = config_for(task, training={"batch_size": 8, "learning_rate": 0.04, "epochs": 3})
    (report,) = run_config(config, tmp_path, print).rounds
    assert report.metrics.keys() == {"loss", "train_loss", "scored_sites", *fitting}
    assert bool(report.calibration) == (fitting == OF_CLASSES)
    trainer = load_trainer(config)
    before, after = trainer.initial_model(), trainer.train(trainer.initial_model(), 0, 1)[0]
    assert scores_of(trainer, after)["loss"] < scores_of(trainer, before)["loss"]


def test_padding_counts_in_neither_the_loss_nor_the_accuracy():
    trainer = load_trainer(config_for(tasks.Tags, training={"batch_size": 12}))
    model = trainer.train(trainer.initial_model(), 0, 1)[0]
    model["weight"][2, 3] = 9
    ids, tags = trainer.task.data(0, None)[1].tensors
    logits, known = torch.tensor(model["weight"])[ids], tags >= 0
    found = scores_of(trainer, model)
    assert not known.all()
    assert found["loss"] == pytest.approx(cross_entropy(logits[known], tags[known]).item())
    assert 0 < found["accuracy"] == pytest.approx((logits.argmax(2) == tags)[known].double().mean())


def test_balanced_weights_count_pixels_and_are_refused_for_several_labels():
    balanced = {"training": {"class_weights": "balanced"}}
    trainer = load_trainer(config_for(tasks.Pixels, **balanced))
    trainer.rehearse_all()
    masks = trainer.task.data(0, None)[0].tensors[1]
    counts = trainer.tally("means", trainer.initial_model(), 0)["classes"]
    assert counts.tolist() == masks.flatten().bincount().tolist()
    with pytest.raises(ConfigError, match="give a list of weights instead"):
        load_trainer(config_for(tasks.Labels, **balanced)).rehearse_all()


def test_own_sums_are_added_over_batches_and_sites_before_they_are_finished(tmp_path):
    found = run_config(config_for(Counted), tmp_path, print).rounds[0].metrics
    module = Counted().model()
    load_model(module, tmp_path / "model.safetensors")
    inputs = torch.cat([Counted().data(site, None)[1].tensors[0] for site in range(3)])
    assert found["rows"] == pytest.approx(36)
    assert 0 < found["said yes"] == pytest.approx(module(inputs).argmax(1).double().mean())
    assert "said yes" in (tmp_path / "report.html").read_text()


class Fragile(Counted):
    def finish_metrics(self, sums):
        if sums["rows"] > 2:  # as in no rehearsal
            raise OverflowError("too large")
        return {}


def test_sums_that_cannot_be_finished_cost_only_the_tasks_metrics(tmp_path):
    (report,) = run_config(config_for(Fragile), tmp_path, print).rounds
    assert "accuracy" in report.metrics
    assert report.warnings == ["round 1 lacks the task's metrics: OverflowError: too large"]


class FewHoldOut(Rows):
    """The first site has 10 rows, and gets 0.4 right. The second has 30, and gets 0.6."""

    def call_model(self, model, inputs):
        return model(inputs) if model.training else inputs[:, :2]

    def data(self, site, path):
        rows, right = {0: (10, 4), 1: (30, 18)}.get(site, (0, 0))
        held_out = [(torch.eye(4)[1], int(row < right)) for row in range(rows)]
        return super().data(site, path)[0], held_out


@pytest.mark.parametrize("settings", [{"aggregation": {"colluders": 0}}, {"baseline": "fedavg"}])
def test_sites_that_hold_out_nothing_do_not_spoil_the_scores(tmp_path, settings):
    (report,) = run_config(config_for(FewHoldOut, sites=5, **settings), tmp_path, print).rounds
    assert report.metrics["accuracy"] == pytest.approx(0.55)
    assert report.metrics.get("scored_sites", 2) == 2


def test_scores_are_not_opened_if_too_few_sites_have_any(tmp_path):
    (report,) = run_config(config_for(FewHoldOut, sites=5), tmp_path, print).rounds
    assert report.metrics.keys() == {"train_loss"} and len(report.accepted) == 5
    (warning,) = report.warnings
    assert "the plan needs 3; site-2, site-3, site-4: " in warning and "holds out no" in warning


class TooWide(Rows):
    outputs = 3


class TooFewNumbers(tasks.Amounts):
    outputs = 3


class NoScalar(Rows):
    def loss(self, outputs, targets, class_weights):
        return cross_entropy(outputs, targets, reduction="none")


class NoGradient(Rows):
    def loss(self, outputs, targets, class_weights):
        return (outputs.argmax(1) != targets).float().mean()


class NoPairs(Rows):
    def examples(self, inputs, site):
        return [{"input": row, "label": 0} for row in inputs]


class SilentStep(Rows):
    def training_step(self, model, batch, optimizer):
        super().training_step(model, batch, optimizer)


class OddSite(Counted):
    """The last site has no example of the second class, so its count is shorter."""

    def targets(self, inputs, site):
        return torch.full((len(inputs),), int(site < 2))

    def metric_sums(self, outputs, targets):
        return {"said": targets.bincount(), "rows": len(targets)}


class Undeclared(Counted):
    metric_shapes = {}


class Unfinished(Rows):
    def metric_sums(self, outputs, targets):
        return {}


class VectorMetric(Counted):
    def finish_metrics(self, sums):
        return {"said": sums["said"]}


class OwnLoss(Counted):
    def finish_metrics(self, sums):
        return {"loss": np.float32(0)}


class Markup(Counted):
    def finish_metrics(self, sums):
        return {"<b>\x1b": 0}


class OddTargets(Rows):
    def targets(self, inputs, site):
        labels = super().targets(inputs, site)
        return nn.functional.one_hot(labels, 2).float() if site == 1 else labels


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (TooWide, r"each of the 2 classes, but the outputs are float32 of shape \(8, 3\)"),
        (TooFewNumbers, r"a number for each target, .* targets float32 of shape \(8,\)"),
        (tasks.LabelsAsFloats, "give the targets as bool or integers"),
        (NoScalar, r"loss\(\) must return a scalar tensor, .* shape \(8,\)"),
        (NoGradient, "the loss has no gradient"),
        (NoPairs, r"must be a pair \(input, target\)"),
        (SilentStep, r"training_step\(\) must return the loss as one number, and gave None"),
        (OddSite, r"at site 2: .*'said': \(1,\).* but metric_shapes is .*'said': \(2,\)"),
        (Undeclared, r"gave the shapes \{'said': \(2,\), 'rows': \(\)\}"),
        (Unfinished, "need both"),
        (VectorMetric, "one number for 'said'"),
        (OwnLoss, "'loss' is reserved"),
        (Markup, "a name is up to 48 letters"),
        (OddTargets, "sites 0 and 1 differ in whether they give accuracy"),
    ],
)
def test_a_task_that_cannot_work_stops_before_the_first_round(task, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        run_config(config_for(task), tmp_path, pytest.fail)
    assert not (tmp_path / "audit.jsonl").exists()


class _Centring(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, inputs):
        if self.training:
            self.move(0.5 * self.centre + 0.5 * inputs.mean(0))
        return super().forward(inputs - self.centre)

    def move(self, centre):
        self.centre = centre


def test_a_buffer_that_a_module_assigns_anew_is_exchanged_like_any_other(monkeypatch):
    monkeypatch.setattr(tasks.Rows, "model", lambda task: _Centring())

    def two_sites():
        trainer = load_trainer(config_for(tasks.Rows))
        return [trainer.train(trainer.initial_model(), site, 1)[0] for site in (2, 0)]

    assigned = two_sites()
    monkeypatch.setattr(_Centring, "move", lambda module, centre: module.centre.copy_(centre))
    np.testing.assert_equal(assigned, two_sites())
    assert assigned[0]["centre"].min() > 1


@pytest.mark.parametrize("centre", [None, torch.zeros(1, 4)])
def test_a_buffer_that_changes_its_shape_is_named(monkeypatch, centre):
    monkeypatch.setattr(tasks.Rows, "model", lambda task: _Centring())
    monkeypatch.setattr(_Centring, "move", lambda module, _: setattr(module, "centre", centre))
    monkeypatch.setattr(
        _Centring, "forward", lambda m, inputs: m.move(None) or nn.Linear.forward(m, inputs)
    )
    with pytest.raises(ConfigError, match=r"buffer 'centre' has the shape \(4,\)"):
        load_trainer(config_for(tasks.Rows)).rehearse(0)


class AsManyTagsAsTokens(tasks.Tokens):
    classes = tuple("abcd")

    def model(self):
        return nn.Embedding(4, 4)

    def examples(self, inputs, site):
        return [(ids, (ids + 1) % 4) for ids in (3 * inputs).long() % 4]


def test_the_classes_axis_is_not_guessed_where_two_fit(monkeypatch):
    with pytest.raises(ConfigError, match="classes could be on axis 1 or on the last"):
        load_trainer(config_for(AsManyTagsAsTokens)).rehearse(0)
    monkeypatch.setattr(AsManyTagsAsTokens, "loss", lambda task, outputs, *_: outputs.mean())
    assert list(load_trainer(config_for(AsManyTagsAsTokens)).rehearse(0)) == ["loss"]


class MostlyZero(tasks.Amounts):
    """Counts, and a model that begins by predicting none."""

    def model(self):
        return nn.Sequential(super().model(), nn.Threshold(99, 0))

    def targets(self, inputs, site):
        return torch.full((len(inputs),), float(site))


def test_a_site_whose_first_rows_are_all_zero_has_the_same_scores():
    load_trainer(config_for(MostlyZero, evaluation={"best": "rmse"})).rehearse_all()
