"""The signal for a group that pushes mildly against the other sites, round after round."""

import numpy as np
import pytest

from secagg.filters import groups
from secagg.filters.auto import auto
from secagg.filters.survey import Survey
from tests.filters.scenes import observe

CLASSES = 10
AXES = np.eye(400)
COMMON, PADDING, *_ = AXES[CLASSES:]
HOSTILE = {16, 17, 18, 19}


def skewed(sites=20):
    """Return updates of length 1. Each site holds one class, and all share a little."""
    noise = AXES[-sites:]
    return np.sqrt(0.9) * AXES[np.arange(sites) % CLASSES] + np.sqrt(0.05) * (COMMON + noise)


def pushing(length, *, classes=4, sites=20, hostile=4):
    """Return updates of which the last reverse the work on the first few classes."""
    updates = skewed(sites)
    aim = -AXES[:classes].sum(axis=0) / np.sqrt(classes)
    updates[-hostile:] = length * (aim + 0.2 * AXES[-hostile:])
    return updates


def caught(rounds):
    """Return the sites that the signal alone picks out in each round."""
    memory, found = {}, []
    for updates in rounds:
        survey = Survey(observe(updates, memory=memory))
        found.append(set(groups.undoing(survey)))
        memory = survey.memory
    return found


def reasons(rounds, trend=None):
    """Return the whole rule's reasons in the last round, by site."""
    memory = {}
    for updates in rounds:
        ruling = auto(observe(updates, trend=trend, memory=memory))
        memory = ruling.memory
    return {int(site): why for site, why in ruling.rejected.items()}


def test_a_push_too_mild_for_the_other_signals_is_rejected():
    assert not reasons([skewed()] * 2)
    rejected = reasons([pushing(0.3)] * 2)
    assert set(rejected) == HOSTILE
    assert all("keeps undoing" in why for why in rejected.values())


def test_the_first_rounds_are_not_free():
    assert caught([pushing(0.8)] * 2)[-1] == HOSTILE


def test_a_harmless_direction_added_to_the_push_does_not_hide_it():
    updates = pushing(0.5)
    updates[16:] += 0.8 * PADDING
    assert caught([updates] * 10)[-1] == HOSTILE


def test_a_longer_push_does_not_pass_where_a_shorter_one_is_caught():
    assert caught([pushing(2.5)] * 10)[-1] == HOSTILE


def test_the_two_sites_whose_class_is_attacked_are_kept():
    assert not set().union(*caught([pushing(1, classes=1)] * 10)) - HOSTILE


def test_updates_too_long_to_count_frame_nobody():
    updates = pushing(5, classes=1)
    updates[1] = skewed(21)[20]  # the class now has three honest sites
    assert not set().union(*caught([updates] * 10)) - HOSTILE


def test_a_caught_site_stays_caught_when_its_group_turns_honest():
    alone = np.vstack([skewed()[:19], pushing(0.8)[19:]])
    assert caught([alone] * 20)[-1] == set()
    assert caught([pushing(0.8)] * 2 + [alone] * 20)[-1] == {19}


def test_a_group_that_stops_is_let_back_in_and_no_longer_watched():
    stopped = [pushing(0.8)] * 2 + [skewed()] * 30
    assert caught(stopped)[-1] == set()
    alone = np.vstack([skewed()[:19], pushing(0.8)[19:]])
    assert caught(stopped + [alone] * 20)[-1] == set()


def test_a_caught_group_frames_nobody():
    framing = pushing(1, classes=1)
    framing[1] = skewed(21)[20]  # the class now has three honest sites
    assert not set().union(*caught([pushing(0.8)] + [framing] * 10)) - HOSTILE


def test_a_push_is_not_made_up_for_by_help_with_another_class():
    updates = pushing(0.5)
    updates[16:] += 0.3 * AXES[5]
    assert caught([updates] * 10)[-1] == HOSTILE


def test_updates_may_undo_each_other_once_they_are_short():
    assert caught([skewed()] + [pushing(0.5)] * 40)[-1] == HOSTILE
    assert not any(caught([skewed()] + [0.3 * pushing(0.5)] * 40))


def test_the_same_share_of_a_smaller_federation_may_push_harder():
    updates = pushing(0.11, sites=15, hostile=3)
    assert not any(caught([updates] * 10))
    assert caught([np.vstack([updates, updates])] * 10)[-1] == {12, 13, 14, 27, 28, 29}


@pytest.mark.parametrize(("sites", "applies"), [(7, False), (8, True)])
def test_the_signal_applies_from_eight_sites(sites, applies):
    ruling = auto(observe(skewed(sites)))
    assert ("undone/0" in ruling.memory) == applies


@pytest.mark.parametrize(("lean", "rejected"), [(1.2, set()), (-0.4, {0, 10})])
def test_sites_may_lean_against_the_trend_if_it_follows_suspects(lean, rejected):
    trend = AXES[1:CLASSES].sum(axis=0) - 3 * AXES[0]
    assert set(reasons([skewed()] * 2, trend)) == {0, 10}
    updates = pushing(0.08)
    updates[16:] += 0.05 * PADDING
    assert set(reasons([updates] * 2, trend + lean * PADDING)) == rejected
