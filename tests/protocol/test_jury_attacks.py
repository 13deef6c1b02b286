"""A dishonest coordinator, dealer or juror, each against the rule that is there to stop it."""

from dataclasses import replace

import numpy as np
import pytest

from secagg.crypto import field
from secagg.crypto.field import PRIME
from secagg.crypto.hashing import frame
from secagg.crypto.sealing import SealingKey, seal
from secagg.crypto.shared_vectors import Sharing
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.evidence import Evidence
from secagg.protocol.judges.jury import envelope
from secagg.protocol.judges.jury.trial import Trial
from secagg.protocol.lock import Lock
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.reasons import Cause
from secagg.protocol.session import Session
from secagg.protocol.steps import Step
from secagg.protocol.wire import Signed
from secagg.tensors import sketch
from tests.engines.test_real_models import SITES, model_and_updates
from tests.protocol.test_enrolment import spoiled_halves
from tests.protocol.test_jury import jury_of, updates_of
from tests.simulator import name, names, read


def run(federation, updates=None):
    return federation.begin(updates or updates_of(len(federation.names))).finish()


def liars(federation):
    return set(federation.ledger.state.liars)


def struck(federation):
    penalties = federation.ledger.state.reputation.penalties
    return {site for site, own in penalties.items() if own.strikes}


def trial_of(federation):
    ledger = federation.ledger
    return Trial.of(ledger.terms, ledger.state.setup.train.roster, ledger.draw, ledger.draw.digest)


def session_of(federation, site):
    return Session.load(federation.stores[name(site)], "session")


@pytest.fixture
def deals(monkeypatch):
    """Make a site deal `change` of its sketch, which may be any numbers modulo the prime."""

    def hostile(site, change):
        deal = Trial.deal

        def changed(trial, session, dealer, values):
            given = change(values.astype(object)) if dealer == name(site) else values
            return deal(trial, session, dealer, given)

        monkeypatch.setattr(Trial, "deal", changed)
        monkeypatch.setattr(Sharing, "hides", lambda *_: True)

    return hostile


@pytest.fixture
def answers(monkeypatch):
    """Make a juror put `change` of its true shares under its lock."""

    def hostile(site, step, change):
        shut = Lock.shut

        def changed(lock, author, links, answer):
            lies = (author, lock.step) == (name(site), step)
            return shut(lock, author, links, altered(answer, change) if lies else answer)

        monkeypatch.setattr(Lock, "shut", changed)

    return hostile


def altered(shares, change):
    values = np.array(field.to_ints(field.from_bytes(shares, -1)), object)
    return field.from_ints(change(values), -1).tobytes()


@pytest.fixture
def withholds(monkeypatch):
    """Make a dealer sign for shares that do not open at those jurors."""

    def hostile(site, *jurors):
        enclosed = Trial._enclosed

        def spoilt(trial, session, dealer, juror, share):
            good = enclosed(trial, session, dealer, juror, share)
            return bytes(len(good)) if dealer == name(site) and juror in names(*jurors) else good

        monkeypatch.setattr(Trial, "_enclosed", spoilt)

    return hostile


@pytest.fixture
def denies(monkeypatch):
    """Make a juror complain of those dealers' shares, which the coordinator will find right."""

    def hostile(site, *dealers):
        good = Trial.good_shares

        def fewer(trial, juror, given):
            denied = names(*dealers) if juror == name(site) and len(given) > 1 else ()
            return {d: share for d, share in good(trial, juror, given).items() if d not in denied}

        monkeypatch.setattr(Trial, "good_shares", fewer)

    return hostile


def opens(federation, step, asked):
    """Ask each juror its request, and return those whose answers the coordinator can open."""
    kind = say.Products if step == "jury" else say.Coordinate
    locked = {name(s): read(kind, federation.ask(s, each)).locked for s, each in asked.items()}
    return set(trial_of(federation).lock(Step(step), b"").open(locked))


# The coordinator


def with_trend(federation, site, value):
    return federation.forge(site, trend=sketch.to_bytes(np.full(sketch.SIZE, value)))


def test_answers_open_only_if_a_quorum_was_asked_one_question():
    federation = jury_of(7).begin(updates_of(7)).run_until("jury")
    asked = {site: with_trend(federation, site, int(site < 4)) for site in range(7)}
    assert opens(federation, "jury", asked) == set()  # though three answers would be enough
    federation.begin(updates_of(7)).run_until("jury")
    asked = {site: with_trend(federation, site, int(site < 5)) for site in range(7)}
    assert opens(federation, "jury", asked) == set(names(0, 1, 2, 3, 4))


def test_as_many_colluders_as_the_shares_withstand_cannot_have_two_questions_answered():
    """Two colluders among ten would make six with each half of the honest jurors."""
    federation = jury_of(10).begin(updates_of(10)).run_until("jury")
    assert opens(federation, "jury", {site: federation.request(site) for site in range(6)}) == set()


def test_a_colluder_cannot_deal_each_juror_another_vector():
    federation = jury_of().begin(updates_of(5)).run_until("jury")
    trial, request, asked = trial_of(federation), federation.statement(), {}
    size, report = trial.envelope_bytes(is_sealed=False), federation.replies("sketch")["site-4"]
    for seat in range(4):
        probe = np.eye(sketch.SIZE, dtype=np.int64)[seat]
        dealt, envelopes = trial.deal(session_of(federation, 4), "site-4", probe)
        signed = report.replace(dealt=dealt).sign(federation.parties["site-4"].key)
        forged = federation.forge(seat, reports={**request.reports, "site-4": signed})
        bulk = bytes(forged.bulk[:-size]) + envelopes[name(seat)]
        asked[seat] = replace(forged, bulk=bulk)
    assert opens(federation, "jury", asked) == set()


def test_a_juror_hears_one_case_in_a_round_even_after_its_end():
    federation = jury_of().begin(updates_of(5)).run_until("jury")
    second = with_trend(federation, 0, 1)
    federation.ask(0)
    with pytest.raises(PeerError, match="second, different jury request"):
        federation.ask(0, second)
    federation.ask(0, federation.packet("close", federation.ledger.say(say.Close)))
    with pytest.raises(PeerError, match="not open"):
        federation.ask(0, second)


@pytest.mark.parametrize("other", ["map", "jury"])
def test_a_juror_refuses_a_sketch_that_was_dealt_under_another_map_or_jury(other):
    federation = jury_of(6).drop(5, "upload").begin(updates_of(6)).run_until("sketch")
    uploads = {**federation.statement().uploads, "site-4": bytes(32)}
    changes = {"uploads": uploads} if other == "map" else {"reserves": names(5)}
    misled = federation.ask(0, federation.forge(0, **changes))
    request = federation.run_until("jury").statement(1)
    reports = {**request.reports, "site-0": Signed.unpack(misled.message)}
    forged = federation.forge(1, reports=reports)
    bulk = bytes(forged.bulk) + bytes(trial_of(federation).envelope_bytes(is_sealed=False))
    with pytest.raises(PeerError, match="not dealt under this map"):
        federation.ask(1, replace(forged, bulk=bulk))


def test_a_site_deals_to_no_jury_that_is_too_small_or_has_strangers():
    federation = jury_of(6, colluders=2).begin(updates_of(6), addresses=names(*range(5)))
    uploads = federation.run_until("sketch").statement().uploads
    with pytest.raises(PeerError, match="seated 4 jurors"):
        federation.ask(0, federation.forge(0, uploads={s: uploads[s] for s in names(0, 1, 2, 3)}))
    with pytest.raises(PeerError, match="site-5, who is not enrolled"):
        federation.ask(0, federation.forge(0, reserves=names(5)))
    with pytest.raises(PeerError, match="outside the cohort"):
        federation.ask(0, federation.forge(0, uploads={**uploads, "site-5": bytes(32)}))


@pytest.mark.parametrize("juror", [0, 5], ids=["that confirmed", "that did not train"])
def test_a_share_of_the_sum_leaves_only_under_the_quorum_on_that_very_set(juror):
    updates = updates_of(6)
    federation = jury_of(6).begin([*updates[:5], updates[5] * 1e4]).run_until("unmask")
    quorum, key = federation.statement(), federation.parties[COORDINATOR].key
    smaller = say.Verdict.unpack(quorum.verdict.body).replace(accepted=names(0, 1, 2, 3))
    few = dict(list(quorum.confirmations.items())[1:])
    for changes, error in [
        ({"verdict": smaller.sign(key)}, "did not confirm this verdict"),
        ({"confirmations": few}, "3 of 4 confirmations"),
        ({"verdict": None}, "no verdict"),
    ]:
        with pytest.raises(PeerError, match=error):
            federation.ask(juror, federation.forge(juror, **changes))
    assert read(say.Seeds, federation.ask(juror)).total


def test_a_juror_that_lacks_an_accepted_share_gives_no_partial_sum(withholds):
    withholds(4, 0)
    federation = jury_of().lie(0, "jury", lambda said: said.replace(request=bytes(32)))
    assert len(run(federation).weights) == 5  # as when the coordinator passes over a complaint
    totals = {site: bool(said.total) for site, said in federation.replies("unmask").items()}
    assert totals == {site: site != "site-0" for site in federation.names}


def test_the_coordinator_cannot_spoil_a_share_to_be_shown_its_key():
    federation = jury_of().begin(updates_of(5)).run_until("jury")
    request = federation.request(0)
    with pytest.raises(PeerError, match="a share that site-4 did not sign"):
        federation.ask(0, replace(request, bulk=bytes(request.bulk[:-16]) + bytes(16)))


def test_the_coordinator_cannot_have_a_juror_believe_a_report_in_its_own_name():
    federation = jury_of()
    run(federation)
    reports = federation.begin(updates_of(5)).run_until("jury").statement().reports
    own = say.SketchReport.unpack(reports["site-0"].body)
    forged = own.replace(dealt=own.dealt.replace(proof=bytes(len(own.dealt.proof)))).pack()
    reports = {**reports, "site-0": reports["site-0"].replace(body=forged)}
    assert reports["site-0"].macs
    with pytest.raises(PeerError, match="bad message from site-0"):
        federation.ask(0, federation.forge(0, reports=reports))


def test_a_juror_that_was_shown_other_keys_of_a_dealer_shows_no_key():
    """It would find an honest share bad, and show the key to what it was dealt under those keys."""
    federation = jury_of().begin(updates_of(5)).run_until("jury")
    session = session_of(federation, 0)
    other = session.members["site-4"].replace(sealing_key=SealingKey.generate().public)
    misled = session.replace(roster=bytes(32), members={**session.members, "site-4": other})
    misled.save(federation.stores["site-0"], "session")
    with pytest.raises(PeerError, match="on another roster"):
        federation.ask(0)


def test_a_site_refuses_a_half_with_no_jurors_key():
    federation = jury_of()
    federation.enrol()
    pair = next(sent for site, sent in federation.sent if (site, sent.step) == ("site-0", "pair"))
    said = read(say.Pair, pair)
    half = say.Half.unpack(said.halves["site-4"].body)
    half = half.replace(juror_key=None, sealed=half.sealed[:-32])
    halves = {**said.halves, "site-4": half.sign(federation.parties["site-4"].key)}
    signed = said.replace(halves=halves).sign(federation.parties[COORDINATOR].key)
    with pytest.raises(PeerError, match="from site-4 with no juror's key"):
        federation.ask(0, replace(pair, message=signed.pack()))


def test_a_dealer_needs_the_key_of_every_juror():
    federation = jury_of().begin(updates_of(5)).run_until("sketch")
    session = session_of(federation, 0)
    fewer = {site: key for site, key in session.juror_keys.items() if site != "site-3"}
    session.replace(juror_keys=fewer).save(federation.stores["site-0"], "session")
    with pytest.raises(PeerError, match="seated site-3, and has not forwarded its key"):
        federation.ask(0)


def failing(sites=5):
    return jury_of(sites).add_to_upload(sites - 1, {5: 99}).begin(updates_of(sites))


def test_a_site_makes_claims_about_one_number_only():
    federation = failing().run_until("blame")
    for coordinate in (None, sketch.SIZE):
        with pytest.raises(PeerError, match="claims other than"):
            federation.ask(0, federation.forge(0, coordinate=coordinate))
    assert len(read(say.Claims, federation.ask(0)).claims) == 4 * (4 + 32)


def test_claims_about_different_numbers_open_no_pair_secret():
    federation = failing().run_until("blame")
    federation.ask(0, federation.forge(0, coordinate=0))
    other = Signed.unpack(federation.ask(1, federation.forge(1, coordinate=1)).message)
    dispute = federation.ledger.say(say.Dispute, claims={"site-1": other})
    with pytest.raises(PeerError, match="with no conflict"):
        federation.ask(0, federation.packet("dispute", dispute))


def test_jurors_open_one_number_in_a_round_and_none_before_the_quorum():
    federation = failing().run_until("confirm")
    early = federation.packet("reveal", federation.ledger.say(say.CoordinateRequest, coordinate=0))
    with pytest.raises(PeerError, match="reveal before unmask"):
        federation.ask(0, early)
    federation.run_until("reveal")
    asked = {site: federation.forge(site, coordinate=site % 2) for site in range(5)}
    assert opens(federation, "reveal", asked) == set()
    with pytest.raises(PeerError, match="second, different reveal"):
        federation.ask(0, asked[1])


def test_what_a_juror_holds_and_answers_is_fresh_noise_to_everyone_else():
    """Two dealings of one sketch share nothing."""
    federation = jury_of().begin(updates_of(5)).run_until("sketch")
    trial, session = trial_of(federation), session_of(federation, 0)
    seed = session.juror_seed("site-0", "site-1")
    session, binding = session_of(federation, 1), trial.binding("site-1", "site-0")
    dealings = (trial.deal(session, "site-1", np.zeros(sketch.SIZE, int))[1] for _ in range(2))
    first, second = (envelope.opened(seed, d["site-0"], binding, is_sealed=False) for d in dealings)
    assert not np.any(np.frombuffer(first, "<u8") == np.frombuffer(second, "<u8"))


# A dealer


@pytest.mark.parametrize("sites", [3, 4, 5])
def test_a_site_whose_upload_is_not_what_it_dealt_is_named(sites):
    federation = failing(sites)
    assert "does not match the accepted sketches" in federation.finish().failure
    assert liars(federation) == {name(sites - 1)}


def test_a_lie_about_statistics_is_named_too():
    model, updates = model_and_updates()
    federation = jury_of(SITES, "auto").add_to_upload(2, {3300: 7}).begin(updates, model=model)
    federation.finish()
    assert liars(federation) == {"site-2"}
    assert federation.ledger.state.jury.coordinate >= sketch.SIZE


def test_a_liar_that_bends_a_claim_is_named_in_the_dispute():
    federation = failing()

    def bend(said):
        ledger = federation.ledger
        error = np.zeros(ledger.terms.layout.size, np.int32)
        error[5] = 99
        shift = int(ledger.terms.sketch_of(ledger.sketch_seed, error)[said.coordinate])
        word = (int.from_bytes(said.claims[:4], "little") - shift) % 2**32
        claim = word.to_bytes(4, "little") + said.claims[4:36]
        hashes = {**said.hashes, "site-0": derivations.claim_hash(said.transcript, claim)}
        return said.replace(claims=claim + said.claims[36:], hashes=hashes)

    federation.lie(4, "blame", bend).finish()
    assert federation.ledger.state.liars == {
        "site-4": "it misstated the mask that it shares with site-0"
    }


@pytest.mark.parametrize("place", [0, -2], ids=["of the sketch", "of a blind"])
def test_a_share_that_contradicts_its_dealers_proof_convicts_the_dealer(monkeypatch, place):
    federation, shares = jury_of().begin(updates_of(5)).run_until("sketch"), Sharing.shares

    def bent(*arguments):
        rows = shares(*arguments)
        rows[1, place, 0] ^= 1
        return rows

    with monkeypatch.context() as patch:
        patch.setattr(Sharing, "shares", bent)
        federation.ask(4)
    outcome = federation.finish()
    assert (tuple(outcome.weights), liars(federation)) == (names(0, 1, 2, 3), {"site-4"})
    assert outcome.excluded["site-4"].cause is Cause.EXPELLED
    place = f"evidence/{federation.ledger.scope.run.hex()}-1/statements"
    kept = Evidence.load(federation.stores[COORDINATOR], place).replies["jury"]["site-1"]
    assert say.Products.unpack(kept.body).shown.keys() == {"site-4"}


@pytest.mark.parametrize("genuine", [True, False], ids=["its true key", "another key"])
def test_a_juror_cannot_frame_a_dealer(denies, genuine):
    denies(4, 0)
    federation = jury_of()
    if not genuine:
        federation.lie(4, "jury", lambda said: said.replace(shown={"site-0": bytes(32)}))
    outcome = run(federation)
    assert (len(outcome.weights), liars(federation)) == (5, set())
    assert "it accuses site-0" in federation.ledger.state.jury.unheard["site-4"]


@pytest.mark.parametrize("accused", ["site-4", "site-9"])
def test_a_complaint_must_be_of_another_dealer(denies, accused):
    denies(4, 0)
    federation = jury_of().lie(4, "jury", lambda said: said.replace(shown={accused: bytes(32)}))
    assert len(run(federation).weights) == 5


@pytest.mark.parametrize("jurors", [(0,), (0, 1, 2, 3)])
def test_a_share_that_does_not_open_convicts_the_dealer_and_opens_no_other(withholds, jurors):
    withholds(4, *jurors)
    federation = jury_of().begin(updates_of(5)).run_until("confirm")
    key = SealingKey.from_seed(federation.replies("jury")["site-0"].shown["site-4"])
    given_to = [s for s in range(5) if session_of(federation, s).juror_keys["site-0"] == key.public]
    assert given_to == [4]
    dealt = bytes(federation.ledger.dealt("site-4"))
    assert (tuple(federation.finish().weights), liars(federation)) == (
        names(0, 1, 2, 3),
        {"site-4"},
    )
    store, place = federation.stores[COORDINATOR], f"evidence/{federation.ledger.scope.run.hex()}-1"
    half = Evidence.load(store, f"{place}/statements").halves[0]
    assert say.Half.unpack(half.body).juror_key == key.public
    assert store.get(f"{place}/shares-site-4") == dealt


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda bulk: bulk[:-16] + bytes(16), "not those that it signed"),
        (lambda bulk: bulk + b".", "wrong size"),
        (lambda bulk: bulk[:-1], "wrong size"),
    ],
)
def test_shares_other_than_those_that_a_dealer_committed_to_cost_only_that_dealer(spoil, error):
    federation = jury_of()
    federation.tamper(4, "sketch", lambda packet: replace(packet, bulk=spoil(bytes(packet.bulk))))
    outcome = run(federation)
    assert tuple(outcome.weights) == names(0, 1, 2, 3)
    assert error in outcome.excluded["site-4"]


def test_a_dealer_cannot_have_the_jurors_sent_more_than_its_shares():
    outcome = run(jury_of().lie(4, "sketch", lambda said: said.replace(sketch=bytes(50_000))))
    assert "its sketch have the wrong size" in outcome.excluded["site-4"]


@pytest.fixture
def gives_no_seed(monkeypatch):
    """Make site 4 seal a seed to site 0 that does not give the key which it signs."""

    def bent(public, plain, binding):
        is_bent = binding.endswith(frame("", "site-4", "site-0")[len(frame("")) :])
        return seal(public, plain[:64] + b"x" * 32 if is_bent else plain, binding)

    monkeypatch.setattr("secagg.protocol.responder.seal", bent)


def sealed_to(federation):
    reports = federation.replies("sketch")
    return {site: said.dealt.sealed_to for site, said in reports.items() if said.dealt.sealed_to}


def test_a_juror_cannot_frame_a_dealer_with_a_key_that_does_not_follow_from_its_seed(gives_no_seed):
    federation = jury_of()
    outcome = run(federation)
    assert (len(outcome.weights), liars(federation), outcome.warnings) == (5, set(), ())
    assert sealed_to(federation) == {"site-0": names(4)}


def test_a_sealed_share_is_judged_like_any_other(gives_no_seed, denies):
    denies(4, 0)
    federation = jury_of()
    assert (len(run(federation).weights), liars(federation)) == (5, set())
    assert "a share that is right" in federation.ledger.state.jury.unheard["site-4"]


def test_a_sealed_share_that_does_not_open_convicts_its_dealer(gives_no_seed, withholds):
    withholds(0, 4)
    federation = jury_of()
    assert (len(run(federation).weights), liars(federation)) == (4, {"site-0"})


def test_a_site_that_holds_no_jurors_seed_seals_every_share():
    federation = jury_of()
    federation.enrol()
    for site in range(5):
        session = session_of(federation, site).replace(juror_seeds={})
        session.save(federation.stores[name(site)], "session")
    assert (len(run(federation).weights), liars(federation)) == (5, set())
    assert sealed_to(federation) == dict.fromkeys(federation.names, names(*range(5)))


@pytest.mark.parametrize(("has_key", "size"), [(True, 1231), (True, 1264), (False, 1232)])
def test_a_half_seals_a_seed_only_beside_a_jurors_key(has_key, size):
    federation = jury_of()
    federation.enrol()
    pair = next(sent for site, sent in federation.sent if (site, sent.step) == ("site-0", "pair"))
    half, key = (
        say.Half.unpack(read(say.Pair, pair).halves["site-4"].body),
        federation.parties["site-4"].key,
    )
    half = half.replace(sealed=bytes(size), juror_key=half.juror_key if has_key else None)
    with pytest.raises(VerificationError, match="what it seals has the wrong size"):
        say.Half.verify(half.sign(key), key.public, "site-4", half.scope, 5)


def test_a_juror_whose_half_does_not_open_is_still_dealt_to():
    federation = jury_of()
    federation.lie(4, "roster", spoiled_halves(federation, [0], sealed=bytes(1200)))
    federation.begin(updates_of(5)).run_until("confirm")
    assert sealed_to(federation) == {"site-0": names(4)}
    assert federation.ledger.state.jury.panel == names(*range(5))


@pytest.mark.parametrize("key", [b"x", b"\xff" * 1216], ids=["short", "not valid"])
def test_a_juror_whose_key_nobody_can_use_costs_no_update(key):
    federation = jury_of()
    federation.lie(4, "roster", spoiled_halves(federation, [0, 1], juror_key=key))
    assert (len(run(federation).weights), liars(federation)) == (5, set())


@pytest.mark.parametrize("how", ["wraps", "is too long", "is reversed"])
def test_one_of_five_that_withholds_denies_and_is_rejected_costs_only_itself(
    deals, withholds, denies, how
):
    withholds(4, 0)
    denies(4, 1)
    deals(4, lambda own: own * {"wraps": 2**63, "is too long": 4, "is reversed": -1}[how])
    federation = jury_of(rule="auto", min_sites=4)
    assert (tuple(run(federation).weights), liars(federation)) == (names(0, 1, 2, 3), {"site-4"})


@pytest.mark.long
def test_as_many_as_a_jury_outvotes_cost_no_honest_site_whatever_they_withhold_and_deny(
    withholds, denies
):
    federation, hostile = jury_of(17), (13, 14, 15, 16)
    for place, site in enumerate(hostile):
        withholds(site, *range(3 * place, 3 * place + 3))
        denies(site, *range(place, 13, 4))
    outcome = run(federation)
    assert (tuple(outcome.weights), liars(federation)) == (names(*range(13)), set(names(*hostile)))


def unseen(own):
    """Two huge numbers whose squares add up to 1, where no sketch of a one-value model has any."""
    first, second = np.flatnonzero(own[: 6 * sketch.BUCKETS] == 0)[:2]
    own[first], own[second] = 3 * pow(5, -1, PRIME), 4 * pow(5, -1, PRIME)
    return own


@pytest.mark.parametrize(
    "wrapping",
    [lambda own: own // 2 * 2**64, lambda own: (own | 1) * pow(2, -1, PRIME), unseen],
    ids=["each square halves", "odd numbers halved", "no product shows it"],
)
def test_numbers_whose_squares_wrap_convict_their_dealer_alone(deals, wrapping):
    deals(4, wrapping)
    federation = jury_of(min_sites=4)
    outcome = run(federation, [np.array([1.0 + site / 10]) for site in range(5)])
    assert (tuple(outcome.weights), liars(federation)) == (names(0, 1, 2, 3), {"site-4"})


def test_a_sketch_that_is_longer_than_announced_is_rejected(deals):
    deals(4, lambda own: own * 4)
    federation = jury_of()
    assert "longer than the update that it announced" in run(federation).excluded["site-4"]
    assert struck(federation) == {"site-4"}


# A juror


@pytest.mark.parametrize(("sites", "hostile"), [(5, [2]), (9, [0, 7])])
def test_lying_jurors_are_outvoted_and_named(answers, sites, hostile):
    for site in hostile:
        answers(site, "jury", lambda values, site=site: values + (np.arange(len(values)) == site))
    federation = jury_of(sites)
    outcome = run(federation)
    assert (outcome.failure, tuple(outcome.excluded)) == (None, names(*hostile))
    assert liars(federation) == set(names(*hostile))
    federation.received.clear()
    assert run(federation).failure is None
    assert federation.replies("jury").keys().isdisjoint(names(*hostile))


@pytest.mark.parametrize(
    "lie",
    [
        lambda locked: locked.replace(pads=dict.fromkeys(locked.pads, bytes(32))),
        lambda locked: locked.replace(answer=bytes(len(locked.answer))),
        lambda locked: locked.replace(answer=b""),
    ],
)
def test_a_juror_that_spoils_the_lock_costs_no_round(lie):
    federation = jury_of().lie(2, "jury", lambda said: said.replace(locked=lie(said.locked)))
    assert len(run(federation).weights) == 5


def test_jurors_cannot_spoil_locks_until_their_own_answers_decide():
    federation = jury_of(4)

    def without_a_pad(said):
        pads = {site: pad for site, pad in said.locked.pads.items() if site != "site-0"}
        return said.replace(locked=said.locked.replace(pads=pads))

    federation.lie(2, "jury", without_a_pad).lie(3, "jury", without_a_pad)
    outcome = run(federation)
    assert "do not agree" in outcome.failure
    assert "the locked answers of these jurors did not open: site-0" in outcome.warnings


def test_a_juror_that_withholds_and_lies_costs_only_its_own_update(answers, withholds):
    answers(4, "jury", lambda values: values + 1)
    withholds(4, 0)
    federation = jury_of(min_sites=4)
    assert (tuple(run(federation).weights), liars(federation)) == (names(0, 1, 2, 3), {"site-4"})


def test_products_that_no_sketches_have_reach_no_rule(answers):
    answers(2, "jury", lambda values: values + np.eye(len(values), dtype=object)[1] * 2**100)
    assert "no sketches have the inner products" in run(jury_of(3)).failure


@pytest.mark.parametrize(("sites", "is_named"), [(4, False), (5, True)])
def test_a_false_share_of_the_sum_costs_no_round(sites, is_named):
    federation = jury_of(sites)
    federation.lie(1, "unmask", lambda s: s.replace(total=altered(s.total, lambda v: v + 1)))
    outcome = run(federation)
    assert (len(outcome.weights), outcome.excluded) == (sites, {})
    assert liars(federation) == ({"site-1"} if is_named else set())


@pytest.mark.parametrize("sites", [3, 4])
def test_a_juror_that_lies_stalls_a_small_jury_and_nobody_is_blamed(answers, sites):
    answers(1, "jury", lambda values: values * 3 + 1)
    federation = jury_of(sites)
    outcome = run(federation)
    assert f"a jury of {sites} cannot tell who is at fault" in outcome.failure
    assert "at least 5 organisations" in outcome.remedy
    assert liars(federation) == struck(federation) == set()


def test_a_verdict_with_no_answer_to_spare_gives_no_strike():
    updates = updates_of(4)
    federation = jury_of(4).drop(0, "jury")
    assert list(run(federation, [*updates[:3], updates[3] * 9]).excluded) == ["site-3"]
    assert struck(federation) == set()


def test_a_skewed_verdict_does_not_get_a_long_update_into_the_model(answers):
    """In a jury of three its own answer decides, and counts once among the points 1, 2 and 3."""
    updates, federation = updates_of(3), jury_of(3)

    def shrunk(values):
        ledger = federation.ledger
        words = [np.rint(each * ledger.terms.factor("site-0")).astype(np.int32) for each in updates]
        *others, own = (ledger.terms.sketch_of(ledger.sketch_seed, w) for w in words)
        for place, other in zip((2, 5, 7), (*others, own / 6 - own * 6), strict=True):
            product = int(own[sketch.COUNTED].astype(float) @ other[sketch.COUNTED])
            values[place] += product * 6 if place == 7 else product * 7
        return values

    answers(2, "jury", shrunk)
    outcome = run(federation, [*updates[:2], -6 * updates[2]])
    assert federation.ledger.accepted == names(0, 1, 2)
    assert "does not have the length that the jurors gave" in outcome.failure
    assert outcome.average is None


def test_a_juror_cannot_put_a_false_number_on_an_honest_site(answers):
    answers(2, "reveal", lambda values: values + 1)

    def with_one_pad(said):  # so that only its own answer and site 0's open
        return said.replace(locked=said.locked.replace(pads={"site-0": said.locked.pads["site-0"]}))

    federation = failing(3).lie(2, "reveal", with_one_pad)
    assert federation.finish().remedy
    assert liars(federation) == set()
    federation = failing(5)
    federation.finish()
    assert liars(federation) == {"site-2", "site-4"}
