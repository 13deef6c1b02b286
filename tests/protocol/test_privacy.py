"""The noise in the opened sum, and the budget that each site keeps for itself."""

import math

import dp_accounting
import numpy as np
import pytest
from scipy import stats

from secagg.errors import Declined, PeerError
from secagg.protocol.coordinator.directory import start_run
from secagg.protocol.policy import Policy
from secagg.protocol.privacy import noise_for
from secagg.tensors.noise import gaussian
from tests.simulator import Simulator

SIZE = 100_000
WEIGHTS = [10, 10, 20, 20, 30, 80]
ZEROS = [np.zeros(SIZE, np.float32)] * 6
SMALL = [np.zeros(10)] * 6


def private(noise=None, uploads=2, **plan):
    noise = noise or noise_for(4.0, 1e-5, uploads)
    privacy = {"epsilon": 4.0, "delta": 1e-5, "clip": 0.5, "noise": noise}
    return Simulator(6, weights=WEIGHTS, min_sites=4, privacy=privacy, **plan)


@pytest.mark.parametrize(
    ("plan", "dropped"),
    [({}, ()), ({}, (0, 1)), ({"scheme": "ckks"}, (4, 5))],
    ids=["all", "dropouts", "ckks"],
)
def test_the_sum_has_the_variance_that_the_accountant_assumed_without_a_colluders_noise(
    plan, dropped
):
    federation = private(**plan)
    for site in dropped:
        federation.drop(site, "upload")
    federation.begin(ZEROS).run_until("upload")
    colluder = np.frombuffer(federation.stores["site-2"].get("update/change"), np.float32)
    outcome = federation.finish()
    total = outcome.average.change["x"] * sum(outcome.weights.values()) - WEIGHTS[2] * colluder
    assumed = (federation.plan.privacy.noise * 0.5 * max(WEIGHTS)) ** 2
    honest = len(outcome.weights) - 1
    # A variance from this many values has a standard error of 0.45%.
    assert total.var() / assumed == pytest.approx(honest / 3, rel=0.025) and honest >= 3


def test_the_noise_is_gaussian_and_fresh():
    assert stats.kstest(gaussian(SIZE), "norm").pvalue > 1e-7
    assert not (gaussian(8) == gaussian(8)).any()


def test_another_accountant_agrees_with_the_noise():
    event = dp_accounting.GaussianDpEvent(noise_for(4.0, 1e-5, 20))
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    assert accountant.compose(event, 20).get_epsilon(1e-5) == pytest.approx(4.0, abs=0.01)


def test_a_long_update_is_clipped_and_one_that_is_not_finite_counts_as_zero(monkeypatch):
    monkeypatch.setattr("secagg.tensors.noise.gaussian", np.zeros)
    updates = [
        {"x": np.array([value, 0.0]), "steps": np.array(7)} for value in (0, 0, 0, 0.1, np.nan, 1e6)
    ]
    change = private().begin(updates).finish().average.change
    assert change["x"][0] * sum(WEIGHTS) == pytest.approx(20 * 0.1 + 80 * 0.5, rel=1e-4)
    assert change["steps"] == 0


@pytest.mark.parametrize("rule", ["none", "norm"])
def test_an_announcement_says_nothing_of_the_data(rule):
    def announced(value, weight):
        federation = private(rule=rule).begin(
            [np.full(3000, value)] * 6, [weight] * 6, [{"loss": value}] * 6
        )
        assert len(federation.finish().weights) >= 4
        return federation.replies("train")["site-0"].model_dump(exclude={"run", "request"})

    assert announced(1e-9, 1) == announced(1e9, 999)


def test_no_site_uploads_beside_a_colluder_who_would_coarsen_the_scale():
    federation = private().begin(SMALL).run_until("upload")
    huge = federation.replies("train")["site-5"].replace(magnitudes=(60,))
    cohort = federation.statement().announcements | {
        "site-5": huge.sign(federation.parties["site-5"].key)
    }
    with pytest.raises(PeerError, match="not those that the plan's privacy fixes"):
        federation.ask(0, federation.forge(announcements=cohort))


def test_every_upload_is_charged_and_a_site_stops_when_its_own_budget_is_spent():
    federation = private()
    for site in range(3):
        federation.drop(site, "upload")
    assert federation.begin(SMALL).finish().failure  # though void, it cost the three who uploaded
    federation.silent.clear()
    assert len(federation.begin(SMALL).finish().weights) == 6
    start_run(*federation.coordinator)  # a new run brings no new budget
    excluded = federation.begin(SMALL).finish().excluded
    assert list(excluded) == ["site-3", "site-4", "site-5"]
    assert "has spent the plan's privacy budget, ε = 4" in excluded["site-3"]


def test_a_site_does_not_take_the_plans_word_that_its_noise_is_enough():
    with pytest.raises(Declined, match="privacy budget"):
        private(noise=noise_for(4.0, 1e-5, 1) / math.sqrt(2)).begin(SMALL).ask(0)


def test_a_policy_has_a_budget_of_its_own_and_can_insist_on_privacy():
    for federation, cause in (
        (private(), "its own privacy budget"),
        (Simulator(6), "requires differential privacy"),
        (private(rule="norm"), "with no filter"),
        (private(scheme="ckks"), "under masks"),
    ):
        federation.begin(SMALL).change(0, policy=Policy(max_epsilon=1.0))
        machine = federation.machine
        # Under CKKS the round opens with a request to the key holder alone.
        if "site-0" not in machine().requests():
            for holder in machine().requests():
                machine().receive(holder, federation.ask(holder))
            machine().advance()
        with pytest.raises(Declined, match=cause):
            federation.ask(0)


def test_no_tally_leaves_without_noise():
    with pytest.raises(Declined, match="gives no tally"):
        private().begin(SMALL, tally=True).ask(0)
