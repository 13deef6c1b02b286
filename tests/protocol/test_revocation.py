"""Revocation lists and renewal, as the coordinator checks them and as every peer does again."""

import pytest

from secagg.crypto.signing import SigningKey, fingerprint
from secagg.enrolment.planning import TOKEN_LIFETIME, party_token
from secagg.errors import PeerError, VerificationError
from secagg.identity.revocation import MAX_LIST_BYTES, MAX_REVOKED, RevocationList
from secagg.protocol.coordinator.directory import start_run
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.revocations import Revocations
from secagg.protocol.store import MemoryStore
from tests.simulator import Simulator, names


def new_list(federation, who, version=2, revoke=True, lifetime=TOKEN_LIFETIME, root=None):
    organisation = federation.plan.subject(who).organisation
    keys = [fingerprint(federation.parties[who].key.public.raw)] * revoke
    root = root or federation.roots[organisation]
    return RevocationList.issue(root, organisation, version, federation.now + lifetime, keys)


def hand(federation, listed, *parties):
    for who in parties:
        held = federation.parties[who].revocations
        federation.change(who, revocations={**held, listed.organisation: listed})


def renew(federation, who):
    party = federation.parties[who]
    root = federation.roots[who]
    federation.change(who, token=party_token(party.plan, who, root, party.key, federation.now))
    version = party.revocations[who].version + 1
    hand(federation, new_list(federation, who, version, revoke=False), who)


def test_a_revoked_site_is_refused_by_the_coordinator_and_the_run_goes_on():
    federation = Simulator()
    federation.begin().finish()
    hand(federation, new_list(federation, "site-4"), COORDINATOR)
    assert "its key was revoked by site-4" in federation.enrol().refused["site-4"]
    assert federation.begin().finish().average.change["x"][0] == 2.5


def test_peers_remember_a_revocation_when_the_coordinator_forgets_it():
    federation = Simulator()
    before = federation.parties[COORDINATOR]
    hand(federation, new_list(federation, "site-4"), COORDINATOR)
    federation.enrol()
    federation.now += 1
    federation.parties[COORDINATOR], federation.stores[COORDINATOR] = before, MemoryStore()
    start_run(*federation.coordinator)
    federation.begin_enrolment().run_until("roster")
    with pytest.raises(PeerError, match="listed site-4, but its key was revoked"):
        federation.ask(0)


@pytest.mark.parametrize(
    ("revoked", "cause"),
    [("site-4", "put site-4 in a round, but its key was revoked"), (COORDINATOR, "was revoked")],
)
def test_a_list_that_the_coordinator_withholds_counts_from_the_next_round(revoked, cause):
    federation = Simulator().begin()
    hand(federation, new_list(federation, revoked), "site-0")
    with pytest.raises(PeerError, match=cause):
        federation.ask(0)


def test_the_referee_judges_no_round_with_a_site_that_it_knows_is_revoked():
    federation = Simulator(rule="auto", referee=True).begin().run_until("judge")
    hand(federation, new_list(federation, "site-4"), REFEREE)
    with pytest.raises(PeerError, match="put site-4 in a round, but its key was revoked"):
        federation.ask(REFEREE)


def test_no_site_joins_a_revoked_coordinator():
    federation = Simulator().begin_enrolment()
    hand(federation, new_list(federation, COORDINATOR), "site-0")
    with pytest.raises(PeerError, match="its key was revoked by coordinator"):
        federation.ask(0)


def test_an_older_list_never_replaces_a_newer_one():
    federation = Simulator()
    held = Revocations(federation.parties["site-0"], federation.stores["site-0"])
    held.learn({"site-4": new_list(federation, "site-4", 5).signed})
    for version in (4, 5):
        held.learn({"site-4": new_list(federation, "site-4", version, revoke=False).signed})
    assert (
        Revocations(federation.parties["site-0"], federation.stores["site-0"]).about("site-4").keys
    )


def test_an_expired_list_vouches_for_nobody_though_the_token_is_good():
    federation = Simulator().begin_enrolment().run_until("roster")
    hand(federation, new_list(federation, "site-4", revoke=False, lifetime=-1), "site-0", "site-4")
    with pytest.raises(PeerError, match="site-4's revocation list has expired"):
        federation.ask(0)
    start_run(*federation.coordinator)
    assert "revocation list has expired" in federation.enrol().refused["site-4"]


@pytest.mark.parametrize(
    "forged",
    [
        lambda federation: new_list(federation, "site-4", root=SigningKey.generate()).signed,
        lambda federation: RevocationList.issue(federation.roots["site-4"], "x", 9, 0, []).signed,
        lambda federation: b"",
    ],
    ids=["another root", "another organisation", "empty"],
)
def test_the_coordinator_cannot_write_a_list(forged):
    federation = Simulator().begin_enrolment().run_until("roster")
    with pytest.raises(PeerError, match="site-4's revocation list is bad"):
        federation.ask(0, federation.forge(revocations={"site-4": forged(federation)}))


def test_a_list_that_one_member_brings_takes_out_another_before_the_roster():
    federation = Simulator(organisations={"site-0": "pair", "site-4": "pair"})
    federation.enrol(names(1, 2, 3, 4))
    hand(federation, new_list(federation, "site-4"), "site-0")
    directory = federation.enrol()
    assert sorted(directory.ready) == list(names(0, 1, 2, 3))
    assert "was revoked by pair" in directory.refused["site-4"]


def test_a_run_outlives_every_first_token_if_each_party_renews_its_own():
    federation = Simulator()
    for _ in range(3):
        assert federation.begin().finish().average.change["x"][0] == 3
        federation.now += 0.7 * TOKEN_LIFETIME
        for who in federation.parties:
            renew(federation, who)


def test_a_renewal_does_not_end_a_round_that_is_being_resumed():
    federation = Simulator().begin().run_until("confirm")
    resume = federation.machine
    federation.now += 1000
    for who in federation.parties:
        renew(federation, who)
    federation.enrol()
    federation.machine = resume
    assert federation.finish().average.change["x"][0] == 3


def test_a_resumed_round_goes_on_without_a_site_that_was_revoked_meanwhile():
    federation = Simulator().begin().run_until("upload")
    resume = federation.machine
    hand(federation, new_list(federation, "site-4"), COORDINATOR)
    federation.enrol()
    federation.machine = resume
    assert "too few sites" in federation.finish().failure
    assert federation.begin().finish().average.change["x"][0] == 2.5


def test_a_connection_cannot_become_another_site_when_it_is_greeted_again():
    federation = Simulator()
    federation.enrol(names(0, 1, 2, 3))
    renew(federation, COORDINATOR)
    federation.aliases["site-3"] = "site-4"
    assert "on the connection of site-3" in federation.enrol(names(0, 1, 2, 3)).refused["site-3"]


def test_a_site_that_takes_another_plan_leaves_its_run():
    federation = Simulator().begin()
    federation.change(0, plan_digest=bytes(32))
    with pytest.raises(PeerError, match="is in no run"):
        federation.ask(0)


def test_a_site_whose_link_was_down_for_six_minutes_rejoins():
    federation = Simulator().begin().run_until("upload").drop(4, "upload")
    assert federation.finish().average.change["x"][0] == 2.5
    federation.now += 360
    assert len(federation.begin(addresses=names(0, 1, 2, 3)).finish().weights) == 4
    federation.silent.clear()
    assert federation.begin().finish().average.change["x"][0] == 3


def test_a_site_that_knows_of_a_revocation_tells_the_coordinator():
    federation = Simulator()
    federation.begin().finish()
    hand(federation, new_list(federation, "site-4"), "site-0")
    assert list(federation.begin().finish().excluded) == ["site-0"]
    assert tuple(federation.begin().finish().weights) == names(0, 1, 2, 3)


def test_a_site_stops_in_mid_round_for_a_revoked_coordinator_and_joins_its_successor():
    federation = Simulator()
    federation.now += 3600  # a thief dates its run late
    start_run(*federation.coordinator)
    federation.begin().run_until("upload")
    hand(federation, new_list(federation, COORDINATOR), *federation.parties)
    with pytest.raises(PeerError, match="its key was revoked"):
        federation.ask(0)
    federation.now -= 3000
    federation.change(COORDINATOR, key=SigningKey.generate())
    party, root = federation.parties[COORDINATOR], federation.roots[COORDINATOR]
    token = party_token(party.plan, COORDINATOR, root, party.key, federation.now)
    federation.change(COORDINATOR, token=token)
    federation.stores[COORDINATOR] = MemoryStore()
    start_run(*federation.coordinator)
    assert len(federation.begin().finish().weights) == 5


def test_a_site_that_lost_its_state_is_back_after_one_round():
    federation = Simulator()
    federation.begin().finish()
    federation.stores["site-0"] = MemoryStore()
    assert [len(federation.begin().finish().weights) for _ in range(2)] == [4, 5]


def test_the_fullest_list_verifies_and_a_longer_one_is_refused_unread():
    root, keys = SigningKey.generate(), [f"{number:064x}" for number in range(MAX_REVOKED)]
    signed = RevocationList.issue(root, "o" * 63, 2**62, 2_000_000_000, keys).signed
    assert RevocationList.verify(signed, root.public, "o" * 63).keys == set(keys)
    with pytest.raises(VerificationError, match="longer than"):
        RevocationList.verify(signed.ljust(MAX_LIST_BYTES + 1), root.public, "o" * 63)
