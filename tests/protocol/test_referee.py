"""What the referee refuses, and what neither it nor the coordinator gets to see."""

from dataclasses import replace

import numpy as np
import pytest
import tenseal
import tenseal.sealapi

from secagg import InMemoryFederation
from secagg.crypto import ckks
from secagg.crypto.sealing import SealingKey, seal
from secagg.errors import ConfigError, PeerError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.plan import COORDINATOR, REFEREE, Plan
from secagg.protocol.policy import Policy
from secagg.protocol.referee.state import RefereeState
from secagg.protocol.session import Session
from secagg.protocol.wire import Signed
from secagg.storage.disk import DiskStore
from tests.simulator import Simulator, names, read

SIZE = 9000  # three ciphertexts
ONE = ckks.ciphertext_bytes()
PRIME = tenseal.sealapi.CoeffModulus.Create(ckks.DEGREE, [ckks.PRIME_BITS])[0].value()
REFEREED = [{"referee": True}, {"scheme": "ckks"}]
PADDING = dict.fromkeys("abcd", say.SealedShares(sealed=bytes(30_000), digest=bytes(32)))
UPDATES = [np.full(SIZE, value) for value in np.arange(1.0, 6)]


def encrypted_until(step, rule="none", **more):
    return Simulator(rule=rule, scheme="ckks", **more).begin(UPDATES).run_until(step)


def uploads(federation):
    return [bytes(reply.bulk[:-8]) for _, reply in federation.received if reply.step == "upload"]


def add(vectors):
    return b"".join(ckks.add(vectors))


def open_request(federation, ciphertexts):
    digest = derivations.bulk_digest(federation.ledger.terms.context, COORDINATOR, ciphertexts)
    request = say.Open.said(federation.ledger.scope, COORDINATOR, ciphertexts=digest)
    return federation.packet("open", request, ciphertexts)


def rehear(federation, sites, **changes):
    """A hearing on just these sites."""
    hearing = federation.statement(REFEREE)
    for field in ("uploads", "statements", "reports"):
        kept = {site: value for site, value in getattr(hearing, field).items() if site in sites}
        changes.setdefault(field, kept)
    return federation.forge(REFEREE, **changes)


def test_with_no_filter_ckks_and_masks_give_the_same_bytes():
    rng = np.random.default_rng(0)
    updates = [
        {"w": rng.normal(size=5609), "b": rng.random(9, "f"), "n": np.array(i)} for i in range(5)
    ]
    masked, encrypted = (
        InMemoryFederation(5, scheme, "none")
        .aggregate(updates, [3, 1, 4, 1, 5], {2: "upload"})
        .mean
        for scheme in ("mask", "ckks")
    )
    assert all(masked[name].tobytes() == encrypted[name].tobytes() for name in masked)


@pytest.mark.parametrize("settings", REFEREED)
def test_the_coordinator_sees_no_sketch_and_the_referee_no_seed(settings):
    updates = list(np.random.default_rng(0).normal(size=(5, SIZE)))
    federation = Simulator(rule="norm", **settings).begin([*updates[:4], -10 * updates[4]])
    assert list(federation.finish().excluded) == ["site-4"]
    ledger = federation.ledger
    key = SealingKey(Session.load(federation.stores[REFEREE], "session").sealing_key)
    to_coordinator = b"".join(reply.message + bytes(reply.bulk) for _, reply in federation.received)
    to_referee = b"".join(r.message + bytes(r.bulk) for who, r in federation.sent if who == REFEREE)
    for site, report in federation.replies("sketch").items():
        binding = derivations.referee_binding("sketch", ledger.terms.context, site)
        sketch = key.unseal(report.sketch, binding)
        assert not any(sketch[start : start + 32] in to_coordinator for start in range(0, 4096, 32))
        to_referee += sketch
    assert ledger.state.setup.train.commitment in to_referee
    assert ledger.state.nonce not in to_referee
    assert ledger.sketch_seed not in to_referee


def moved(vectors):
    """Site 0's first ciphertext is also added to the second position."""
    total = add(vectors)
    return total[:ONE] + add([total[ONE : 2 * ONE], vectors[0][:ONE]]) + total[2 * ONE :]


def swapped(vectors):
    first = vectors[0]
    return add([first[ONE : 2 * ONE] + first[:ONE] + first[2 * ONE :], *vectors[1:]])


@pytest.mark.parametrize(
    "cheat",
    [lambda v: v[0], lambda v: add(v[1:]), lambda v: add([*v, v[0]]), moved, swapped],
    ids=["one site's", "one left out", "one twice", "one added elsewhere", "two swapped"],
)
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_the_referee_opens_nothing_but_the_sum_and_gives_no_second_try(cheat, value):
    federation = Simulator(scheme="ckks").begin([np.full(SIZE, value)] * 5).run_until("open")
    reply = federation.ask(REFEREE, open_request(federation, cheat(uploads(federation))))
    assert (read(say.Opened, reply).sum, bytes(reply.bulk)) == (None, b"")
    with pytest.raises(PeerError, match="second, different open request"):
        federation.ask(REFEREE)


def test_the_referee_opens_once_without_the_pads_and_then_has_no_key(tmp_path):
    federation = encrypted_until("open", store=lambda who: DiskStore(tmp_path / who))
    reply = federation.ask(REFEREE)
    assert len(reply.bulk) == 4 * (SIZE + 4)
    assert len(set(np.frombuffer(reply.bulk, np.int32))) == 2  # the sum, and the closing zeros
    assert federation.ask(REFEREE) == reply
    assert RefereeState.load(federation.stores[REFEREE], "docket").secret_key == b""
    with pytest.raises(PeerError, match="second, different open request"):
        federation.ask(REFEREE, open_request(federation, uploads(federation)[0]))


def test_an_opening_that_was_cut_short_still_counts():
    federation = encrypted_until("open")
    with pytest.raises(PeerError, match="3 ciphertexts take"):
        federation.ask(REFEREE, open_request(federation, b"short"))
    with pytest.raises(PeerError, match="second, different open request"):
        federation.ask(REFEREE)


def test_the_referee_opens_only_the_ciphertexts_that_were_signed():
    federation = encrypted_until("open")
    with pytest.raises(PeerError, match="other than those that it signed"):
        federation.ask(REFEREE, replace(federation.request(REFEREE), bulk=uploads(federation)[0]))


def test_each_round_has_a_fresh_key_and_an_earlier_round_stays_shut():
    federation = encrypted_until("open")
    earlier, first_key = federation.request(REFEREE), federation.replies("key")[REFEREE].key
    federation.begin(UPDATES).run_until("train")
    assert federation.replies("key")[REFEREE].key != first_key
    with pytest.raises(PeerError, match="replayed round 1"):
        federation.ask(REFEREE, earlier)


@pytest.mark.parametrize("settings", REFEREED)
def test_a_set_below_the_minimum_gets_no_sum_of_sketches_and_no_opening(settings):
    federation = Simulator(rule="norm", **settings).begin(UPDATES).run_until("judge")
    verdict = read(say.Verdict, federation.ask(REFEREE, rehear(federation, names(0, 1))))
    assert (verdict.accepted, verdict.sketch_sum) == (names(0, 1), None)
    with pytest.raises(PeerError, match=r"no verdict of this round allows|masks does not have"):
        federation.ask(REFEREE, open_request(federation, b""))
    with pytest.raises(PeerError, match="second, different judge request"):
        federation.ask(REFEREE)


def test_the_referee_keeps_a_site_out_of_a_set_that_breaks_its_limits():
    federation = Simulator(scheme="ckks")
    federation.change(3, policy=Policy(min_sites=5))
    federation.begin(UPDATES).run_until("judge")
    verdict = read(say.Verdict, federation.ask(REFEREE, rehear(federation, names(0, 1, 2, 3))))
    assert verdict.accepted == names(0, 1, 2)


def test_the_coordinator_adds_up_no_set_that_breaks_a_sites_limits_whatever_the_referee_says():
    federation = Simulator(scheme="ckks")
    federation.change(0, policy=Policy(min_sites=5))
    fewer = {"accepted": names(0, 1, 2), "rejected": dict.fromkeys(names(3, 4), "no reason")}
    outcome = federation.lie(REFEREE, "judge", lambda v: v.replace(**fewer)).begin().finish()
    assert "the referee accepted site-0, but its policy needs 5 sites" in outcome.failure


def test_a_rule_gives_no_figures_about_a_set_that_is_too_small_to_open():
    federation = Simulator(rule="norm", referee=True, min_sites=4)
    federation.begin([*UPDATES[:2], 50 * UPDATES[0], *UPDATES[3:]]).run_until("judge")
    verdict = read(say.Verdict, federation.ask(REFEREE, rehear(federation, names(0, 1, 2))))
    assert verdict.flagged == {}


def test_a_void_round_leaves_no_key_with_the_referee():
    federation = Simulator(scheme="ckks").drop(0, "upload").drop(1, "upload").drop(2, "upload")
    assert federation.begin().finish().failure
    assert RefereeState.load(federation.stores[REFEREE], "docket").secret_key == b""


def test_the_referee_keeps_no_sum_once_the_round_is_closed():
    federation = encrypted_until("open")
    request = federation.request(REFEREE)
    federation.finish()
    with pytest.raises(PeerError, match="has been erased"):
        federation.ask(REFEREE, request)


def test_a_token_that_runs_out_in_the_middle_of_a_round_does_not_void_it():
    federation = encrypted_until("judge")
    session = Session.load(federation.stores[REFEREE], "session")
    members = {**session.members, "site-4": session.members["site-4"].replace(expires=0)}
    session.replace(members=members).save(federation.stores[REFEREE], "session")
    assert federation.finish().failure is None


def test_the_referee_refuses_sites_that_were_shown_different_models():
    federation = encrypted_until("train")
    federation.assignments["site-4"] = replace(federation.assignments["site-4"], digest=bytes(32))
    odd = Signed.unpack(federation.ask(4, federation.forge(model=bytes(32))).message)
    announcements = federation.run_until("judge").statement(REFEREE).announcements
    with pytest.raises(PeerError, match="site-4's announcement, but it answers another train"):
        federation.ask(
            REFEREE, federation.forge(REFEREE, announcements={**announcements, "site-4": odd})
        )


@pytest.mark.parametrize(("rule", "scheme"), [("none", "ckks"), ("auto", "mask")])
def test_the_referee_refuses_a_context_other_than_the_sites_own(rule, scheme):
    federation = Simulator(rule=rule, scheme=scheme, referee=True).begin(UPDATES).run_until("judge")
    fewer = dict(list(federation.statement(REFEREE).announcements.items())[:4])
    with pytest.raises(PeerError, match="another model, key or scales"):
        federation.ask(REFEREE, rehear(federation, fewer, announcements=fewer))
    with pytest.raises(PeerError, match="no upload in this cohort"):
        federation.ask(REFEREE, federation.forge(REFEREE, announcements=fewer))


def test_the_referee_needs_each_sites_own_word_on_its_upload():
    federation = encrypted_until("judge")
    with pytest.raises(PeerError, match="left out the statement"):
        federation.ask(REFEREE, federation.forge(REFEREE, statements={}))


def test_the_referee_refuses_sketches_under_different_maps():
    federation = Simulator(rule="norm", referee=True).begin(UPDATES).run_until("sketch")
    fewer = dict(list(federation.statement().uploads.items())[:4])
    odd = Signed.unpack(federation.ask(0, federation.forge(uploads=fewer)).message)
    reports = federation.run_until("judge").statement(REFEREE).reports
    with pytest.raises(PeerError, match="different maps"):
        federation.ask(REFEREE, federation.forge(REFEREE, reports={**reports, "site-0": odd}))


@pytest.mark.parametrize("step", ["key", "judge", "open"])
def test_the_referee_obeys_only_this_plans_coordinator(step):
    federation, stranger = encrypted_until(step), Simulator(scheme="ckks")
    request = federation.request(REFEREE)
    for key in (federation.parties["site-0"].key, stranger.parties[COORDINATOR].key):
        message = federation.statement(REFEREE).sign(key).pack()
        with pytest.raises(PeerError, match="signature does not verify"):
            federation.ask(REFEREE, replace(request, message=message))
    with pytest.raises(PeerError, match="token has no valid"):
        federation.ask(REFEREE, stranger.begin_enrolment().request(REFEREE))


def test_a_referee_of_masks_makes_no_key():
    federation = Simulator(referee=True).begin(UPDATES)
    request = say.KeyRequest.said(federation.ledger.scope, COORDINATOR)
    with pytest.raises(PeerError, match="a round under masks does not have"):
        federation.ask(REFEREE, federation.packet("key", request))


def test_a_site_confirms_only_the_referees_verdict():
    federation = Simulator(rule="norm", referee=True).begin(UPDATES).run_until("confirm")
    with pytest.raises(PeerError, match="bad message from referee: its signature"):
        federation.ask(0, federation.forge(sender=COORDINATOR))


def test_a_site_encrypts_only_to_the_referees_key_for_this_round():
    federation = encrypted_until("upload")
    earlier = federation.statement().key
    federation.begin(UPDATES).run_until("upload")
    own = say.RoundKey.said(federation.ledger.scope, REFEREE, key=ckks.generate_keys()[1])
    forged = own.sign(federation.parties[COORDINATOR].key)
    for key, cause in [(None, "no key"), (forged, "signature"), (earlier, "for round 1")]:
        with pytest.raises(PeerError, match=cause):
            federation.ask(0, federation.forge(key=key))


def test_a_site_under_ckks_has_no_seeds_to_ask_for():
    federation = encrypted_until("open")
    verdict = next(reply for _, reply in federation.received if reply.step == "judge")
    with pytest.raises(PeerError, match="under CKKS does not have"):
        federation.ask(0, replace(verdict, step="confirm"))


def test_the_referee_cannot_pose_as_a_site():
    federation = Simulator(referee=True).begin_enrolment(["node"])
    federation.machine().receive("node", federation.ask(REFEREE, federation.request("node")))
    assert "for another role" in federation.machine().directory.refused["node"]
    with pytest.raises(PeerError, match="put the referee in the cohort"):
        federation.begin(UPDATES).ask(0, federation.forge(cohort=(*names(0, 1), REFEREE)))


def with_ciphertexts(federation, change):
    federation.replace_upload(4, lambda bulk: change(bulk[:-8]) + bulk[-8:])  # but for its tag
    return federation.begin(UPDATES).finish()


def other_parameters(bulk):
    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 40])
    return (
        tenseal.ckks_vector(context, [1.0], scale=2**40).serialize().ljust(len(bulk))[: len(bulk)]
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda bulk: bulk[:-100], "3 ciphertexts take"),
        (lambda bulk: bulk[:-ONE], "3 ciphertexts take"),
        (lambda bulk: bulk + bulk[:ONE], "3 ciphertexts take"),
        (other_parameters, "other CKKS parameters"),
        (lambda bulk: bulk[:20] + bytes([bulk[20] ^ 1]) + bulk[21:], "other CKKS parameters"),
        (lambda bulk: bulk[:-8] + b"\xff" * 8, "coefficients that no encryption gives"),
        (lambda bulk: bulk[:-32768] + bytes(32768), "coefficients that no encryption gives"),
    ],
)
def test_a_bad_ciphertext_excludes_its_sender(change, cause):
    outcome = with_ciphertexts(Simulator(scheme="ckks"), change)
    assert cause in outcome.excluded["site-4"]
    assert outcome.average.change["x"][0] == 2.5


def test_a_ciphertext_under_another_key_voids_the_round():
    (foreign,) = ckks.encrypt(ckks.generate_keys()[1], [np.zeros(ckks.SLOTS)])
    outcome = with_ciphertexts(Simulator(scheme="ckks"), lambda bulk: foreign + bulk[ONE:])
    assert outcome.average is None
    assert "under another key" in outcome.failure


@pytest.mark.parametrize(
    ("step", "changes", "cause"),
    [
        ("train", {"unpaired": names(0)}, "which CKKS does not use"),
        ("upload", {"shares": PADDING}, "more than its checksums"),
        ("upload", {"checksums": b""}, "one checksum for each"),
        ("upload", {"checksums": bytes(24 + 1136)}, "could not unseal its checksums"),
        ("sketch", {"sketch": bytes(4096 + 1136)}, "could not unseal its sketch"),
        ("sketch", {"sketch": bytes(4096)}, "wrong size"),
    ],
)
def test_what_a_site_did_not_seal_properly_costs_only_that_site(step, changes, cause):
    federation = Simulator(rule="norm", scheme="ckks").lie(4, step, lambda s: s.replace(**changes))
    outcome = federation.begin(UPDATES).finish()
    assert cause in outcome.excluded["site-4"]
    assert outcome.average.change["x"][0] == 2.5


@pytest.mark.parametrize("settings", REFEREED)
def test_a_lie_in_a_sealed_sketch_never_changes_the_model(settings):
    federation = Simulator(rule="norm", **settings)

    def report_nothing(report):
        key = Session.load(federation.stores["site-4"], "session").members[REFEREE].sealing_key
        binding = derivations.referee_binding("sketch", report.context, "site-4")
        return report.replace(sketch=seal(key, bytes(4096), binding))

    outcome = federation.lie(4, "sketch", report_nothing).begin(UPDATES).finish()
    assert "does not match the accepted sketches" in outcome.failure


@pytest.mark.parametrize(
    ("step", "changes", "cause"),
    [
        ("key", {"key": b"junk"}, "other CKKS parameters"),
        ("judge", {"accepted": names(0, 1, 2, 9)}, "not a verdict on the sites"),
        ("judge", {"context": bytes(32)}, "another model"),
        ("open", {"sum": bytes(32)}, "not the one that it signed"),
    ],
)
def test_a_wrong_answer_from_the_referee_voids_the_round(step, changes, cause):
    federation = Simulator(scheme="ckks").lie(REFEREE, step, lambda s: s.replace(**changes))
    assert cause in federation.begin(UPDATES).finish().failure


@pytest.mark.parametrize("step", ["hello", "key", "judge", "open"])
def test_a_referee_that_is_down_voids_the_round_and_the_next_tries_again(step):
    federation = Simulator(rule="norm", scheme="ckks").drop(REFEREE, step)
    outcome = federation.begin(UPDATES).finish()
    assert outcome.failure == f"the referee did not take part: dropped out (at {step})"
    federation.silent.clear()
    assert federation.begin(UPDATES).finish().average.change["x"][0] == 3


@pytest.mark.parametrize(
    ("referee", "cause"),
    [(None, "CKKS needs one"), ("site-0", "neither a site"), (COORDINATOR, "neither a site")],
)
def test_a_plan_needs_a_referee_that_is_nobody_else(referee, cause):
    with pytest.raises(ValueError, match=cause):
        Plan.model_validate({**Simulator(scheme="ckks").plan.model_dump(), "referee": referee})


def test_a_model_too_large_for_ckks_is_refused_before_training():
    federation = InMemoryFederation(3, "ckks")
    with pytest.raises(ConfigError, match="at most 268,435,456 parameters"):
        federation.aggregate([np.broadcast_to(np.float32(0), 2**28 + 1)] * 3)


def test_a_ciphertext_made_to_cancel_anothers_voids_the_round():
    federation = Simulator(scheme="ckks")

    def negated_first(bulk):
        first = uploads(federation)[0]
        coefficients = np.frombuffer(first[ONE - 65536 : ONE], "<u8")
        return first[: ONE - 65536] + ((PRIME - coefficients) % PRIME).tobytes() + bulk[ONE:]

    assert (
        "does not match the sites' checksums"
        in federation.replace_upload(1, negated_first).begin(UPDATES).finish().failure
    )


def test_the_referee_opens_no_sum_that_is_off_the_grid_even_if_its_checksums_hold():
    federation = encrypted_until("open")
    public = federation.replies("key")[REFEREE].key
    nudge = b"".join(ckks.encrypt(public, [np.full(ckks.SLOTS, 0.4)] * 3))
    request = open_request(federation, add([*uploads(federation), nudge]))
    assert read(say.Opened, federation.ask(REFEREE, request)).sum is None
