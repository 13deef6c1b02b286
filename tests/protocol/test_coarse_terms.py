"""A colluder's huge size must not round an honest update away, which would isolate another."""

import numpy as np
import pytest

from secagg import InMemoryFederation
from secagg.errors import PeerError
from secagg.protocol.coordinator import cohort
from tests.simulator import Simulator

NOISE = np.random.default_rng(0).normal(size=(4, 3, 100))


def updates(giant):
    """Site 3 multiplies one tensor of three."""
    return [
        {"a": a, "b": b, "c": c * (giant if i == 3 else 1)} for i, (a, b, c) in enumerate(NOISE)
    ]


@pytest.mark.parametrize(
    ("plan", "giant"), [({}, 2.0**31), ({"bits": 16}, 2.0**15), ({"rule": "norm"}, 2.0**27)]
)
def test_a_site_refuses_terms_that_would_round_its_update_away(monkeypatch, plan, giant):
    monkeypatch.setattr(cohort, "coarseners", lambda *_: {})
    monkeypatch.setattr(cohort, "outsized", lambda _: {})
    simulator = Simulator(4, **plan).begin(updates(giant)).run_until("upload")
    with pytest.raises(PeerError, match=r"put site-3 in the cohort.*site-0 would be rounded away"):
        simulator.ask(0)


def test_an_honest_coordinator_leaves_the_giant_out_and_loses_no_round():
    result = InMemoryFederation(4, filter="none").aggregate(updates(2.0**31))
    assert result.accepted == [0, 1, 2]
    np.testing.assert_allclose(result.mean["c"], NOISE[:3, 2].mean(axis=0), atol=1e-7)


def test_two_colluders_cannot_cover_for_each_other():
    given = [*updates(2.0**31), updates(2.0**31)[3], updates(1)[0]]
    result = InMemoryFederation(6, filter="none", colluders=2).aggregate(given)
    assert result.accepted == [0, 1, 2, 5]


@pytest.mark.parametrize("bits", [32, 16])
def test_a_small_weight_alone_is_no_ground(bits):
    federation = InMemoryFederation(4, filter="none", bits=bits)
    assert not federation.aggregate(updates(100), weights=[1e-9, 1, 1, 1]).excluded
    assert not federation.aggregate(updates(4), weights=[1, 1, 1, 1e12]).excluded


def test_a_colluder_cannot_hide_its_size_behind_a_large_weight():
    given = [NOISE[0, 0], 64 * NOISE[1, 0], NOISE[2, 0], 2.0**23 * NOISE[3, 0]]
    result = InMemoryFederation(4, filter="none").aggregate(given, weights=[1, 1, 1, 1000])
    assert result.accepted == [0, 1, 2]


@pytest.mark.parametrize("bits", [32, 16])
def test_a_head_that_only_one_site_trains_is_no_ground(bits):
    given = [each | {"c": each["c"] * 1e-12} for each in updates(1e12)]
    assert not InMemoryFederation(4, filter="none", bits=bits).aggregate(given).excluded


def test_a_site_whose_own_update_is_tiny_gets_nobody_left_out():
    given = [NOISE[0, 0] * 1e-15, *NOISE[1:, 0]]
    assert not InMemoryFederation(4, filter="none").aggregate(given).excluded
