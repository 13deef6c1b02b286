"""What each attack sends."""

import numpy as np
import pytest

from secagg.attacks.adversary import Adversary
from secagg.attacks.basic import unit
from secagg.attacks.coalition import apply_update, flat_update
from secagg.config.schema import Config
from secagg.training.catalogue import load_trainer


@pytest.fixture(scope="module")
def trainer():
    return load_trainer(Config(sites=8))


@pytest.fixture(scope="module")
def clean(trainer):
    model = trainer.initial_model()
    return np.array([flat_update(model, trainer.train(model, site, 1)[0]) for site in range(8)])


def sent(trainer, name, round_=1, rule="auto", **options):
    attack = {"name": name, "count": 2, "options": options}
    config = Config(engine="inprocess", sites=8, attack=attack, filter={"rule": rule})
    return Adversary(config, trainer, trainer.weights).updates(trainer.initial_model(), round_)


def lengths(updates):
    return np.linalg.norm(updates, axis=1)


def test_a_flat_update_turns_back_into_the_trained_model(trainer, clean):
    model = trainer.initial_model()
    trained, _ = trainer.train(model, 0, 1)
    for name, tensor in apply_update(model, clean[0]).items():
        np.testing.assert_allclose(tensor, trained[name], atol=1e-7, strict=True)


def test_the_attacks_that_are_a_formula(trainer, clean):
    honest, own = clean[:6], clean[6:]
    np.testing.assert_array_equal(sent(trainer, "scale"), -10 * own)
    np.testing.assert_array_equal(sent(trainer, "ipm"), [-2 * honest.mean(0)] * 2)
    np.testing.assert_array_equal(sent(trainer, "alie", z=1), [honest.mean(0) - honest.std(0)] * 2)
    np.testing.assert_array_equal(
        sent(trainer, "backdoor", factor=4), 4 * sent(trainer, "backdoor")
    )
    np.testing.assert_allclose(
        lengths(sent(trainer, "noise", length=2)), 2 * lengths(own), rtol=1e-5
    )
    assert not sent(trainer, "free-rider").any()


def test_a_faulty_device_changes_few_values(trainer, clean):
    assert (sent(trainer, "bit-flip", bits=3) != clean[6:]).sum(axis=1).tolist() == [3, 3]
    assert np.isnan(sent(trainer, "not-a-number")).sum(axis=1).tolist() == [1, 1]


def test_on_off_is_honest_between_its_attacks(trainer, clean):
    np.testing.assert_array_equal(sent(trainer, "on-off"), clean[6:])
    assert (sent(trainer, "on-off", period=1) @ clean.mean(0) < 0).all()


def test_blurred_updates_differ_from_site_to_site(trainer):
    one, other = updates = sent(trainer, "blurred-alie")
    assert one @ other / lengths(updates).prod() == pytest.approx(0.8, abs=0.05)


def test_an_attack_that_runs_the_rule_stops_just_short_of_its_limit(trainer, clean):
    updates = sent(trainer, "own-sideways", rule="norm", margin=1)
    ratios = lengths(updates) / np.median(lengths(np.vstack([clean[:6], updates])))
    assert ((ratios > 2.4) & (ratios <= 2.5)).all()


def test_padding_is_one_direction_that_the_hostile_sites_share(trainer):
    plain, padded = (unit(sent(trainer, "sideways", rule="norm", padding=p)) for p in (0, 1))
    assert np.sum(plain * padded, axis=1) == pytest.approx([0.5**0.5] * 2, abs=0.03)
    assert padded[0] @ padded[1] > plain[0] @ plain[1]


def test_a_late_attack_is_honest_until_it_starts(trainer, clean):
    np.testing.assert_array_equal(sent(trainer, "own-sideways", start=2), clean[6:])
    assert (np.sum(sent(trainer, "own-sideways", rule="norm") * clean[6:], axis=1) < 0).all()
