"""`auto` among four to seven sites, of which one may be hostile."""

import numpy as np
import pytest

from secagg.filters.auto import auto
from secagg.filters.observation import Ruling
from tests.filters.scenes import observe, play

ROWS = [440, 180, 160, 120, 100]
COLUMNS = 120


def train_on_a_table(rule, attack=None, prevalences=(0.5, 0.3, 0.6, 0.4, 0.7), rounds=12):
    """Return a logistic regression's accuracy, and who was rejected in each round."""
    rng = np.random.default_rng(0)
    signal = 0.15 * rng.normal(size=COLUMNS)

    def records(count, prevalence):
        signs = np.where(rng.random(count) < prevalence, 1, -1)
        values = rng.normal(size=(count, COLUMNS)) + np.outer(signs, signal)
        return np.hstack([values, np.ones((count, 1))]), signs

    def step(values, signs):
        new = model.copy()
        for rows in np.split(np.arange(len(signs)), len(signs) // 20):
            errors = signs[rows] / (1 + np.exp(signs[rows] * (values[rows] @ new)))
            new += 0.02 * errors @ values[rows] / 20
        return new - model

    sites = [records(*site) for site in zip(ROWS, prevalences, strict=True)]
    model, trend, memory, verdicts = np.zeros(COLUMNS + 1), np.zeros(COLUMNS + 1), {}, []
    for number in range(rounds):
        updates = np.array([step(*site) for site in sites])
        if attack:
            forged = -updates[0] if attack == "reverse" else step(sites[0][0], -sites[0][1])
            updates[0] = 2.5 * np.median(np.linalg.norm(updates, axis=1)) * unit(forged)
        seen = observe(updates, trend=trend, weights=ROWS, memory=memory, sketch_seed=number)
        ruling = rule(seen)
        kept = [site not in ruling.rejected for site in seen.sites]
        mean = np.average(updates, axis=0, weights=seen.weights * kept)
        model, trend, memory = model + mean, 0.8 * trend + 0.2 * mean, ruling.memory
        verdicts.append(sorted(map(int, ruling.rejected)))
    values, signs = records(2000, 0.5)
    return np.mean(np.sign(values @ model) == signs), verdicts


@pytest.mark.parametrize("attack", ["flip", "reverse"])
def test_the_site_with_44_per_cent_of_the_rows_is_left_out_only_if_it_attacks(attack):
    clean, verdicts = train_on_a_table(auto)
    assert clean > 0.9
    assert not any(verdicts)
    assert train_on_a_table(lambda seen: Ruling(), attack)[0] < 0.6
    accuracy, verdicts = train_on_a_table(auto, attack)
    assert verdicts == [[0]] * 12
    assert accuracy > clean - 0.02


@pytest.mark.parametrize("odd", [0, 4])
def test_a_site_with_the_opposite_prevalence_is_kept_to_the_end(odd):
    prevalences = np.where(np.arange(5) == odd, 0.93, 0.25)
    assert not any(train_on_a_table(auto, prevalences=prevalences, rounds=60)[1])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def along(cosines, seed=0):
    """Return updates of length 1 with these cosines to one direction, and otherwise unrelated."""
    common = unit(np.random.default_rng(99).normal(size=4000))
    noise = unit(np.random.default_rng(seed).normal(size=(len(cosines), 4000)))
    return np.outer(cosines, common) + np.sqrt(1 - np.square(cosines))[:, None] * noise


AGREEING, OPPOSED = [0.7] * 5, [-0.7] + [0.7] * 4


def rejected(rounds, weights=None):
    return [list(verdict) for verdict in play(auto, rounds, weights)]


@pytest.mark.parametrize(("length", "last"), [(1, [0]), (0.3, [])])
def test_pulling_against_the_others_counts_only_while_updates_stay_long(length, last):
    rounds = [along(AGREEING), *(length * along(OPPOSED, seed) for seed in (1, 2))]
    assert rejected(rounds) == [[], last, last]


def test_a_caught_site_stays_out_while_the_others_converge_and_returns_once_it_agrees():
    converged = [0.1 * along([0] + [0.3] * 4, seed) for seed in range(1, 5)]
    reformed = [0.1 * along(AGREEING, seed) for seed in range(5, 10)]
    verdicts = rejected([along(OPPOSED), *converged, *reformed])
    assert verdicts[:5] == [[0]] * 5
    assert verdicts[-1] == []


def test_a_site_that_alone_holds_a_class_is_kept_among_sites_that_are_alike():
    assert not any(rejected([along([-0.35] + [0.93] * 4, seed) for seed in range(6)]))


def test_of_two_sites_that_only_oppose_each_other_neither_is_chosen():
    assert rejected([along([0.98, -0.98, 0, 0])], [3, 3, 1, 1]) == [[]]


@pytest.mark.parametrize(("length", "out"), [(3, []), (6, [0])])
def test_a_large_site_may_be_as_long_as_its_weight_explains(length, out):
    updates = along(AGREEING)
    updates[0] *= length
    assert rejected([updates], [3, 1, 1, 1, 1]) == [out]


@pytest.mark.parametrize(
    ("weights", "out"), [([2600, 2600, 160, 160, 160], []), ([160] * 5, [0, 1])]
)
def test_two_sites_with_one_direction_are_no_copies_if_they_hold_most_rows(weights, out):
    assert rejected([along([0.9999, 0.9999, 0.8, 0.8, 0.8])], weights) == [out]


def test_a_federation_that_has_shrunk_to_few_sites_is_judged_as_before():
    assert rejected([along(AGREEING), along(OPPOSED)])[1] == [0]
    memory = auto(observe(along([0.7] * 8))).memory
    assert not auto(observe(along(OPPOSED), memory=memory)).rejected


@pytest.mark.parametrize(("cosine", "out"), [(-0.35, []), (-0.9, [0])])
def test_a_site_with_short_updates_must_lean_far_against_the_trend(cosine, out):
    rounds = [along([0.9] * 5), *(0.1 * along([cosine] + [0.9] * 4, s) for s in range(1, 9))]
    assert rejected(rounds)[-1] == out
