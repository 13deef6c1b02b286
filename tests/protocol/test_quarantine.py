"""Quarantine, probation, and a filter that is only watched."""

import numpy as np
import pytest

from secagg import InMemoryFederation, Ruling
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


def reject_the_last(seen):
    return Ruling({seen.sites[-1]: "last"})


def test_quarantine_never_holds_half_of_the_sites():
    terms = {"strikes": 1, "rounds": 50}
    federation = Simulator(8, {"rule": f"{__name__}:reject_the_last", "quarantine": terms})
    outcomes = [federation.begin().finish() for _ in range(6)]
    assert [len(outcome.weights) for outcome in outcomes] == [7, 6, 5, 4, 4, 4]


def test_a_rejected_site_that_forces_a_repeat_still_gets_its_strike():
    updates = [{"x": x, "count": np.array(1)} for x in HONEST]
    updates[3] = {"x": ATTACK[3], "count": np.array(500_000)}
    federation = Simulator(4, FILTER)
    outcome = federation.begin(updates).finish()
    assert (outcome.average, outcome.repeat_with) == (None, names(0, 1, 2))
    assert federation.ledger.penalties("site-3").strikes == (1,)
