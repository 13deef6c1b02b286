"""The search for a site that spoils rounds cannot be steered by when that site spoils."""

import itertools
import random
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secagg.protocol.coordinator import bisection
from secagg.protocol.coordinator.bisection import Bisection
from secagg.protocol.policy import Policy
from secagg.protocol.reasons import Cause
from secagg.protocol.schemes.masks.site import Masking
from tests.simulator import Simulator, names

# Each is told the search as it stands, which is more than a site knows.
HABITS = {
    "always": lambda search, round_: True,
    "every other round": lambda search, round_: round_ % 2 == 0,
    "seldom": lambda search, round_: round_ % 20 == 0,
    "once cleared": lambda search, round_: not search.suspects or "spoiler" in search.passed,
    "when few sit out": lambda search, round_: not search.suspects or search.age > 15,
}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(bisection, "_RANDOM", random.Random(0))  # noqa: S311


def suspended(sites, spoilers, spoils, fewest=3):
    """Yield each site that the search finds, which then stays away."""
    search, sites = Bisection(), set(sites)
    for round_ in range(50_000):
        accepted = sites - set(search.to_bench(sites)[: len(sites) - fewest])
        if accepted & spoilers and spoils(search, round_):
            search, found = search.after_failure(accepted)
            sites -= {found}
            yield from [found] if found else ()
        else:
            search = search.after_success(accepted)


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("count", [4, 5, 10, 40])
def test_a_lone_spoiler_is_found_and_nobody_else_whenever_it_spoils(habit, count):
    sites = ["spoiler", *names(*range(count - 1))]
    assert {next(suspended(sites, {"spoiler"}, HABITS[habit])) for _ in range(30)} == {"spoiler"}


@given(st.integers(5, 40), st.data())
def test_sites_that_always_spoil_are_all_found_and_nobody_else(count, data):
    sites = names(*range(count))
    spoilers = data.draw(st.sets(st.sampled_from(sites), min_size=1, max_size=count // 5))
    found = suspended(sites, spoilers, HABITS["always"])
    assert set(itertools.islice(found, len(spoilers))) == spoilers


def test_after_one_accident_sites_sit_out_ever_more_seldom_and_then_never():
    sites, benched = names(*range(10)), []
    search, _ = Bisection().after_failure(sites)
    for _ in range(120):
        benched.append(search.to_bench(sites))
        search = search.after_success(set(sites) - set(benched[-1]))
    assert 4 <= sum(map(bool, benched)) < 30 and search == Bisection()


@pytest.mark.parametrize(
    "plan",
    [
        {"scheme": "ckks"},
        {"scheme": "mk-ckks", "rule": "norm"},
        pytest.param({"scheme": "mask"}, marks=pytest.mark.long),
        pytest.param(
            {"scheme": "mk-ckks", "rule": "norm", "judge": "sites"}, marks=pytest.mark.long
        ),
    ],
    ids=str,
)
def test_a_site_that_spoils_on_and_off_is_suspended_and_at_once_when_it_returns(plan):
    federation, out = Simulator(5, **plan), []
    updates = [np.ones(100)] * 5
    for round_ in range(200):
        federation.lies.clear()
        if round_ % 2 == 0 or out:
            federation.replace_upload(3, lambda bulk: bulk[:-64] + bytes(64))
        outcome = federation.begin(updates).finish()
        causes = {site: why.cause for site, why in outcome.excluded.items()}
        assert {causes.get(site) for site in names(0, 1, 2, 4)} <= {None, Cause.BENCHED}
        # Nothing that a site is sent before it has uploaded says who will sit out.
        assert len(federation.ledger.terms.cohort) == 5 - (
            causes.get("site-3") is Cause.SUSPENDED and not outcome.failure
        )
        if outcome.failure and (out or causes.get("site-3") is Cause.SUSPENDED):
            out.append(federation.ledger.penalties("site-3").returns)
        if len(out) == 2:
            break
    assert len(out) == 2 and out[1] > out[0]


def test_fewer_sit_out_if_the_sites_own_limits_need_that():
    federation = Simulator(6)
    for site in range(6):
        federation.change(site, policy=Policy(min_sites=5))
    federation.add_to_upload(5, {101: 1}).begin().finish()
    federation.lies.clear()
    assert len(federation.begin().finish().weights) == 5


def test_a_spoiler_that_insists_on_all_the_others_sits_out_alone():
    federation = Simulator(4).add_to_upload(3, {101: 1})
    federation.change(3, policy=Policy(min_sites=4))
    assert federation.begin().finish().failure
    assert [tuple(federation.begin().finish().weights) for _ in range(3)] == [names(0, 1, 2)] * 3


def test_a_site_cannot_end_the_search_by_seeming_to_be_of_an_earlier_release():
    federation = Simulator(6).add_to_upload(5, {101: 1})
    for step in ("train", "upload", "confirm", "unmask", "close"):
        lie = federation.lies.get(("site-5", step), lambda reply: reply)
        federation.tamper(5, step, lambda reply, lie=lie: replace(lie(reply), protocol=1))
    federation.begin().finish()
    federation.begin().finish()
    assert not federation.ledger.state.all_current and len(federation.ledger.accepted) == 3


def test_two_sites_that_disagree_on_their_seed_are_not_summed_together(monkeypatch):
    true = Masking.seed

    def seed(masking, other):
        return bytes(32) if (masking.site, other) == names(4, 1) else true(masking, other)

    monkeypatch.setattr(Masking, "seed", seed)
    outcome = Simulator(rule="norm", scheme="mk-ckks").begin([np.ones(9)] * 5).finish()
    assert outcome.average.change["x"][0] == 1 and tuple(outcome.excluded) in (names(1), names(4))
    assert "site-1 or site-4 used a false seed for the mask that they share" in outcome.warnings


def test_a_search_that_the_first_release_stored_begins_anew():
    stored = msgpack.packb([1, {"suspects": ["a", "b"], "cleared": ["c"], "age": 1}])
    assert Bisection.unpack(stored) == Bisection()
