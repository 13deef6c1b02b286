"""After a failed check: liars are named, the silent are suspended, and the honest never are."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg.crypto.hashing import derive
from secagg.crypto.masks import Mask, Masker
from secagg.crypto.sealing import SealingKey, decrypt, seal
from secagg.crypto.signing import VerifyingKey
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.evidence import Evidence
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.reasons import Cause
from secagg.protocol.schemes.masks import claims
from secagg.protocol.session import Session
from secagg.protocol.site.machine import Site
from secagg.protocol.wire import Signed
from secagg.tensors import sketch
from tests.simulator import Simulator, name, names, read

SIZE = 200
UPDATES = list(np.random.default_rng(0).normal(size=(7, SIZE)))
WITH_AND_WITHOUT_REFEREE = pytest.mark.parametrize("referee", [False, True])


def federation_of(sites=5, referee=False):
    return Simulator(sites, rule="norm", referee=referee)


def run(federation):
    return federation.begin(UPDATES[: len(federation.names)]).finish()


def liars(federation):
    return set(federation.ledger.state.liars)


def change_for_the_judge(federation, what, site, data, change):
    """Rewrite what a site tells the judge, sealed or not."""
    if not federation.plan.referee:
        return change(data)
    key = SealingKey(Session.load(federation.stores[REFEREE], "session").sealing_key)
    binding = derivations.referee_binding(what, federation.ledger.terms.context, site)
    return seal(key.public, change(key.unseal(data, binding)), binding)


def misreport(federation, site, entry, by):
    def shift(data):
        return sketch.to_bytes(sketch.from_bytes(data) + by * (np.arange(sketch.SIZE) == entry))

    def change(said):
        return said.replace(
            sketch=change_for_the_judge(federation, "sketch", said.sender, said.sketch, shift)
        )

    return federation.lie(site, "sketch", change)


def cover_up(federation, site, partner, error):
    """Book an error in the upload to the mask shared with `partner`, so that the sums agree."""

    def change(said):
        ledger = federation.ledger
        others = claims.partners(ledger.terms, ledger.accepted, said.sender)
        if name(partner) not in others:
            return said
        words = np.zeros(ledger.terms.layout.float_size, np.int64)
        words[list(error)] = list(error.values())
        sketched = sketch.sketch(ledger.sketch_seed, [words.astype(np.int32)])
        hashes = dict(said.hashes)

        def shift(data):
            rows = np.frombuffer(data, np.int32).reshape(len(others), -1).astype(np.int64)
            rows[others.index(name(partner)), : sketch.SIZE] += sketched * (
                -1 if name(partner) < said.sender else 1
            )
            rows = [claims.wrapped(row) for row in rows]
            hashes.update(
                (o, derivations.claim_hash(said.transcript, row))
                for o, row in zip(others, rows, strict=True)
            )
            return b"".join(rows)

        told = change_for_the_judge(federation, "claims", said.sender, said.claims, shift)
        return said.replace(claims=told, hashes=hashes)

    return federation.lie(site, "blame", change)


@WITH_AND_WITHOUT_REFEREE
def test_a_liar_is_named_and_told_and_costs_the_run_one_round(referee):
    federation = misreport(federation_of(referee=referee), 4, entry=9, by=1)
    outcome = run(federation)
    assert outcome.average is None
    assert list(outcome.excluded) == ["site-4"]
    assert outcome.excluded["site-4"].startswith("expelled for a lie in round 1")
    assert (
        Site(federation.parties["site-4"], federation.stores["site-4"]).notice()
        == outcome.excluded["site-4"]
    )
    assert tuple(run(federation).weights) == names(0, 1, 2, 3)


def test_the_evidence_is_the_liars_own_signed_word():
    federation = misreport(federation_of(), 4, entry=9, by=1)
    run(federation)
    ledger, store = federation.ledger, federation.stores[COORDINATOR]
    place = f"evidence/{ledger.scope.run.hex()}-1"
    evidence = Evidence.load(store, f"{place}/statements")
    key = VerifyingKey(federation.parties["site-4"].key.public.raw)
    upload, report, seeds, claimed = (
        kind.verify(evidence.replies[step]["site-4"], key, "site-4", ledger.scope, 5)
        for step, kind in [
            ("upload", say.Upload),
            ("sketch", say.SketchReport),
            ("unmask", say.Seeds),
            ("blame", say.Claims),
        ]
    )
    hidden = store.get(f"{place}/upload-site-4")
    assert derivations.bulk_digest(upload.context, "site-4", hidden) == upload.hidden
    words = np.frombuffer(hidden, np.int32, SIZE).copy()
    Masker([-Mask(seeds.seeds["site-4"])]).apply(words)
    seed = derivations.sketch_seed(
        upload.context, evidence.nonce, say.Verdict.unpack(evidence.verdict.body).uploads
    )
    masks = np.frombuffer(claimed.claims, np.int32).reshape(4, -1).sum(axis=0)[: sketch.SIZE]
    gap = sketch.from_bytes(report.sketch) - masks - sketch.sketch(seed, [words])
    assert (gap % 2**32).nonzero()[0].tolist() == [9]


@WITH_AND_WITHOUT_REFEREE
@pytest.mark.parametrize("silent", [None, 0, 4])
def test_a_liar_that_blames_its_neighbours_mask_is_found_out_by_either_side(referee, silent):
    federation = cover_up(federation_of(referee=referee).add_to_upload(4, {5: 99}), 4, 0, {5: 99})
    if silent is not None:
        federation.drop(silent, "dispute")
    assert "misstated the mask that it shares with site-0" in run(federation).excluded["site-4"]
    assert liars(federation) == {"site-4"}


def test_an_opened_pair_secret_is_never_used_again():
    federation = cover_up(federation_of().add_to_upload(4, {5: 99}), 4, 0, {5: 99})
    run(federation)
    pair = next(
        request for site, request in federation.sent if (site, request.step) == ("site-0", "pair")
    )
    federation.ask(0, pair)
    assert Session.load(federation.stores["site-0"], "session").links.keys() == set(names(1, 2, 3))


def test_an_opened_pair_secret_opens_none_of_the_honest_sites_shares():
    federation = cover_up(federation_of().add_to_upload(4, {5: 99}), 4, 0, {5: 99})
    link = Session.load(federation.begin(UPDATES[:5]).stores["site-0"], "session").links["site-4"]
    federation.finish()
    assert set(federation.replies("dispute")["site-0"].halves["site-4"]) == set(
        link.halves.values()
    )
    upload = federation.replies("upload")["site-0"]

    def open_with(secret):
        key = derivations.shares_key(secret, upload.context, "site-0", "site-4")
        return decrypt(key, upload.shares["site-4"].sealed)

    assert open_with(link.share_secret)
    with pytest.raises(VerificationError):
        open_with(link.secret)


def test_a_liar_cannot_frame_its_neighbour_with_a_false_half():
    federation = cover_up(federation_of().add_to_upload(4, {5: 99}), 4, 0, {5: 99}).drop(
        0, "dispute"
    )
    federation.lie(
        4,
        "dispute",
        lambda said: said.replace(halves={"site-0": (bytes(32), said.halves["site-0"][1])}),
    )
    outcome = run(federation)
    assert liars(federation) == set()
    assert {site for site, why in outcome.excluded.items() if why.cause is Cause.SUSPENDED} == set(
        names(0, 4)
    )


def test_a_disclosure_must_be_about_the_dispute():
    federation = cover_up(federation_of().add_to_upload(4, {5: 99}), 4, 0, {5: 99})
    federation.lie(0, "dispute", lambda said: said.replace(halves={})).drop(4, "dispute")
    assert any("pair secrets that are in dispute" in text for text in run(federation).warnings)


@WITH_AND_WITHOUT_REFEREE
def test_two_liars_who_agree_on_their_mask_are_still_caught(referee):
    federation = federation_of(referee=referee).add_to_upload(3, {5: 99})
    cover_up(cover_up(federation, 3, 4, {5: 99}), 4, 3, {5: -99})
    run(federation)
    assert liars(federation) == {"site-4"}


@WITH_AND_WITHOUT_REFEREE
def test_an_error_of_half_the_modulus_on_two_coordinates(referee):
    federation = federation_of(referee=referee).add_to_upload(2, {0: 2**31, 64: 2**31})
    run(federation)
    assert liars(federation) == {"site-2"}


@pytest.mark.parametrize("by", [2**32, -(2**32)])
def test_a_sketch_entry_off_by_the_modulus_is_rejected_before_it_can_confuse_blame(by):
    outcome = run(misreport(federation_of(), 4, entry=9, by=by))
    assert outcome.excluded == {"site-4": "its sketch is longer than the update that it announced"}
    assert outcome.average is not None


def test_a_few_huge_coordinates_with_a_truthful_sketch_are_rejected():
    error = {3: 2**30, 77: -(2**30), 150: 2**30}
    federation = federation_of().add_to_upload(4, error)

    def truthful(said):
        words = np.zeros(SIZE, np.int32)
        words[list(error)] = list(error.values())
        whole = sketch.from_bytes(said.sketch) + sketch.sketch(
            federation.ledger.sketch_seed, [words]
        )
        return said.replace(sketch=sketch.to_bytes(whole))

    outcome = run(federation.lie(4, "sketch", truthful))
    assert (list(outcome.excluded), outcome.failure) == (["site-4"], None)


def test_an_error_cannot_hide_in_a_mask_shared_with_a_rejected_site():
    """It commits to, and reveals, another seed than the one that it masked with."""
    federation, false_seed = federation_of(6), bytes(32)

    def commit(upload):
        commitment = derivations.seed_commitment(upload.context, "site-4", "site-5", false_seed)
        return upload.replace(commitments={**upload.commitments, "site-5": commitment})

    federation.lie(4, "upload", commit)
    federation.lie(
        4, "unmask", lambda said: said.replace(seeds={**said.seeds, "site-5": false_seed})
    )
    federation.begin([*UPDATES[:5], 10 * UPDATES[5]]).finish()
    assert liars(federation) == {"site-4"}


@WITH_AND_WITHOUT_REFEREE
def test_claims_that_do_not_match_their_own_hashes_are_a_lie(referee):
    federation = cover_up(federation_of(referee=referee).add_to_upload(4, {5: 99}), 4, 0, {5: 99})
    cover = federation.lies["site-4", "blame"]

    def keep_honest_hashes(packet):
        honest = read(say.Claims, packet).hashes
        return federation.packet("blame", read(say.Claims, cover(packet)).replace(hashes=honest))

    run(federation.tamper(4, "blame", keep_honest_hashes))
    assert liars(federation) == {"site-4"}


@pytest.mark.parametrize(
    "dodge", [None, {"transcript": bytes(32)}, {"hashes": {}}, {"claims": b""}]
)
def test_a_site_whose_silence_blocks_blame_is_suspended_and_not_called_a_liar(dodge):
    federation = misreport(federation_of(), 4, entry=9, by=1)
    federation.lie(4, "blame", lambda s: s.replace(**dodge)) if dodge else federation.drop(
        4, "blame"
    )
    assert (
        run(federation).excluded["site-4"].startswith("suspended until round 7: it did not answer")
    )
    assert liars(federation) == set()
    assert tuple(run(federation).weights) == names(0, 1, 2, 3)


def test_an_honest_dropout_is_not_suspended_when_the_liar_is_found_without_it():
    outcome = run(misreport(federation_of(), 4, entry=9, by=1).drop(0, "unmask"))
    assert list(outcome.excluded) == ["site-4"]


def test_an_outage_during_recovery_suspends_nobody():
    federation = federation_of()
    for site in range(4):
        federation.drop(site, "unmask")
    assert "1 of the 2 shares" in run(federation).failure
    federation.silent.clear()
    assert run(federation).excluded == {}


ERRORS = st.dictionaries(
    st.integers(0, SIZE - 1), st.sampled_from([1, -5, 2**20, 2**31]), min_size=1, max_size=2
)
LIARS = st.dictionaries(
    st.integers(0, 6), st.tuples(ERRORS, st.none() | st.integers(0, 6)), min_size=1, max_size=3
)
STEP = st.sampled_from(["upload", "sketch", "confirm", "unmask", "blame", "dispute"])


@settings(max_examples=10)
@given(LIARS, st.dictionaries(st.integers(0, 6), STEP, max_size=2), st.booleans())
def test_blame_never_names_an_honest_site_and_names_a_liar_if_all_answer(lying, drops, referee):
    federation = federation_of(7, referee)
    for site, (error, scapegoat) in lying.items():
        federation.add_to_upload(site, error)
        if scapegoat is not None:
            cover_up(federation, site, scapegoat, error)
    for site, step in drops.items():
        federation.drop(site, step)
    outcome, accepted = run(federation), set(federation.ledger.accepted)
    assert liars(federation) <= set(names(*lying))
    if outcome.failure:
        assert any(federation.ledger.penalties(site).is_out(2) for site in accepted)
        assert liars(federation) or accepted & set(names(*drops))


# What a dishonest coordinator cannot get out of blame


def after_a_round(federation, step, kind, site=0, **fields):
    request = kind.said(federation.ledger.scope, COORDINATOR, **fields)
    return federation.ask(site, federation.packet(step, request))


def test_a_site_opens_no_pair_secret_without_its_neighbours_signed_conflict():
    federation = federation_of()
    federation.begin([*UPDATES[:4], 10 * UPDATES[4]]).run_until("unmask").finish()
    signed = {
        site: Signed.unpack(after_a_round(federation, "blame", say.Blame, site).message)
        for site in (0, 1)
    }
    honest = say.Claims.unpack(signed[1].body)
    conflicting = honest.replace(hashes={"site-0": bytes(32)})

    def by(site, said):
        return {
            name(site): said.replace(sender=name(site)).sign(federation.parties[name(site)].key)
        }

    for enclosed, cause in [
        ({"site-1": signed[1]}, "with no conflict"),
        (by(1, honest.replace(hashes={})), "with no conflict"),
        (by(1, conflicting.replace(transcript=bytes(32))), "with no conflict"),
        (by(4, conflicting), "with no conflict"),
        ({"site-1": conflicting.sign(federation.parties[COORDINATOR].key)}, "signature"),
    ]:
        with pytest.raises(PeerError, match=cause):
            after_a_round(federation, "dispute", say.Dispute, claims=enclosed)


def test_only_an_accepted_site_that_saw_the_quorum_and_has_a_sketch_answers_blame():
    federation = federation_of().begin([*UPDATES[:4], 10 * UPDATES[4]]).run_until("unmask")
    with pytest.raises(PeerError, match="blame before unmask"):
        after_a_round(federation, "blame", say.Blame)
    unfiltered = Simulator()
    unfiltered.passengers = False
    federation.run_until("unmask").finish(), run(unfiltered)
    for each, site in [(federation, 4), (unfiltered, 0)]:
        with pytest.raises(PeerError, match="no accepted sketch"):
            after_a_round(each, "blame", say.Blame, site)


def test_with_a_referee_blame_shows_the_coordinator_no_claim():
    federation = misreport(federation_of(referee=True), 4, entry=9, by=1)
    run(federation)
    ledger = federation.ledger
    link = Session.load(federation.stores["site-0"], "session").links["site-1"]
    seed = derivations.pair_seed(link.secret, ledger.terms.context)
    claim = claims.mask_claim(ledger.terms, ledger.sketch_seed, seed)
    assert (
        derivations.claim_hash(ledger.transcript, claim)
        == federation.replies("blame")["site-0"].hashes["site-1"]
    )
    assert claim[4 * sketch.SIZE :] == derive(seed, "claim salt")
    assert not any(claim[:32] in reply.message for _, reply in federation.received)


def test_the_referee_arbitrates_only_this_rounds_case():
    federation = misreport(federation_of(referee=True), 4, entry=9, by=1)
    federation.begin(UPDATES[:5]).run_until("arbitrate")
    with pytest.raises(PeerError, match="not part of this case"):
        federation.ask(REFEREE, federation.forge(REFEREE, residuals={}))
    with pytest.raises(PeerError, match="no sketches to check"):
        federation.ask(REFEREE, federation.forge(REFEREE, round=2))
