"""Joint signatures and MACs save work, and let nobody speak for another."""

from dataclasses import replace

import msgpack
import numpy as np
import pytest

from secagg.crypto.signing import SIGNATURE_BYTES, SigningKey
from secagg.errors import PeerError, VerificationError
from secagg.protocol import messages as say
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.site.machine import Progress
from secagg.protocol.wire import Scope, Signed
from tests.simulator import Simulator

KEY, SCOPE = SigningKey.generate(), Scope(bytes(24), 1)
CONFIRMATION = say.Confirmation.said(SCOPE, "a", transcript=bytes(32))
SEEDS = say.Seeds.said(SCOPE, "a", seeds={})
NO_SIGNATURE = bytes(SIGNATURE_BYTES)


def verify(kind, signed):
    return kind.verify(signed, KEY.public, "a", SCOPE, 3)


def steady(**plan):
    """A federation that has begun a round with a proposal."""
    federation = Simulator(5, "norm", **plan)
    federation.begin().finish()
    return federation.begin()


def envelope(**changes):
    def change(reply):
        return replace(reply, message=Signed.unpack(reply.message).replace(**changes).pack())

    return change


def test_each_of_two_statements_verifies_alone_and_no_other_does():
    first, second = CONFIRMATION.sign_with(SEEDS, KEY)
    assert (verify(say.Confirmation, first), verify(say.Seeds, second)) == (CONFIRMATION, SEEDS)
    other = CONFIRMATION.replace(transcript=b"1" * 32).pack()
    for kind, forged in [
        (say.Confirmation, first.replace(body=other)),
        (say.Confirmation, first.replace(joint=None)),
        (say.Confirmation, first.replace(joint=second.joint)),
        (say.Confirmation, first.replace(joint=(first.joint[0], bytes(32)))),
        (say.Seeds, first),
    ]:
        with pytest.raises(VerificationError, match="signature does not verify"):
            verify(kind, forged)


def test_a_statement_gives_no_way_to_test_a_guess_at_the_other():
    (first, second), (again, _) = (CONFIRMATION.sign_with(SEEDS, KEY) for _ in range(2))
    assert first.joint[1] != again.joint[1]
    assert second.joint[0] not in first.pack()


def test_only_some_kinds_may_have_a_joint_signature_or_macs():
    plain = say.Acknowledgement.said(SCOPE, "a", request=bytes(32))
    for kind, signed in [
        (say.Acknowledgement, plain.sign_with(SEEDS, KEY)[0]),
        (say.Confirmation, CONFIRMATION.sign(KEY).replace(macs=bytes(32))),
    ]:
        with pytest.raises(VerificationError, match="where it may not"):
            verify(kind, signed)


def test_a_round_with_no_proposal_has_only_what_the_first_release_reads():
    federation = Simulator(5, "norm").tamper(2, "train", envelope(macs=bytes(32)))
    outcome = federation.begin().finish()
    assert list(outcome.excluded) == ["site-2"]
    assert "where it may not" in outcome.excluded["site-2"]


def test_a_steady_round_takes_one_signature_from_a_site_in_each_trip_and_verifies_no_peers(
    monkeypatch,
):
    federation, signers, checks = steady(judge="sites"), [], []
    sign, require = SigningKey.sign, Signed.require_signed_by
    monkeypatch.setattr(SigningKey, "sign", lambda key, *a: signers.append(key) or sign(key, *a))
    monkeypatch.setattr(
        Signed, "require_signed_by", lambda *args: checks.append(args[2]) or require(*args)
    )
    assert len(federation.finish().weights) == 5
    assert signers.count(federation.parties["site-0"].key) == 4
    # Only the coordinator verifies them.
    assert (checks.count("Announcement"), checks.count("SketchReport")) == (5, 5)


@pytest.mark.parametrize("step", ["train", "sketch"])
@pytest.mark.parametrize("macs", [b"", bytes(2048)], ids=["none", "false"])
def test_a_site_whose_macs_are_no_good_is_believed_by_its_signature(step, macs):
    outcome = steady(judge="sites").tamper(2, step, envelope(macs=macs)).finish()
    assert (len(outcome.weights), outcome.warnings) == (5, ())


@pytest.mark.parametrize(("field", "empty"), [("waits", None), ("records", ())])
def test_a_field_that_the_first_release_lacks_may_not_be_given_empty(field, empty):
    federation = Simulator(5, "none")

    def spelt_out(packet):
        version, fields = msgpack.unpackb(Signed.unpack(packet.message).body)
        body = msgpack.packb((version, fields | {field: empty}))
        signature = federation.parties["site-2"].key.sign("Announcement", body)
        return replace(packet, message=Signed(body=body, signature=signature).pack())

    outcome = federation.tamper(2, "train", spelt_out).begin([np.ones(3)] * 5).finish()
    assert f"it gives {field} with no value" in outcome.excluded["site-2"]


DEALT = say.Dealt(case=bytes(32), commitments=b"", proof=b"")


@pytest.mark.parametrize(
    ("step", "field", "why"),
    [
        ("train", {"waits": True}, "a proposal that was not made"),
        ("train", {"records": (1,)}, "wrong number of magnitudes"),
        ("train", {"statistics": 1}, "wrong number of magnitudes"),
        ("train", {"sizes": bytes(4)}, "wrong number of magnitudes"),
        ("upload", {"rest": bytes(32)}, "this round uses none"),
        ("sketch", {"dealt": DEALT}, "there is no jury"),
    ],
)
def test_nor_may_such_a_field_be_given_where_that_release_would_be_shown_it(step, field, why):
    federation = Simulator(5, "norm", format=1, referee=True)
    federation.enrol()
    directory = Directory.read(store := federation.stores[COORDINATOR])
    directory.speaking("site-0", 1).write(store)
    federation.lie(2, step, lambda said: said.replace(**field))
    outcome = federation.begin([np.ones(3)] * 5).finish()
    assert why in outcome.excluded["site-2"]
    assert len(outcome.weights) == 4


def test_the_coordinator_takes_no_mac_for_a_signature():
    outcome = steady().tamper(2, "train", envelope(signature=NO_SIGNATURE)).finish()
    assert "signature does not verify" in outcome.excluded["site-2"]


def test_a_mac_serves_one_statement_from_one_site_to_one_other():
    federation = steady()
    scope, session = federation.ledger.scope, federation.session(0)
    true = Signed.unpack(federation.ask(1).message).replace(signature=NO_SIGNATURE)
    said = say.Announcement.unpack(true.body)

    def shown(signed, kind=say.Announcement):
        return session.verify_peer(federation.parties["site-0"], kind, signed, "site-1", scope)

    def with_mac(author, reader, statement=said):
        claimed = statement.replace(sender=f"site-{author}")
        unsigned = Signed(body=statement.pack(), signature=NO_SIGNATURE)
        return federation.session(author).with_macs(claimed, unsigned, [f"site-{reader}"])

    assert shown(true) == shown(with_mac(1, 0)) == said
    heavier = true.replace(body=said.replace(weight=9.0).pack())
    for forged in (heavier, with_mac(0, 1), with_mac(1, 2), with_mac(2, 0)):
        with pytest.raises(PeerError, match="signature does not verify"):
            shown(forged)
    with pytest.raises(PeerError, match="signature does not verify"):
        shown(true.replace(joint=None), say.SketchReport)
    with pytest.raises(PeerError, match="for round 1, not 2"):
        shown(with_mac(1, 0, said.replace(round=1)))
    confirmation = say.Confirmation.said(scope, "site-1", transcript=bytes(32))
    with pytest.raises(PeerError, match="where it may not"):
        shown(with_mac(1, 0, confirmation), say.Confirmation)


def test_a_site_takes_only_its_own_very_announcement_unverified():
    federation = steady()
    replies = {site: Signed.unpack(federation.ask(site).message) for site in federation.names}
    setup = Progress.load(federation.stores["site-0"], "progress").state.setup
    own = replies["site-0"].replace(signature=NO_SIGNATURE)

    def settle(signed):
        cohort = replies | {"site-0": signed}
        return federation.session(0).settle(federation.parties["site-0"], setup, cohort, True)

    assert settle(own).announced["site-0"] == setup.announced["site-0"]
    with pytest.raises(PeerError, match="signature does not verify"):
        settle(own.replace(body=say.Announcement.unpack(own.body).replace(length=9).pack()))
