"""Checks that stand behind other checks, each shown a message that only it would refuse."""

import numpy as np
import pytest

from secagg.crypto import shamir
from secagg.crypto.sealing import encrypt, seal
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.policy import Policy
from secagg.protocol.referee.state import STATE, RefereeState
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.session import SESSION, Session
from secagg.protocol.steps import JUROR_STEPS, SITE_STEPS, Step, require_turn
from tests.simulator import Simulator, name, names, read

UPDATES = list(np.random.default_rng(0).normal(size=(5, 1000)))


def until(step, **plan):
    return Simulator(**plan).begin(UPDATES).run_until(step)


def signed_again(federation, kind, signed, by=None, **changes):
    said = kind.unpack(signed.body).replace(**changes)
    return said.sign(federation.parties[by or said.sender].key)


def with_a_liar(federation):
    return federation.add_to_upload(4, {3: 10**8}).begin(UPDATES)


def unpaired(site, peer):
    """A federation in which one site never got another's half, so that they share no mask."""
    federation = Simulator().begin_enrolment().run_until("pair")
    halves = federation.statement(site).halves
    kept = {dealer: half for dealer, half in halves.items() if dealer != name(peer)}
    reply = federation.ask(site, federation.forge(site, halves=kept))
    federation.machine().receive(name(site), reply)
    federation.run_until(None)
    return federation


# A site


def test_a_site_answers_the_steps_in_these_orders_and_no_other():
    needs = {
        "train": None,
        "upload": "train",
        "sketch": "upload",
        "confirm": "upload",
        "unmask": "confirm",
        "recover": "unmask",
        "blame": "unmask",
        "dispute": "blame",
    }
    order, histories = list(needs), [()]
    assert [*order, "close"] == [step for step in SITE_STEPS if step not in JUROR_STEPS]
    for answered in histories:
        for step in (step for step in order if step not in answered):
            is_late = any(later in answered for later in order[order.index(step) :])
            if needs[step] in (None, *answered) and not is_late:
                require_turn(Step(step), answered)
                histories.append((*answered, step))
            else:
                with pytest.raises(PeerError, match=f"{step} {'after' if is_late else 'before'}"):
                    require_turn(Step(step), answered)


def test_a_site_refuses_a_train_request_that_comes_with_no_model():
    federation = until("train")
    del federation.assignments["site-0"]
    with pytest.raises(PeerError, match="model other than the one that it signed"):
        federation.ask(0)


def test_a_site_uploads_only_under_the_announcement_that_it_stored():
    federation = until("upload")
    announcements = federation.statement().announcements
    other = signed_again(federation, say.Announcement, announcements["site-0"], weight=2.0)
    with pytest.raises(PeerError, match="left this site's announcement out"):
        federation.ask(0, federation.forge(announcements={**announcements, "site-0": other}))


@pytest.mark.parametrize("scheme", ["mask", "ckks"])
def test_no_upload_in_a_cohort_that_breaks_a_members_limits(scheme):
    federation = Simulator(rule="norm", scheme=scheme)
    federation.change(2, policy=Policy(min_sites=5))
    announcements = federation.begin(UPDATES).run_until("upload").statement().announcements
    fewer = {site: announcements[site] for site in names(0, 1, 2, 3)}
    for site in (0, 2):
        with pytest.raises(PeerError, match="put site-2 in the cohort, but its policy needs 5"):
            federation.ask(site, federation.forge(announcements=fewer))


@pytest.mark.parametrize(
    ("site", "cause"),
    [("site-0", "upload other than this site's own"), ("site-9", "no upload in this cohort")],
)
def test_with_no_filter_a_site_confirms_no_false_list_of_uploads(site, cause):
    federation = until("confirm")
    uploads = {**federation.statement().uploads, site: bytes(32)}
    with pytest.raises(PeerError, match=cause):
        federation.ask(0, federation.forge(uploads=uploads))


def test_a_site_opens_no_shares_of_an_accepted_site_that_is_not_its_neighbour():
    federation = unpaired(0, 4).begin(UPDATES).drop(4, "unmask").run_until("recover")
    dealt = federation.statement(1).shares
    with pytest.raises(PeerError, match="site-4, who is not an accepted neighbour"):
        federation.ask(0, federation.forge(shares=dealt))


def test_a_dealer_that_deals_too_few_shares_does_not_silence_their_holder():
    federation = Simulator().begin(UPDATES).drop(4, "unmask").run_until("recover")
    context, share = federation.ledger.terms.context, bytes(shamir.SHARE_BYTES)
    secret = Session.load(federation.stores["site-4"], SESSION).links["site-0"].share_secret
    hashes = derivations.share_hashes(context, "site-4", "site-0", [share])
    short = say.SealedShares(
        sealed=encrypt(derivations.shares_key(secret, context, "site-4", "site-0"), share),
        digest=derivations.shares_digest(hashes),
    )
    reply = federation.ask(0, federation.forge(shares={"site-4": short}))
    assert read(say.Shares, reply).shares == {}


# The referee


def test_the_referee_judges_only_under_a_train_request_that_the_coordinator_signed():
    federation = until("judge", referee=True)
    train = signed_again(federation, say.Train, federation.statement(REFEREE).train, by="site-0")
    with pytest.raises(PeerError, match="signature does not verify"):
        federation.ask(REFEREE, federation.forge(REFEREE, train=train))


@pytest.mark.parametrize(
    ("field", "kind"), [("reports", say.SketchReport), ("statements", say.Upload)]
)
def test_the_coordinator_cannot_give_the_referee_a_sketch_or_checksums_in_a_sites_name(field, kind):
    federation = until("judge", rule="norm", scheme="ckks")
    enclosed = getattr(federation.statement(REFEREE), field)
    forged = {**enclosed, "site-1": signed_again(federation, kind, enclosed["site-1"], COORDINATOR)}
    with pytest.raises(PeerError, match="bad message from site-1: its signature"):
        federation.ask(REFEREE, federation.forge(REFEREE, **{field: forged}))


def test_the_referee_judges_no_sketch_of_a_site_whose_upload_is_not_listed():
    federation = until("judge", rule="norm", referee=True)
    fewer = dict(list(federation.statement(REFEREE).uploads.items())[:4])
    with pytest.raises(PeerError, match="no upload in this cohort"):
        federation.ask(REFEREE, federation.forge(REFEREE, uploads=fewer))


def test_the_referee_sets_aside_a_well_sealed_sketch_of_the_wrong_size():
    federation = until("judge", rule="norm", referee=True)
    key = Session.load(federation.stores["site-1"], SESSION).members[REFEREE].sealing_key
    binding = derivations.referee_binding("sketch", federation.ledger.terms.context, "site-1")
    reports, short = federation.statement(REFEREE).reports, seal(key, bytes(8), binding)
    report = signed_again(federation, say.SketchReport, reports["site-1"], sketch=short)
    request = federation.forge(REFEREE, reports={**reports, "site-1": report})
    verdict = read(say.Verdict, federation.ask(REFEREE, request))
    assert verdict.rejected == {"site-1": "the referee could not unseal its sketch"}


def test_the_referee_erases_its_key_with_a_verdict_that_opens_nothing():
    federation = until("judge", scheme="ckks")
    two = dict(list(federation.statement(REFEREE).uploads.items())[:2])
    federation.ask(REFEREE, federation.forge(REFEREE, uploads=two))
    assert RefereeState.load(federation.stores[REFEREE], STATE).secret_key == b""


def test_the_referee_opens_nothing_before_its_verdict():
    federation = until("judge", scheme="ckks")
    request = federation.ledger.say(say.Open, ciphertexts=bytes(32))
    with pytest.raises(PeerError, match="no verdict of this round allows"):
        federation.ask(REFEREE, federation.packet("open", request))
    assert federation.finish().failure is None


def test_the_referee_opens_nothing_without_its_key():
    federation = until("open", scheme="ckks")
    store = federation.stores[REFEREE]
    RefereeState.load(store, STATE).replace(secret_key=b"").save(store, STATE)
    with pytest.raises(PeerError, match="no verdict of this round allows"):
        federation.ask(REFEREE)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"by": COORDINATOR}, "bad message from site-1: its signature"),
        ({"transcript": bytes(32)}, "claims of site-1 that are not part of this case"),
    ],
)
def test_the_referee_goes_only_by_a_sites_own_claims_about_its_verdict(changes, cause):
    federation = with_a_liar(Simulator(rule="norm", referee=True)).run_until("arbitrate")
    claims = federation.statement(REFEREE).claims
    forged = {**claims, "site-1": signed_again(federation, say.Claims, claims["site-1"], **changes)}
    with pytest.raises(PeerError, match=cause):
        federation.ask(REFEREE, federation.forge(REFEREE, claims=forged))


def test_a_liar_does_not_escape_by_sealing_claims_that_do_not_open():
    federation = Simulator(rule="norm", referee=True)
    federation.lie(4, "blame", lambda said: said.replace(claims=bytes(len(said.claims))))
    with_a_liar(federation).finish()
    assert set(federation.ledger.state.liars) == {"site-4"}


# The coordinator and the auditor


def test_the_coordinator_follows_no_verdict_on_other_uploads():
    def swap(verdict):
        return verdict.replace(uploads={**verdict.uploads, "site-1": bytes(32)})

    outcome = Simulator(scheme="ckks").lie(REFEREE, "judge", swap).begin().finish()
    assert "not a verdict on the sites that it was given" in outcome.failure


def test_the_referee_hears_nothing_of_a_round_with_too_few_uploads():
    federation = Simulator(scheme="ckks").drop(0, "upload").drop(1, "upload").drop(2, "upload")
    assert "2 answered upload" in federation.begin().finish().failure
    assert not federation.replies("judge")


def test_the_coordinator_takes_no_sum_of_another_length_even_if_it_is_signed():
    federation = Simulator(scheme="ckks")

    def shorten(packet):
        bulk = bytes(packet.bulk)[:-4]
        digest = derivations.bulk_digest(federation.ledger.terms.context, REFEREE, bulk)
        return federation.packet("open", read(say.Opened, packet).replace(sum=digest), bulk)

    outcome = federation.tamper(REFEREE, "open", shorten).begin().finish()
    assert "its sum is not the one that it signed" in outcome.failure


def test_shares_from_a_site_that_was_dealt_none_cost_only_that_reply():
    federation = unpaired(0, 4).drop(4, "unmask")
    federation.lie(0, "recover", lambda said: said.replace(shares={"site-4": ()}))
    outcome = federation.begin().finish()
    assert outcome.average.change["x"][0] == 3
    assert any("shares of site-4, which were not asked for" in text for text in outcome.warnings)


def test_an_auditor_counts_no_confirmation_from_outside_the_cohort():
    federation = Simulator().drop(4, "train")
    federation.begin().finish()
    ledger, confirmations = federation.ledger, federation.replies("confirm")
    SCHEMES["mask"].require_proof(ledger.terms, ledger.transcript, lambda kind: confirmations)
    confirmations["site-4"] = confirmations.pop("site-3").replace(sender="site-4")
    with pytest.raises(VerificationError, match="site-4 did not confirm"):
        SCHEMES["mask"].require_proof(ledger.terms, ledger.transcript, lambda kind: confirmations)
