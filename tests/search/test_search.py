"""The search finds no hole in the protocol, and finds one wherever a check is taken out."""

from collections import Counter

import pytest

from tests.search.machine import SETTINGS, search
from tests.search.removals import REMOVALS
from tests.search.tracker import Hole

QUICK_SETTINGS = ("masks", "ring", "coordinator", "referee", "jury", "mk-ckks", "ckks")
QUICK_REMOVALS = ("quorum", "fewest-sites", "allowed-shares", "threshold", "fresh-pair-seeds")


def long_unless(quick, names):
    return [pytest.param(name, marks=[pytest.mark.long] * (name not in quick)) for name in names]


@pytest.mark.parametrize("name", long_unless(QUICK_SETTINGS, SETTINGS))
def test_a_hostile_coordinator_opens_only_sums_that_hide_each_site(name):
    setting, counts = SETTINGS[name], Counter()
    least = Counter({"sums": 4, "sums of early uploads": int(setting.scheme != "ckks")})
    for seed in range(10):
        search(setting, seed, counts, examples=7)
        if counts >= least:
            break
    assert counts >= least
    assert counts["answers"] < counts["requests"]


@pytest.mark.parametrize("name", long_unless(QUICK_REMOVALS, REMOVALS))
def test_the_search_finds_the_hole_that_a_missing_check_leaves(name):
    removal = REMOVALS[name]
    with removal.applied(), pytest.raises(Hole):
        for seed in range(100):
            search(SETTINGS[removal.setting], seed, Counter())
