"""What each attack sends."""

import numpy as np
import pytest

from secagg.attacks.adversary import Adversary
from secagg.attacks.coalition import flatten, moved
from secagg.config.schema import Config
from secagg.data.images import Examples
from secagg.data.poisons import PlantBackdoor, flip_labels
from secagg.training.images import Classification


@pytest.fixture(scope="module")
def task():
    return Classification(Config(sites=8))


@pytest.fixture(scope="module")
def clean(task):
    model = task.initial_model()
    return np.array([flatten(model, task.train(model, site, 1)[0]) for site in range(8)])


def sent(task, name, round_=1, rule="auto", **options):
    attack = {"name": name, "count": 2, "options": options}
    config = Config(engine="inprocess", sites=8, attack=attack, filter={"rule": rule})
    return Adversary(config, task, task.weights).updates(task.initial_model(), round_)


def lengths(updates):
    return np.linalg.norm(updates, axis=1)


def test_a_flat_update_turns_back_into_the_trained_model(task, clean):
    model = task.initial_model()
    trained, _ = task.train(model, 0, 1)
    for name, tensor in moved(model, clean[0]).items():
        np.testing.assert_allclose(tensor, trained[name], atol=1e-7, strict=True)


def test_the_attacks_that_are_a_formula(task, clean):
    honest, own = clean[:6], clean[6:]
    np.testing.assert_array_equal(sent(task, "scale"), -10 * own)
    np.testing.assert_array_equal(sent(task, "ipm"), [-2 * honest.mean(0)] * 2)
    np.testing.assert_array_equal(sent(task, "alie", z=1), [honest.mean(0) - honest.std(0)] * 2)
    np.testing.assert_array_equal(sent(task, "backdoor", factor=4), 4 * sent(task, "backdoor"))
    np.testing.assert_allclose(lengths(sent(task, "noise", length=2)), 2 * lengths(own), rtol=1e-5)
    assert not sent(task, "free-rider").any()


def test_a_faulty_device_changes_few_values(task, clean):
    assert (sent(task, "bit-flip", bits=3) != clean[6:]).sum(axis=1).tolist() == [3, 3]
    assert np.isnan(sent(task, "not-a-number")).sum(axis=1).tolist() == [1, 1]


def test_on_off_is_honest_between_its_attacks(task, clean):
    np.testing.assert_array_equal(sent(task, "on-off"), clean[6:])
    assert (sent(task, "on-off", period=1) @ clean.mean(0) < 0).all()


def test_blurred_updates_differ_from_site_to_site(task):
    one, other = updates = sent(task, "blurred-alie")
    assert one @ other / lengths(updates).prod() == pytest.approx(0.8, abs=0.05)


def test_an_attack_that_runs_the_rule_stops_just_short_of_its_limit(task, clean):
    updates = sent(task, "own-sideways", rule="norm", margin=1)
    ratios = lengths(updates) / np.median(lengths(np.vstack([clean[:6], updates])))
    assert ((ratios > 2.4) & (ratios <= 2.5)).all()


@pytest.mark.parametrize(("side", "pixels"), [(28, 16), (8, 4)])
def test_a_backdoor_marks_and_relabels_its_share_of_a_batch(side, pixels):
    batch = Examples(np.zeros((4, side, side), np.float32), np.array([1, 2, 3, 9]))
    poisoned = PlantBackdoor(share=0.5)(batch)
    assert poisoned.images.sum(axis=(1, 2)).tolist() == [pixels, pixels, 0, 0]
    assert poisoned.labels.tolist() == [0, 0, 3, 9]
    assert flip_labels(batch).labels.tolist() == [8, 7, 6, 0]
