"""The default rule on the updates of real training, with seeded sketches."""

import numpy as np
import pytest

from secagg.attacks.adversary import Adversary
from secagg.attacks.coalition import apply_update, flat_update
from secagg.config.loading import find_config, load_config
from secagg.filters.auto import auto
from secagg.training.catalogue import load_trainer
from tests.filters.scenes import observe


def rejections(name, *overrides):
    """Each round's rejected sites, by index."""
    config = load_config(find_config(name), overrides)
    trainer = load_trainer(config)
    adversary = Adversary(config, trainer, trainer.weights)
    model, memory, trend = trainer.initial_model(), {}, None
    for round_ in range(1, config.rounds + 1):
        trained = [trainer.train(model, site, round_)[0] for site in range(config.sites)]
        updates = np.array([flat_update(model, each) for each in trained])
        updates[-config.attack.count :] = adversary.updates(model, round_, updates)
        ruling = auto(observe(updates, trend=trend, memory=memory, sketch_seed=round_))
        rejected = sorted(map(int, ruling.rejected))
        mean = np.delete(updates, rejected, axis=0).mean(axis=0)
        model, memory = apply_update(model, mean), ruling.memory
        trend = 0.2 * mean + (0 if trend is None else 0.8 * trend)
        yield rejected


def test_the_quickstart_loses_its_attacker_and_nobody_else_in_every_round():
    assert list(rejections("quickstart")) == [[9]] * 20


@pytest.mark.usefixtures("fashion_mnist")
@pytest.mark.parametrize("attack", ["label-flip", "backdoor"])
@pytest.mark.long
def test_poisoned_data_is_found_among_skewed_sites(attack):
    rounds = list(rejections("poisoning", f"attack.name={attack}", "rounds=10"))
    assert rounds[-1] == [16, 17, 18, 19]
    assert set().union(*rounds) == {16, 17, 18, 19}
