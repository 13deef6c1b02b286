"""A site's own policy holds, whatever the plan and the coordinator say."""

import pytest

from secagg.errors import Declined, PeerError
from secagg.protocol.coordinator.directory import start_run
from secagg.protocol.policy import Policy
from tests.simulator import Simulator, names

OTHERS = ["coordinator", *names(0, 1, 2, 3)]


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (Policy(organisations=OTHERS[:-1]), "does not trust site-3"),
        (Policy(schemes=["ckks"]), "does not allow the scheme 'mask'"),
        (Policy(require_referee=True), "requires a referee"),
    ],
)
def test_a_site_does_not_join_a_plan_that_its_policy_forbids(policy, cause):
    federation = Simulator()
    federation.change(4, policy=policy)
    assert cause in federation.enrol().refused["site-4"]
    assert tuple(federation.begin().finish().weights) == names(0, 1, 2, 3)


def test_a_site_joins_a_plan_that_its_policy_allows():
    federation = Simulator(referee=True)
    trusted = [*OTHERS, "referee"]
    federation.change(
        4, policy=Policy(organisations=trusted, schemes=["mask"], require_referee=True)
    )
    assert federation.begin().finish().excluded == {}


def test_a_policy_that_changes_in_the_middle_of_a_round_holds_at_once():
    federation = Simulator().begin().run_until("upload")
    federation.change(4, policy=Policy(schemes=[]))
    with pytest.raises(Declined, match="does not allow"):
        federation.ask(4)


def test_a_new_run_does_not_reset_the_most_rounds():
    federation = Simulator()
    federation.change(4, policy=Policy(max_rounds=2))
    assert federation.begin().finish().excluded == {}
    start_run(*federation.coordinator)
    assert federation.begin().finish().excluded == {}
    assert "allows 2 rounds" in federation.begin().finish().excluded["site-4"]


def test_a_site_neither_uploads_nor_sketches_for_a_cohort_below_its_own_minimum():
    federation = Simulator(rule="norm")
    federation.change(0, policy=Policy(min_sites=5))
    fewer = dict(list(federation.begin().run_until("upload").statement().announcements.items())[:4])
    with pytest.raises(PeerError, match="its policy needs 5 sites"):
        federation.ask(0, federation.forge(announcements=fewer))
