"""Quarantine, probation, a filter that is only watched, and the search by halves."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secagg import InMemoryFederation, Ruling
from secagg.crypto import ckks
from secagg.protocol.coordinator.bisection import Bisection
from secagg.protocol.reasons import Cause
from secagg.protocol.site.machine import Site
from secagg.protocol.store import MemoryStore
from secagg.storage.disk import DiskStore
from tests.simulator import Simulator, names

HONEST = [np.full(50, 1.0)] * 4
ATTACK = [*HONEST[:3], np.full(50, -10.0)]
TERMS = {"strikes": 2, "window": 3, "rounds": 2, "probation": 2}
FILTER = {"rule": "norm", "quarantine": TERMS}


def history(attacks, **settings):
    """One letter a round for the last site: accepted, rejected, or in quarantine."""
    federation = InMemoryFederation(4, filter={**FILTER, **settings})
    reasons = [
        federation.aggregate(ATTACK if a == "x" else HONEST).excluded.get(3) for a in attacks
    ]
    return "".join("." if not why else "q" if "quarantine" in why else "r" for why in reasons)


@pytest.mark.parametrize(
    ("attacks", "expected"),
    [
        ("xx....", "rrqq.."),
        ("x..x..x", "r..r..r"),
        ("xx...x.....", "rrqq.rqqqq."),
        ("xx....x.", "rrqq..r."),
    ],
    ids=["back after its term", "strikes lapse", "twice as long on probation", "probation ends"],
)
def test_the_terms_of_quarantine(attacks, expected):
    assert history(attacks) == expected


def test_quarantine_can_be_turned_off():
    assert history("xxx", quarantine={"strikes": 0}) == "rrr"


@pytest.mark.parametrize("referee", [False, True])
def test_a_rule_that_is_not_enforced_reports_and_excludes_nobody(referee):
    federation = InMemoryFederation(4, filter={**FILTER, "enforce": False}, referee=referee)
    for _ in range(3):
        result = federation.aggregate(ATTACK)
        assert (result.excluded, result.flagged) == ({}, {3: "update 10.0× the median length"})
        assert result.mean[0] == -1.75


def test_a_site_is_told_why_and_reconnecting_does_not_free_it():
    federation = Simulator(4, rule=FILTER)
    for _ in range(2):
        federation.begin(ATTACK).finish()
    notice = "in quarantine until round 5: rejected 2 times (update 10.0× the median length)"
    assert Site(federation.parties["site-3"], federation.stores["site-3"]).notice() == notice
    federation.enrol(names(0, 1, 2))
    federation.stores["site-3"] = MemoryStore()
    federation.aliases["new address"] = "site-3"
    assert federation.begin(
        HONEST, addresses=[*names(0, 1, 2), "new address"]
    ).finish().excluded == {"site-3": notice}


def test_a_site_that_missed_its_notice_is_told_later_and_only_once():
    federation = Simulator(4, rule={**FILTER, "quarantine": {**TERMS, "strikes": 1, "rounds": 3}})
    federation.silent["site-3"] = ["close"]
    federation.begin(ATTACK).finish()
    federation.silent.clear()
    federation.sent.clear()
    for _ in range(2):
        federation.begin(ATTACK).finish()
    assert [request.step for site, request in federation.sent if site == "site-3"] == ["close"]


def count_rounds(seen):
    """A rule that reports its memory and the trend, as the reason for a rejection."""
    rounds = seen.memory.get("rounds", 0) + 1
    trend = np.sqrt(seen.gram[-1, -1]) / seen.lengths[0]
    reason = f"{rounds:.0f} {trend:.2f} {seen.trend_cosines[3]:.2f}"
    return Ruling({seen.sites[3]: reason}, {"rounds": rounds})


@pytest.mark.parametrize("settings", [{}, {"referee": True}, {"scheme": "ckks"}])
def test_a_rules_memory_and_the_trend_survive_restarts(tmp_path, settings):
    rule = {"rule": f"{__name__}:count_rounds", "quarantine": {"strikes": 0}}
    federation = Simulator(4, rule, store=lambda who: DiskStore(tmp_path / who), **settings)
    reasons = [federation.begin(ATTACK, [1, 2, 3, 4]).finish().excluded["site-3"] for _ in range(3)]
    assert reasons == ["1 0.00 0.00", "2 0.20 -1.00", "3 0.36 -1.00"]


def test_under_ckks_halving_finds_the_site_that_keeps_spoiling_rounds_and_the_run_goes_on():
    (foreign,) = ckks.encrypt(ckks.generate_keys()[1], [np.zeros(ckks.SLOTS)])
    federation = Simulator(8, scheme="ckks").replace_upload(5, lambda bulk: foreign)
    for _ in range(40):
        outcome = federation.begin().finish()
        if any(why.cause is Cause.SUSPENDED for why in outcome.excluded.values()):
            break
    assert [site for site, why in outcome.excluded.items() if why.cause is Cause.SUSPENDED] == [
        "site-5"
    ]
    assert tuple(federation.begin().finish().weights) == names(0, 1, 2, 3, 4, 6, 7)


@given(st.integers(5, 40), st.data())
def test_halving_suspends_only_spoilers_and_in_the_end_all_of_them(count, data):
    sites = {f"site-{index}" for index in range(count)}
    spoilers = data.draw(st.sets(st.sampled_from(sorted(sites)), min_size=1, max_size=count // 5))
    search = Bisection()
    for _ in range(200 * len(spoilers)):
        cohort = search.choose(sites, fewest=3)
        assert len(cohort) >= 3
        if not cohort & spoilers:
            search = search.after_success(cohort)
            continue
        search, found = search.after_failure(cohort)
        assert found is None or found in spoilers
        sites -= {found}
    assert not sites & spoilers


def reject_the_last(seen):
    return Ruling({seen.sites[-1]: "last"})


def test_quarantine_never_holds_half_of_the_sites():
    terms = {"strikes": 1, "rounds": 50}
    federation = Simulator(8, {"rule": f"{__name__}:reject_the_last", "quarantine": terms})
    outcomes = [federation.begin().finish() for _ in range(6)]
    assert [len(outcome.weights) for outcome in outcomes] == [7, 6, 5, 4, 4, 4]


def test_a_suspect_that_stays_away_does_not_keep_the_others_benched():
    federation = Simulator(8).add_to_upload(5, {101: 1})
    while federation.begin().finish().failure is None or len(federation.ledger.accepted) == 8:
        pass
    federation.lies.clear()
    federation.drop(5, "train")
    sizes = [len(federation.begin().finish().weights) for _ in range(14)]
    assert sizes[-1] == 7


def test_a_search_gives_up_in_the_end():
    search = Bisection(suspects=names(0, 1))
    for _ in range(13):
        search = search.after_round(absent=(), sites=8)
    assert search == Bisection()
    assert Bisection(suspects=names(0)).after_round(absent=names(0), sites=8) == Bisection()


def test_a_rejected_site_that_forces_a_repeat_still_gets_its_strike():
    updates = [{"x": x, "count": np.array(1)} for x in HONEST]
    updates[3] = {"x": ATTACK[3], "count": np.array(500_000)}
    federation = Simulator(4, FILTER)
    outcome = federation.begin(updates).finish()
    assert (outcome.average, outcome.repeat_with) == (None, names(0, 1, 2))
    assert federation.ledger.penalties("site-3").strikes == (1,)
