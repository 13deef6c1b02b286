"""What sets the shipped image task apart from the others that the same trainer trains."""

import pytest
import torch

from secagg.config.schema import Config
from secagg.errors import Declined
from secagg.training import scores
from secagg.training.catalogue import load_trainer

WEIGHTED = Config(training={"class_weights": [1.0] * 10})  # which has no central test set


@pytest.mark.parametrize(
    ("config", "metrics"),
    [
        (Config(), {"accuracy", "loss"}),
        (Config(attack={"name": "backdoor"}), {"accuracy", "loss"}),
        (Config(attack={"name": "backdoor", "count": 1}), {"accuracy", "loss", "backdoor_success"}),
        (
            Config(attack={"name": "a:backdoor", "count": 1}),
            {"accuracy", "loss", "backdoor_success"},
        ),
        (WEIGHTED, set()),
    ],
)
def test_the_central_test_set_scores_a_backdoor_only_if_a_site_plants_one(config, metrics):
    trainer = load_trainer(config)
    assert trainer.evaluate(trainer.initial_model()).keys() == metrics


def test_with_a_central_test_set_there_is_no_card_no_gpu_and_no_tally(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    trainer = load_trainer(Config())
    assert (trainer.card(), trainer.network.device.type) == ({}, "cpu")
    for what in (scores.SCORES, "means"):
        with pytest.raises(Declined):
            trainer.tally(what, trainer.initial_model(), 0)


def test_a_poison_gets_square_images_and_their_labels():
    trainer, shapes = load_trainer(Config(training={"steps": 1, "batch_size": 12})), []

    def poison(batch):
        shapes.append((batch.images.shape, batch.labels.shape))
        return batch

    trainer.train(trainer.initial_model(), 0, 1, poison)
    assert shapes == [((12, 8, 8), (12,))]
