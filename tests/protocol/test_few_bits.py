"""Under public, unequal weights, a precise sum of values with few bits must not give each away."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from secagg import InMemoryFederation
from secagg.tensors.blur import Blurred
from tests.simulator import Simulator

WEIGHTS = [1009.0, 2003.0, 1500.0]  # the last site colludes, and sends zeros
STEPS = np.random.default_rng(0).integers(1, 100, (2, 400))


def share_recovered(values, step, model=None, reproducible=True):
    """Solve the sum of two sites for whole numbers of steps, as a coordinator would."""
    simulator = Simulator(3).begin(values, WEIGHTS, model=model)
    for site, given in simulator.assignments.items():
        update = replace(given.train(), model=model)
        simulator.assignments[site] = replace(
            given, train=lambda update=update: update, reproducible=reproducible
        )
    total = simulator.finish().average.change["x"].astype(np.float64) * sum(WEIGHTS) / step
    guesses = np.arange(1, 100) + (0 if model else 1 / step)
    second = (total[:, None] - WEIGHTS[0] * guesses) / WEIGHTS[1]
    found = np.abs(second - second.round()).argmin(axis=1) + 1
    return (found == STEPS[0]).mean()


@pytest.mark.parametrize(
    ("dtype", "step"), [(np.float16, 2.0**-10), (np.float32, 2.0**-10), (np.float32, 2.0**-7)]
)
def test_a_sum_does_not_tell_half_precision_updates_apart(dtype, step):
    """Both float16 and bfloat16 may arrive widened to float32."""
    values = [*(1 + STEPS * step).astype(dtype), np.zeros(400, dtype)]
    assert share_recovered(values, step) < 0.05


def test_a_deployed_site_blurs_a_float32_model_that_barely_moved():
    model = {"x": np.ones(400, np.float32)}
    values = [*(1 + STEPS * 2.0**-23).astype(np.float32), model["x"]]
    assert share_recovered(values, 2.0**-23, model) > 0.95  # the attack works, in an experiment
    assert share_recovered(values, 2.0**-23, model, reproducible=False) < 0.05


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_blurred_value_still_rounds_to_itself(dtype):
    values = torch.randn(5000, generator=torch.Generator().manual_seed(0)).to(dtype)
    values[:4] = torch.tensor([0, 1, -2, 0.5])
    blurred = Blurred({"x": values.float().numpy()}, None, ["x"], "west", b"s" * 32)["x"]
    assert (blurred != values.double().numpy()).mean() > 0.99
    assert (torch.from_numpy(blurred).to(dtype) != values).sum() <= 2  # PyTorch rounds twice


def test_what_did_not_change_and_round_numbers_stay_exact():
    frozen, round_ = STEPS[0].astype(np.float16) / 7, STEPS[1].astype(np.float32) / 4
    update, model = {"frozen": frozen, "round": round_}, {"frozen": frozen, "round": round_ * 0}
    np.testing.assert_equal(dict(Blurred(update, model, update, "west", b"s" * 32)), update)


def test_an_experiment_in_half_precision_repeats():
    updates = list(np.random.default_rng(0).normal(size=(3, 500)).astype(np.float16))
    first, second = (InMemoryFederation(3, filter="none").aggregate(updates).mean for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, np.mean(updates, axis=0, dtype=float), atol=2e-3)
