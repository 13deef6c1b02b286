"""Whoever sees the sketch of a small model can read it, so a round says so."""

import numpy as np
import pytest

from tests.simulator import Simulator

JURY = 'with judge = "sites", nobody sees a sketch'


def warnings_of(sizes, **plan):
    rng = np.random.default_rng(0)
    updates = [{name: rng.normal(size=size) for name, size in sizes.items()} for _ in range(3)]
    outcome = Simulator(3, "norm", **plan).begin(updates).finish()
    return [each for each in outcome.warnings if "sketch" in each]


@pytest.mark.parametrize(
    ("plan", "reader", "readable"),
    [
        ({}, "coordinator", 500),
        ({"referee": True}, "referee", 64),
        ({"scheme": "ckks"}, "referee", 320),
    ],
)
def test_a_small_model_gets_a_warning_that_points_to_the_jury(plan, reader, readable):
    (warning,) = warnings_of({"x": readable}, **plan)
    assert f"shows the {reader}" in warning
    assert warning.endswith(JURY)
    assert not warnings_of({"x": 8 * readable}, **plan)
