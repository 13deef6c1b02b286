"""Identity, as the coordinator checks it and as every peer checks it again."""

import json
import time

import pytest

from secagg.crypto.hashing import sha256
from secagg.crypto.sealing import SealingKey
from secagg.crypto.signing import SigningKey
from secagg.enrolment.planning import TOKEN_LIFETIME, party_token
from secagg.errors import PeerError
from secagg.identity.revocation import RevocationList
from secagg.protocol import messages as say
from secagg.protocol.coordinator.directory import start_run
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.session import Session
from secagg.protocol.store import MemoryStore
from secagg.protocol.wire import Scope, Signed
from tests.simulator import Simulator, names, read


def reissue(federation, who, root=None, plan=None, now=None):
    """Give `who` a token from a root that everyone trusts for it, unless `root` is another."""
    party, trusted = federation.parties[who], SigningKey.generate()
    organisation = federation.plan.subject(who).organisation
    empty = RevocationList.issue(trusted, organisation, 1, federation.now + TOKEN_LIFETIME, [])
    for each, other in list(federation.parties.items()):
        roots = {**other.roots, organisation: trusted.public}
        federation.change(each, roots=roots, revocations={**other.revocations, organisation: empty})
    token = party_token(plan or party.plan, who, root or trusted, party.key, now or time.time())
    federation.change(who, token=token)
    return trusted


def expired(federation):
    reissue(federation, "site-4", now=time.time() - TOKEN_LIFETIME - 1)


def copied(federation):
    federation.change(4, key=SigningKey.generate())


def for_another_audience(federation):
    reissue(federation, "site-4", plan=federation.plan.replace(federation="0" * 32))


def from_another_organisations_root(federation):
    reissue(federation, "site-4", root=reissue(federation, "site-3"))


def stripped(federation):
    token = json.loads(federation.parties["site-4"].token)
    federation.change(4, token=json.dumps({**token, "signatures": token["signatures"][:1]}))


BAD_IDENTITIES = [
    (expired, "has expired"),
    (copied, "signature does not verify"),
    (for_another_audience, "another audience"),
    (from_another_organisations_root, "no valid Ed25519 signature by site-4's root"),
    (stripped, "two signatures"),
]


@pytest.mark.parametrize(("spoil", "cause"), BAD_IDENTITIES)
def test_the_coordinator_keeps_out_a_bad_identity_and_the_rest_go_on(spoil, cause):
    federation = Simulator()
    spoil(federation)
    refusal = federation.enrol().refused["site-4"]
    assert cause in refusal
    assert "site-4" in refusal
    assert tuple(federation.begin().finish().weights) == names(0, 1, 2, 3)
    assert {request.step for site, request in federation.sent if site == "site-4"} == {"hello"}


@pytest.mark.parametrize(("spoil", "cause"), BAD_IDENTITIES)
def test_peers_refuse_a_bad_identity_that_the_coordinator_let_in(spoil, cause):
    federation = Simulator()
    spoil(federation)
    federation.begin_enrolment().run_until("roster")
    join = next(reply for site, reply in federation.received if site == "site-4")
    joins = {**federation.statement().joins, "site-4": Signed.unpack(join.message)}
    with pytest.raises(PeerError, match=f"coordinator listed site-4, but .*{cause}"):
        federation.ask(0, federation.forge(joins=joins))


@pytest.fixture
def at_roster():
    return Simulator().begin_enrolment().run_until("roster")


def invented_join(federation, site):
    coordinator = federation.parties[COORDINATOR]
    join = say.Join.unpack(federation.statement().joins["site-1"].body)
    fake = join.replace(sender=site, sealing_key=SealingKey.generate().public)
    return {**federation.statement().joins, site: fake.sign(coordinator.key)}


def test_a_site_refuses_an_invented_site(at_roster):
    with pytest.raises(PeerError, match="site-9, who is not in the plan"):
        at_roster.ask(0, at_roster.forge(joins=invented_join(at_roster, "site-9")))


def test_a_site_refuses_a_peer_whose_sealing_key_was_swapped(at_roster):
    with pytest.raises(PeerError, match="listed site-1, but its signature does not verify"):
        at_roster.ask(0, at_roster.forge(joins=invented_join(at_roster, "site-1")))


def test_a_site_refuses_a_roster_with_a_key_that_it_no_longer_has(at_roster):
    roster = at_roster.request()
    hello = next(request for site, request in at_roster.sent if site == "site-0")
    at_roster.stores["site-0"] = MemoryStore()
    at_roster.ask(0, hello)
    with pytest.raises(PeerError, match="lacks its recipient's own key"):
        at_roster.ask(0, roster)


def test_a_site_refuses_an_older_roster(at_roster):
    at_roster.ask(0, at_roster.forge(version=5))
    with pytest.raises(PeerError, match="roster 1 after roster 5"):
        at_roster.ask(0)


def test_a_site_refuses_halves_for_another_roster_or_recipient():
    federation = Simulator().begin_enrolment().run_until("pair")
    with pytest.raises(PeerError, match="another roster"):
        federation.ask(0, federation.forge(roster=bytes(32)))
    misdirected = {"site-2": federation.statement(1).halves["site-2"]}
    with pytest.raises(PeerError, match="meant for another key"):
        federation.ask(0, federation.forge(halves=misdirected))


def test_a_site_does_not_join_a_coordinator_with_a_copied_token_or_another_plan():
    federation = Simulator().begin_enrolment()
    with pytest.raises(PeerError, match="another plan"):
        federation.ask(0, federation.forge(plan=bytes(32)))
    federation.change(COORDINATOR, key=SigningKey.generate())
    with pytest.raises(PeerError, match="signature does not verify"):
        federation.ask(0)


def test_a_site_answers_nothing_before_it_has_joined(at_roster):
    at_roster.stores["site-0"] = MemoryStore()
    with pytest.raises(PeerError, match="in no run"):
        at_roster.ask(0)


def test_a_site_never_returns_to_an_earlier_run():
    federation = Simulator()
    federation.begin().finish()
    earlier = [request for site, request in federation.sent if site == "site-0"]
    start_run(*federation.coordinator)
    federation.enrol()
    for request in earlier:
        with pytest.raises(PeerError, match=r"run that is over|another run"):
            federation.ask(0, request)


def test_a_run_dated_in_the_future_cannot_lock_a_site_out_of_later_ones():
    federation = Simulator().begin_enrolment()
    with pytest.raises(PeerError, match="in the future"):
        federation.ask(0, federation.forge(run=b"\x7f" * 24))


def test_a_join_is_good_only_on_the_connection_that_was_challenged():
    federation = Simulator().begin_enrolment(["site-0", "thief"])
    federation.machine().receive("thief", federation.ask(0))
    assert "another challenge" in federation.machine().directory.refused["thief"]


def test_one_identity_cannot_join_on_two_connections():
    federation = Simulator().begin_enrolment(["site-0", "twin"])
    for address in ("site-0", "twin"):
        federation.machine().receive(address, federation.ask(0, federation.request(address)))
    assert "already here" in federation.machine().directory.refused["twin"]


def test_the_coordinator_refuses_a_name_outside_the_plan():
    federation = Simulator()
    federation.parties["site-9"] = federation.parties["site-4"]
    federation.lie(4, "hello", lambda join: join.replace(sender="site-9"))
    assert "site-9, who is not in the plan" in federation.enrol().refused["site-4"]


def test_a_sealing_key_that_nobody_can_use_costs_only_its_owner():
    federation = Simulator().lie(4, "hello", lambda j: j.replace(sealing_key=b"\xff" * 1216))
    assert tuple(federation.begin().finish().weights) == names(0, 1, 2, 3)


def spoiled_halves(federation, victims, **spoilt):
    def change(reply):
        key, halves = federation.parties[reply.sender].key, dict(reply.halves)
        for victim in names(*victims):
            halves[victim] = say.Half.unpack(halves[victim].body).replace(**spoilt).sign(key)
        return reply.replace(halves=halves)

    return change


@pytest.mark.parametrize("spoilt", [{"sealed": bytes(1200)}, {"commitment": bytes(32)}])
def test_a_half_that_does_not_open_costs_nobody_the_round(spoilt):
    federation = Simulator()
    federation.lie(4, "roster", spoiled_halves(federation, [0], **spoilt))
    assert federation.begin().finish().average.change["x"][0] == 3
    assert federation.replies("train")["site-0"].unpaired == names(4)


@pytest.mark.parametrize("spoilt", [{"sealed": bytes(1200)}, {"keys": bytes(32)}])
def test_a_site_that_spoils_most_of_its_halves_is_the_one_left_out(spoilt):
    federation = Simulator()
    federation.lie(4, "roster", spoiled_halves(federation, [0, 1, 2], **spoilt))
    assert tuple(federation.begin().finish().weights) == names(0, 1, 2, 3)


def test_a_site_that_withholds_halves_is_refused():
    federation = Simulator().lie(4, "roster", lambda reply: reply.replace(halves={}))
    assert "one half for each peer" in federation.enrol().refused["site-4"]


def test_a_site_whose_halves_are_for_another_judge_is_refused():
    federation = Simulator(5, "norm", judge="sites")
    federation.lie(4, "roster", spoiled_halves(federation, [0], juror_key=None, sealed=bytes(1200)))
    assert "not made for this plan's judge" in federation.enrol().refused["site-4"]


def test_enrolment_happens_once_and_a_latecomer_joins_between_rounds():
    federation = Simulator()
    assert len(federation.enrol(names(0, 1, 2, 3)).ready) == 4
    assert federation.begin().finish().average.change["x"][0] == 3
    federation.sent.clear()
    federation.enrol()
    assert federation.sent == []


def test_a_token_that_runs_out_takes_its_site_out_until_it_is_renewed():
    federation = Simulator()
    root = reissue(federation, "site-4", now=federation.now - TOKEN_LIFETIME + 1000)
    federation.begin().finish()
    federation.now += 900
    assert "about to expire" in federation.enrol().refused["site-4"]
    assert tuple(federation.begin().finish().weights) == names(0, 1, 2, 3)
    key = federation.parties["site-4"].key
    federation.change(4, token=party_token(federation.plan, "site-4", root, key, federation.now))
    assert federation.begin().finish().average.change["x"][0] == 3


@pytest.mark.parametrize("who", ["site-4", COORDINATOR])
def test_a_site_stops_working_with_a_party_whose_token_has_run_out(who):
    federation = Simulator()
    reissue(federation, who, now=federation.now - TOKEN_LIFETIME + 1000)
    federation.begin()
    assert read(say.Announcement, federation.ask(1)).weight == 1
    federation.now += 2000
    with pytest.raises(PeerError, match="has expired"):
        federation.ask(0)


def test_a_token_that_runs_out_during_enrolment_costs_only_its_site():
    federation = Simulator()
    reissue(federation, "site-4", now=federation.now - TOKEN_LIFETIME + 700)
    federation.tamper(
        4, "pair", lambda reply: setattr(federation, "now", time.time() + 800) or reply
    )
    outcome = federation.begin().finish()
    assert outcome.excluded == {"site-4": "its token is about to expire"}
    assert outcome.average.change["x"][0] == 2.5


def test_a_site_that_returns_with_a_new_signing_key_cannot_lock_out_its_peers():
    federation = Simulator()
    federation.lie(4, "roster", spoiled_halves(federation, [0], sealed=bytes(1200)))
    reissue(federation, "site-4", now=federation.now - TOKEN_LIFETIME + 700)
    federation.enrol()
    federation.now += 200
    federation.change(4, key=SigningKey.generate())
    reissue(federation, "site-4")
    assert federation.enrol().refused == {}


def test_a_site_that_has_left_a_run_keeps_none_of_its_secrets_and_does_not_return():
    federation = Simulator()
    federation.begin().finish()
    store = federation.stores["site-0"]
    session = Session.load(store, "session")
    self_seed = federation.replies("unmask")["site-0"].seeds["site-0"]
    secrets = [
        session.sealing_key,
        session.half_seed,
        session.links["site-1"].halves["site-1"],
        self_seed,
    ]
    leave = say.Leave.said(
        Scope(session.run), COORDINATOR, log=bytes(32), rounds=1, model=bytes(32), file=sha256(b"")
    )
    federation.ask(0, federation.packet("leave", leave))
    kept = store.get("session") + store.get("progress")
    assert not any(secret in kept for secret in secrets)
    for request in [request for site, request in federation.sent if site == "site-0"]:
        with pytest.raises(PeerError, match=r"is over|in no run"):
            federation.ask(0, request)


def test_enrolling_those_who_are_enrolled_sends_and_stores_nothing():
    federation = Simulator()
    federation.enrol()
    before = federation.enrol()  # which forgets the names that newcomers gave
    federation.sent.clear()
    federation.stores[COORDINATOR].put = lambda key, value: pytest.fail(f"stored {key}")
    assert federation.enrol() == before
    assert federation.sent == []
