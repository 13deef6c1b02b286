"""The default rule on the updates of real training, with seeded sketches."""

import numpy as np
import pytest

from secagg.attacks.adversary import Adversary
from secagg.attacks.coalition import flatten, moved
from secagg.config.loading import find_config, load_config
from secagg.filters.auto import auto
from secagg.training.images import Classification
from tests.filters.scenes import observe


def rejections(name, *overrides):
    """Each round's rejected sites, by index."""
    config = load_config(find_config(name), overrides)
    task = Classification(config)
    adversary = Adversary(config, task, task.weights)
    model, memory, trend = task.initial_model(), {}, None
    for round_ in range(1, config.rounds + 1):
        trained = [task.train(model, site, round_)[0] for site in range(config.sites)]
        updates = np.array([flatten(model, each) for each in trained])
        updates[-config.attack.count :] = adversary.updates(model, round_, updates)
        ruling = auto(observe(updates, trend=trend, memory=memory, sketch_seed=round_))
        rejected = sorted(map(int, ruling.rejected))
        mean = np.delete(updates, rejected, axis=0).mean(axis=0)
        model, memory = moved(model, mean), ruling.memory
        trend = 0.2 * mean + (0 if trend is None else 0.8 * trend)
        yield rejected


def test_the_quickstart_loses_its_attacker_and_nobody_else_in_every_round():
    assert list(rejections("quickstart")) == [[9]] * 20


@pytest.mark.usefixtures("fashion_mnist")
@pytest.mark.parametrize("attack", ["label-flip", "backdoor"])
def test_poisoned_data_is_found_among_skewed_sites(attack):
    rounds = list(rejections("poisoning", f"attack.name={attack}", "rounds=10"))
    assert rounds[-1] == [16, 17, 18, 19]
    assert set().union(*rounds) == {16, 17, 18, 19}
