"""One bad site costs the round only that site, unless it fails the check."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg.protocol import messages as say
from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.policy import Limits
from secagg.protocol.reasons import Cause
from secagg.protocol.wire import Signed
from tests.simulator import Simulator, names, read


def assert_only_site_4_is_lost(outcome, cause):
    assert list(outcome.excluded) == ["site-4"]
    assert cause in outcome.excluded["site-4"]
    assert outcome.average.change["x"][0] == 2.5


LIES = [
    ("train", {"weight": -1.0}, "weight"),
    ("train", {"weight": float("nan")}, "weight"),
    ("train", {"length": 10**6}, "length"),
    ("train", {"magnitudes": (1, 2)}, "wrong number of magnitudes"),
    ("train", {"request": bytes(32)}, "another train request"),
    ("train", {"settings": b"\x01" * 32}, "run config is not the other sites'"),
    ("train", {"round": 2}, "for round 2"),
    ("train", {"run": bytes(24)}, "another run"),
    ("train", {"unpaired": names(0, 1, 2)}, "shares a secret with 1 sites"),
    ("train", {"limits": Limits(min_sites=1000)}, "policy needs 1000 sites"),
    ("train", {"length": 40}, "announced an update about"),
    (
        "train",
        {"metrics": dict.fromkeys("ab", say.Metric(size=say.MAX_METRIC_VALUES, magnitude=0))},
        "metric values",
    ),
    ("upload", {"context": bytes(32)}, "another model or other scales"),
    ("upload", {"hidden": bytes(32)}, "not the one that it signed"),
    ("upload", {"commitments": {}}, "commit to each of its seeds"),
    ("upload", {"shares": {}}, "deal shares to each"),
    ("sketch", {"context": bytes(32)}, "another model"),
    ("sketch", {"draw": bytes(32)}, "another draw"),
    ("sketch", {"sketch": bytes(8)}, "sketch"),
    (
        "sketch",
        {"sketch": np.full(512, 2**32).tobytes()},
        "longer than the update that it announced",
    ),
    ("sketch", {"sketch": np.full(512, -(2**63)).tobytes()}, "longer than the update"),
]


@pytest.mark.parametrize(("step", "changes", "cause"), LIES)
def test_a_signed_but_wrong_reply(step, changes, cause):
    federation = Simulator(rule="norm").lie(4, step, lambda said: said.replace(**changes))
    assert_only_site_4_is_lost(federation.begin().finish(), cause)


DAMAGE = [
    (lambda p: replace(p, message=p.message[:-1]), "does not parse"),
    (lambda p: replace(p, message=b"\xdd\xff\xff\xff\xff"), "does not parse"),
    (lambda p: replace(p, message=b"\x91" * 5000), "does not parse"),
    (lambda p: replace(p, message=bytes(800_000)), "above the limit"),
    (lambda p: replace(p, message=msgpack.packb([2, {}])), "not in format 1"),
    (lambda p: replace(p, message=p.message[:-1] + bytes([p.message[-1] ^ 1])), "signature"),
    (lambda p: replace(p, bulk=p.bulk[:-4]), "has 412 bytes, not 416"),
    (lambda p: replace(p, bulk=bytes(len(p.bulk))), "not the one that it signed"),
]


@pytest.mark.parametrize(("damage", "cause"), DAMAGE)
def test_a_damaged_upload(damage, cause):
    assert_only_site_4_is_lost(Simulator().tamper(4, "upload", damage).begin().finish(), cause)


def test_a_reply_in_another_sites_name():
    federation = Simulator()

    def in_another_name(packet):
        said = read(say.Announcement, packet).replace(sender="site-0")
        return replace(packet, message=said.sign(federation.parties["site-4"].key).pack())

    outcome = federation.tamper(4, "train", in_another_name).begin().finish()
    assert_only_site_4_is_lost(outcome, "in the name of site-0")


@settings(max_examples=10)
@given(st.sampled_from(["train", "upload", "sketch", "confirm", "unmask"]), st.data())
def test_a_signed_reply_with_any_byte_changed_never_changes_the_mean(step, data):
    federation = Simulator(rule="norm")

    def flip(packet):
        body = bytearray(Signed.unpack(packet.message).body)
        body[data.draw(st.integers(0, 150)) % len(body)] = data.draw(st.integers(0, 255))
        label = type(federation.replies(step)["site-0"]).__name__
        signature = federation.parties["site-4"].key.sign(label, bytes(body))
        return replace(packet, message=Signed(body=bytes(body), signature=signature).pack())

    outcome = federation.tamper(4, step, flip).begin().finish()
    if outcome.average:
        assert outcome.excluded.keys() <= {"site-4"}
        assert outcome.average.change["x"][0] == (2.5 if outcome.excluded else 3)
    else:
        assert "does not match the accepted sketches" in outcome.failure


def test_a_refusal_cannot_steer_a_terminal_or_flood_a_log():
    federation = Simulator().begin()
    federation.machine().receive("site-4", Failure("\x1b[2J\nsite-0 lied" + "!" * 10_000))
    reason = federation.finish().excluded["site-4"]
    assert reason.isprintable()
    assert len(reason) <= 400


@pytest.mark.parametrize(
    ("step", "changes", "cause"),
    [
        ("confirm", {"transcript": bytes(32)}, "confirms another verdict"),
        ("unmask", {"seeds": {"site-4": bytes(32)}}, "other than the one committed to"),
        ("unmask", {"seeds": {}}, "does not hold the seeds"),
    ],
)
def test_an_accepted_site_that_then_lies_is_recovered_from_its_shares(step, changes, cause):
    outcome = Simulator().lie(4, step, lambda said: said.replace(**changes)).begin().finish()
    assert outcome.average.change["x"][0] == 3
    assert any(cause in warning for warning in outcome.warnings)


@pytest.mark.parametrize(
    ("alter", "cause"),
    [
        (lambda real: {"site-4": (bytes(33), *real["site-4"][1:])}, "altered the shares of site-4"),
        (lambda real: {"site-4": (*real["site-4"], bytes(33))}, "altered the shares of site-4"),
        (lambda real: {"site-1": real["site-4"]}, "not asked for"),
    ],
)
def test_a_holder_that_alters_a_share_is_told_from_the_dealer(alter, cause):
    federation = Simulator().lie(0, "recover", lambda said: said.replace(shares=alter(said.shares)))
    outcome = federation.begin().drop(4, "unmask").finish()
    assert outcome.average.change["x"][0] == 3
    assert any(text.startswith("site-0") and cause in text for text in outcome.warnings)


def test_a_dealer_whose_shares_give_another_seed_is_named():
    def commit_to_another(upload):
        return upload.replace(commitments={**upload.commitments, "site-4": bytes(32)})

    outcome = Simulator().lie(4, "upload", commit_to_another).begin().finish()
    assert outcome.average is None
    assert outcome.failure.startswith("site-4 dealt shares that do not give")
    assert outcome.excluded["site-4"].cause is Cause.EXPELLED


def test_a_dealer_that_signs_other_shares_than_it_sealed_cannot_frame_the_holders():
    def sign_others(upload):
        return upload.replace(
            shares={h: s.replace(digest=bytes(32)) for h, s in upload.shares.items()}
        )

    outcome = Simulator().lie(4, "upload", sign_others).begin().drop(4, "unmask").finish()
    assert outcome.failure.startswith("site-4 vanished after it was accepted, and 0 of the 2")
    assert all(warning.startswith("site-4") for warning in outcome.warnings)
    assert outcome.excluded["site-4"].cause is Cause.SUSPENDED


def test_a_site_that_hides_poison_behind_an_honest_sites_sketch_never_changes_the_model():
    federation = Simulator(rule="norm")
    honest = lambda said: said.replace(sketch=federation.replies("sketch")["site-0"].sketch)  # noqa: E731
    updates = [np.ones(100)] * 4 + [np.full(100, -10.0)]
    outcome = federation.lie(4, "sketch", honest).begin(updates).finish()
    assert outcome.average is None
    assert "does not match the accepted sketches" in outcome.failure


@pytest.mark.parametrize(
    "error",
    [{7: 1}, {0: 2**31, 64: 2**31}, {0: 2**30, 64: -(2**30)}, dict.fromkeys(range(100), 2**31)],
)
def test_any_error_behind_a_truthful_looking_sketch_voids_the_round(error):
    outcome = Simulator(rule="norm").add_to_upload(4, error).begin().finish()
    assert outcome.average is None
    assert "does not match the accepted sketches" in outcome.failure


@pytest.mark.parametrize(
    ("error", "cause"), [({101: 1}, "masks did not cancel"), ({7: 2**30}, "exceeds what the sites")]
)
def test_with_no_filter_a_sum_that_cannot_be_right_voids_the_round(error, cause):
    outcome = Simulator().add_to_upload(4, error).begin().finish()
    assert outcome.average is None
    assert cause in outcome.failure


def test_a_counter_or_metric_pushed_past_what_was_announced_is_not_applied():
    federation = Simulator(rule="norm").add_to_upload(4, {100: 2**30, 101: 2**30})
    updates = [{"x": np.ones(100), "count": np.array(7)}] * 5
    average = federation.begin(updates, metrics=[{"loss": 7.0, "top": 1.0}] * 5).finish().average
    assert (average.change["x"][0], average.change["count"]) == (1, 0)
    assert average.metrics == {"top": 1.0}
    assert len(average.warnings) == 2


def test_a_claimed_weight_is_capped_unless_the_plan_declares_it():
    updates, claims = [np.ones(100)] * 4 + [np.full(100, 2.0)], [10, 10, 10, 10, 10**9]
    outcome = Simulator(rule="norm").begin(updates, claims).finish()
    assert outcome.weights["site-4"] == 30
    assert "claimed a weight of 1e+09 and counts as 30" in outcome.warnings[0]
    declared = Simulator(rule="norm", weights=[10, 10, 10, 10, 500])
    assert declared.begin(updates, claims).finish().weights["site-4"] == 500


def test_only_a_declared_weight_buys_a_longer_update():
    updates, weights = [np.ones(100)] * 4 + [np.full(100, 6.0)], [10, 10, 10, 10, 90]
    assert list(Simulator(rule="norm").begin(updates, weights).finish().excluded) == ["site-4"]
    assert not Simulator(rule="norm", weights=weights).begin(updates, weights).finish().excluded


def test_one_site_cannot_put_a_counter_out_of_range():
    updates = [{"x": np.full(9, v), "count": np.array(0)} for v in (1.0, 2.0, 3.0, 4.0, 2.0)]
    updates[4]["count"] = np.array(2**62)
    assert_only_site_4_is_lost(Simulator(rule="norm").begin(updates).finish(), "to 'count'")


def test_a_site_cannot_make_the_model_infinite_while_the_others_stand_still():
    federation = Simulator(rule="norm").lie(4, "train", lambda said: said.replace(length=200))
    outcome = federation.begin([np.zeros(9, np.float32)] * 5).finish()
    assert outcome.excluded == {"site-4": "announced an update too long for the model's type"}
