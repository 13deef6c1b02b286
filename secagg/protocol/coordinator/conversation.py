"""What the coordinator asks in each step of a round, and what it requires of each reply."""

from secagg.crypto import ckks
from secagg.crypto.masks import WORD
from secagg.crypto.sealing import SEAL_OVERHEAD
from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator import unmasking
from secagg.protocol.coordinator.blame import Inquiry
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.schemes import scheme_of
from secagg.protocol.coordinator.trend import trend_sketch
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.steps import Step
from secagg.protocol.terms import require_fitting
from secagg.protocol.wire import Packet, Signed, Statement
from secagg.tensors import sketch


def requests(ledger: Ledger, step: Step, parties: list[str]) -> dict[str, Packet]:
    def packet(request: Statement | Signed) -> Packet:
        signed = request if isinstance(request, Signed) else request.sign(ledger.party.key)
        bulk = ledger.encrypted_sum() if step is Step.OPEN else b""
        return Packet(step, ledger.scope.round, signed.pack(), bulk)

    if step is Step.DISPUTE:
        return {site: packet(each) for site, each in Inquiry(ledger).disputes(parties).items()}
    if step is not Step.RECOVER:
        return dict.fromkeys(parties, packet(_broadcast(ledger, step)))
    uploads = ledger.vanished_uploads()
    dealt = {
        site: {dealer: said.shares[site] for dealer, said in uploads.items() if site in said.shares}
        for site in parties
    }
    return {
        site: packet(say.Vanished.said(ledger.scope, COORDINATOR, shares=shares))
        for site, shares in dealt.items()
    }


def check_reply(ledger: Ledger, reply: Statement, packet: Packet) -> None:
    """Others refuse a request that encloses a bad statement, so none may get past this point."""
    match reply:
        case say.RoundKey():
            ckks.check_public_key(reply.key)
        case say.Announcement():
            require_fitting(ledger.party.plan, ledger.state.opening, reply)
        case say.Upload():
            _require_context(ledger, reply.context)
            scheme_of(ledger).check_upload(reply, packet)
            if derivations.bulk_digest(reply.context, reply.sender, packet.bulk) != reply.hidden:
                raise VerificationError("its hidden update is not the one that it signed")
        case say.SketchReport():
            _require_context(ledger, reply.context)
            if reply.draw != _draw(ledger).digest:
                raise VerificationError("it answers another draw")
            if len(reply.sketch) != sketch.BYTES + SEAL_OVERHEAD * bool(ledger.party.plan.referee):
                raise VerificationError("its sketch has the wrong size")
        case say.Verdict():
            _require_context(ledger, reply.context)
            present = ledger.present()
            if reply.uploads != ledger.state.uploads or sorted(
                [*reply.accepted, *reply.rejected]
            ) != sorted(present):
                raise VerificationError("it is not a verdict on the sites that it was given")
        case say.Confirmation():
            if reply.transcript != ledger.transcript:
                raise VerificationError("it confirms another verdict")
        case say.Seeds():
            upload = ledger.reply(say.Upload, reply.sender)
            unmasking.check_seeds(ledger.terms, ledger.accepted, upload, reply)
        case say.Shares():
            unmasking.check_shares(ledger.terms, ledger.accepted, ledger.vanished_uploads(), reply)
        case say.Claims():
            Inquiry(ledger).check_claims(reply)
        case say.Disclosure():
            Inquiry(ledger).check_disclosure(reply)
        case say.Opened() if reply.sum is not None:
            digest = derivations.bulk_digest(ledger.terms.context, REFEREE, packet.bulk)
            if len(packet.bulk) != ledger.terms.size * WORD.itemsize or digest != reply.sum:
                raise VerificationError("its sum is not the one that it signed")


def _require_context(ledger: Ledger, context: bytes) -> None:
    if context != ledger.terms.context:
        raise VerificationError("it was made for another model or other scales")


def _broadcast(ledger: Ledger, step: Step) -> Statement | Signed:
    scope, state, plan = ledger.scope, ledger.state, ledger.party.plan
    match step:
        case Step.KEY:
            return say.KeyRequest.said(scope, COORDINATOR)
        case Step.TRAIN:
            return state.train
        case Step.UPLOAD:
            announcements = ledger.all_signed(Step.TRAIN, ledger.terms.cohort)
            key = ledger.signed(Step.KEY, REFEREE) if plan.encrypted else None
            return say.Announcements.said(scope, COORDINATOR, announcements=announcements, key=key)
        case Step.SKETCH:
            return _draw(ledger)
        case Step.JUDGE:
            present = ledger.present()
            return say.Hearing.said(
                scope,
                COORDINATOR,
                train=state.train,
                announcements=ledger.all_signed(Step.TRAIN, ledger.terms.cohort),
                uploads=state.uploads,
                statements=ledger.all_signed(Step.UPLOAD, present if plan.encrypted else ()),
                reports=ledger.all_signed(Step.SKETCH, present if plan.filtered else ()),
                trend=trend_sketch(ledger),
            )
        case Step.CONFIRM:
            return ledger.signed_verdict()
        case Step.UNMASK:
            confirmations = ledger.all_signed(
                Step.CONFIRM, state.asked[: plan.quorum(len(ledger.terms.cohort))]
            )
            return say.Quorum.said(scope, COORDINATOR, confirmations=confirmations)
        case Step.OPEN:
            digest = derivations.bulk_digest(
                ledger.terms.context, COORDINATOR, ledger.encrypted_sum()
            )
            return say.Open.said(scope, COORDINATOR, ciphertexts=digest)
        case Step.BLAME:
            return say.Blame.said(scope, COORDINATOR)
        case Step.ARBITRATE:
            return Inquiry(ledger).arbitration()
        case _:
            return say.Close.said(scope, COORDINATOR, notices=ledger.notices())


def _draw(ledger: Ledger) -> say.Draw:
    state = ledger.state
    return say.Draw.said(ledger.scope, COORDINATOR, nonce=state.nonce, uploads=state.uploads)
