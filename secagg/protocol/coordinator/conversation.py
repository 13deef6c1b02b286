"""What the coordinator asks in each step of a round, and what it requires of each reply."""

from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator import unmasking
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.steps import Step
from secagg.protocol.terms import require_fitting
from secagg.protocol.wire import Packet, Statement


def requests(ledger: Ledger, step: Step, sites: list[str]) -> dict[str, Packet]:
    def packet(request: Statement) -> Packet:
        return Packet(step, ledger.scope.round, request.sign(ledger.party.key).pack())

    if step is not Step.RECOVER:
        return dict.fromkeys(sites, packet(_broadcast(ledger, step)))
    uploads = vanished_uploads(ledger)
    dealt = {
        site: {dealer: said.shares[site] for dealer, said in uploads.items() if site in said.shares}
        for site in sites
    }
    return {
        site: packet(say.Vanished.said(ledger.scope, COORDINATOR, shares=shares))
        for site, shares in dealt.items()
    }


def check_reply(ledger: Ledger, reply: Statement, packet: Packet) -> None:
    """Sites refuse a request that encloses a bad statement, so none may get past this point."""
    match reply:
        case say.Announcement():
            require_fitting(ledger.party.plan, ledger.state.opening, reply)
        case say.Upload():
            if reply.context != ledger.terms.context:
                raise VerificationError("it was made for another model or other scales")
            unmasking.check_upload(ledger.terms, reply, packet.bulk)
            hasher = derivations.upload_hasher(reply.context, reply.sender)
            hasher.update(packet.bulk)
            if hasher.finalize() != reply.hidden:
                raise VerificationError("its hidden update is not the one that it signed")
        case say.SketchReport():
            if reply.draw != _draw(ledger).digest:
                raise VerificationError("it answers another draw")
        case say.Confirmation():
            verdict = _broadcast(ledger, Step.CONFIRM).digest
            if reply.transcript != derivations.transcript(ledger.terms.context, verdict):
                raise VerificationError("it confirms another verdict")
        case say.Seeds():
            upload = ledger.reply(say.Upload, reply.sender)
            unmasking.check_seeds(ledger.terms, ledger.accepted, upload, reply)
        case say.Shares():
            unmasking.check_shares(ledger.terms, ledger.accepted, vanished_uploads(ledger), reply)


def vanished_uploads(ledger: Ledger) -> dict[str, say.Upload]:
    """The uploads of accepted sites that did not reveal their seeds."""
    return {
        site: ledger.reply(say.Upload, site)
        for site in ledger.accepted
        if not ledger.has_answered(Step.UNMASK, site)
    }


def _broadcast(ledger: Ledger, step: Step) -> Statement:
    scope, state = ledger.scope, ledger.state
    match step:
        case Step.TRAIN:
            return state.opening.train
        case Step.UPLOAD:
            announcements = {site: ledger.signed(Step.TRAIN, site) for site in ledger.terms.cohort}
            return say.Announcements.said(scope, COORDINATOR, announcements=announcements)
        case Step.SKETCH:
            return _draw(ledger)
        case Step.CONFIRM if state.verdict:
            return state.verdict
        case Step.UNMASK:
            quorum = ledger.party.plan.quorum(len(ledger.terms.cohort))
            confirmations = {
                site: ledger.signed(Step.CONFIRM, site) for site in state.asked[:quorum]
            }
            return say.Quorum.said(scope, COORDINATOR, confirmations=confirmations)
        case _:
            return say.Close.said(scope, COORDINATOR)


def _draw(ledger: Ledger) -> say.Draw:
    state = ledger.state
    return say.Draw.said(ledger.scope, COORDINATOR, nonce=state.nonce, uploads=state.uploads)
