import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg import InMemoryFederation
from secagg.filters.auto import auto
from tests.filters.scenes import observe, play

DIMENSIONS = [1, 3, 50, 101, 3000]


@pytest.mark.parametrize("dimension", DIMENSIONS)
@pytest.mark.parametrize(("sites", "factor"), [(3, 9), (4, -10), (5, -10), (10, -10)])
def test_a_scaled_update_among_identical_ones_is_rejected_at_once(sites, factor, dimension):
    updates = np.ones((sites, dimension))
    updates[-1] *= factor
    assert play(auto, [updates]) == [{sites - 1: f"update {abs(factor)}.0× the median length"}]


HARMLESS = {
    "identical": lambda sites, size, rng: np.tile(rng.normal(size=size), (sites, 1)),
    "1, 2, 3 and so on": lambda sites, size, rng: np.outer(np.arange(1, sites + 1), np.ones(size)),
    "zero": lambda sites, size, rng: np.zeros((sites, size)),
    "zero but for one site": lambda sites, size, rng: np.eye(sites, 1) * rng.normal(size=size),
    "uniform": lambda sites, size, rng: 1 + rng.random((sites, size)),
}


@pytest.mark.parametrize("dimension", DIMENSIONS)
@pytest.mark.parametrize("case", HARMLESS)
def test_toy_updates_exclude_nobody(case, dimension):
    for sites in (2, 3, 5, 10):
        updates = HARMLESS[case](sites, dimension, np.random.default_rng(0))
        assert not any(play(auto, [updates] * 6))


@pytest.mark.parametrize("rest", [0, 1])
def test_a_tensor_that_is_zero_at_all_sites_but_one(rest):
    updates = [{"shared": np.full(300, float(rest)), "rare": np.zeros(300)} for _ in range(8)]
    updates[2]["rare"] += 1
    federation = InMemoryFederation(8)
    for _ in range(2):
        result = federation.aggregate(updates)
        assert (result.excluded, result.mean["rare"][0]) == ({}, 1 / 8)


def test_updates_that_point_every_way_exclude_nobody():
    assert not any(play(auto, np.random.default_rng(0).normal(size=(30, 12, 2000))))


def test_a_long_update_is_kept_only_from_the_site_with_half_of_all_data():
    rounds = 0.5 + np.random.default_rng(0).normal(size=(10, 10, 2000))
    rounds[:, 0] *= 9
    assert not any(play(auto, rounds, weights=[9] + [1] * 9))
    assert all(list(verdict) == [0] for verdict in play(auto, rounds))


def test_a_reason_says_little_about_a_huge_update():
    updates = np.ones((5, 10))
    updates[0] *= 123_456.789
    assert auto(observe(updates)).rejected == {"0": "update over 100× the median length"}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def mixed_classes(rng, common, classes):
    """Twenty updates that differ as real ones do: in their mix of a few directions."""
    mixes = unit(rng.normal(size=(20, len(classes))))
    return unit(0.6 * common + mixes @ classes + 0.2 * unit(rng.normal(size=(20, len(common)))))


ATTACKS = {
    "same direction": lambda own, common, secret: own[0],
    "pulls one way": lambda own, common, secret: 2 * unit(own[0] + 0.3 * own),
    "no other site has": lambda own, common, secret: 0.5 * own + secret,
    "against most other sites": lambda own, common, secret: unit(own - 1.5 * common),
    "less than most sites": lambda own, common, secret: (
        0.2 * (own - np.outer(own @ common, common))
    ),
}


@pytest.mark.parametrize("reason", ATTACKS)
def test_a_group_is_caught_with_a_coarse_reason(reason):
    rng = np.random.default_rng(0)
    common, secret, *classes = unit(rng.normal(size=(8, 4000)))
    rounds = np.array([mixed_classes(rng, common, np.array(classes)) for _ in range(12)])
    assert not any(play(auto, rounds))
    for updates in rounds:
        updates[16:] = ATTACKS[reason](updates[16:], common, secret)
    verdicts = play(auto, rounds)
    assert set().union(*verdicts) == {16, 17, 18, 19}
    reasons = " ".join(why for verdict in verdicts for why in verdict.values())
    assert reason in reasons
    assert not re.search(r"\d\.\d{3}", reasons)


def test_one_site_that_keeps_undoing_progress_is_caught():
    rounds = 1 + np.random.default_rng(0).normal(size=(4, 9, 2000)) / 2
    rounds[:, 4] *= -1
    *_, last = play(auto, rounds)
    assert list(last) == [4]
    assert last[4].startswith("keeps pointing against the trend")


SCALES = st.sampled_from([0, 1e-162, 1e-155, 1e-30, 1, 1, 1, -1, 3, -10, 1e30, 1e150])
ROWS = st.lists(st.tuples(st.integers(0, 7), SCALES), min_size=1, max_size=24)


@settings(max_examples=150)
@given(ROWS, st.sampled_from([1, 5, 400]), st.sampled_from([0, 1e-3, 1]), SCALES)
def test_no_updates_make_it_fail_or_reject_half_of_the_sites(rows, dimension, blur, trend_scale):
    rng = np.random.default_rng(0)
    directions, memory = rng.normal(size=(8, dimension)), {}
    weights = 2.0 ** rng.choice([-64, 0, 0, 0, 64], len(rows))
    for _ in range(3):
        updates = [scale * (directions[i] + blur * rng.normal(size=dimension)) for i, scale in rows]
        seen = observe(updates, trend=trend_scale * directions[0], weights=weights, memory=memory)
        with np.errstate(all="raise", under="ignore"):
            ruling = auto(seen)
        memory = ruling.memory
        assert 2 * len(ruling.rejected) < len(rows)
        assert all(map(math.isfinite, memory.values()))
