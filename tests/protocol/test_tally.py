"""Tallies, and how a run ends."""

from dataclasses import replace

import numpy as np
import pytest

from secagg.crypto.hashing import sha256
from secagg.crypto.signing import SigningKey
from secagg.enrolment.planning import party_token
from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.wire import Scope
from tests.simulator import SEEDED_SCHEMES, Simulator, names

UPDATES = [*np.random.default_rng(0).normal(size=(4, 3000)), np.full(3000, 50.0)]

pytestmark = [
    pytest.mark.usefixtures("seeded_scheme"),
    pytest.mark.parametrize("seeded_scheme", SEEDED_SCHEMES, indirect=True),
]


@pytest.mark.parametrize("plan", [{}, {"scheme": "ckks"}], ids=["mask", "ckks"])
def test_a_tally_is_not_sketched_or_judged_and_does_not_shorten_a_quarantine(plan):
    federation = Simulator(rule={"rule": "norm", "quarantine": {"strikes": 1, "rounds": 1}}, **plan)
    assert len(federation.begin(UPDATES, tally=True).finish().weights) == 5
    assert federation.replies("sketch") == {}
    federation.begin(UPDATES).finish()
    for tally in (True, True, False):
        assert "until round 3" in federation.begin(UPDATES, tally=tally).finish().excluded["site-4"]


def test_the_coordinator_cannot_pass_an_update_off_as_a_tally():
    federation = Simulator(rule="auto").begin()
    with pytest.raises(PeerError, match="called an update a tally"):
        federation.ask(0, federation.forge(tally=True))


def test_a_spoilt_tally_benches_nobody():
    federation = Simulator(rule="auto").add_to_upload(4, {-1: 1})
    assert "masks did not cancel" in federation.begin(tally=True).finish().failure
    assert len(federation.begin().statement().cohort) == 5


@pytest.mark.parametrize("rejected", ["site-0", "ghost"])
def test_no_site_confirms_a_reason_against_someone_who_was_not_rejected(rejected):
    federation = Simulator().begin().run_until("confirm")
    with pytest.raises(PeerError, match="rejects a site that it accepts, or that took no part"):
        federation.ask(1, federation.forge(rejected={rejected: "poison"}))


@pytest.mark.parametrize(
    ("rounds", "file", "cause"), [(0, b"model", "at round 0, after 1"), (1, b"other", "other than")]
)
def test_no_site_signs_for_a_false_ending(rounds, file, cause):
    federation = Simulator()
    federation.begin().finish()
    scope, zeros = Scope(Directory.read(federation.stores[COORDINATOR]).run), bytes(32)
    leave = say.Leave.said(
        scope, COORDINATOR, log=zeros, rounds=rounds, model=zeros, file=sha256(b"model")
    )
    with pytest.raises(PeerError, match=cause):
        federation.ask(0, federation.packet("leave", leave, file))


def rekey(federation, who):
    party, key = federation.parties[who], SigningKey.generate()
    token = party_token(party.plan, who, federation.roots[who], key, federation.now)
    federation.parties[who] = replace(party, key=key, token=token)


def test_the_coordinator_cannot_change_its_key_within_a_run():
    federation = Simulator()
    federation.enrol()
    rekey(federation, COORDINATOR)
    assert "changed its key in the middle of a run" in federation.enrol().refused["site-0"]


def test_a_resumed_round_takes_no_answer_under_a_key_that_its_roster_lacks():
    federation = Simulator().begin()
    resume = federation.machine
    rekey(federation, "site-4")
    federation.aliases["again"] = "site-4"
    federation.enrol([*names(0, 1, 2, 3), "again"])
    assert resume().requests() == {}
