"""The coordinator's part under masks: it gathers a quorum, then the seeds, and unmasks the sum."""

import secrets
import statistics
from collections.abc import Collection, Mapping, Sequence

from secagg.crypto.masks import Words
from secagg.errors import RoundAborted, VerificationError
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.relaying import Relaying
from secagg.protocol.reasons import Cause
from secagg.protocol.schemes.interface import CoordinatorPart
from secagg.protocol.schemes.masks import unmasking
from secagg.protocol.schemes.masks.blame import BLAME_STEPS, Investigation
from secagg.protocol.schemes.masks.cover import Cover
from secagg.protocol.steps import Step
from secagg.protocol.wire import Packet, Signed, Statement
from secagg.tensors.layout import Array
from secagg.tensors.parallel import Ahead

_MOST_WARNINGS = 3


class MasksAtCoordinator(CoordinatorPart):
    """Runs `confirm`, `unmask` and `recover`, and hands the steps of blame to an Investigation."""

    def __init__(self, ledger: Ledger, cover: Cover) -> None:
        super().__init__(ledger)
        self._cover = cover

    @property
    def can_blame(self) -> bool:
        return self.ledger.party.plan.filtered and self.ledger.party.plan.traits.blame

    def whom_to_ask(self, step: Step) -> Sequence[str] | None:
        ledger = self.ledger
        match step:
            case Step.CONFIRM:
                lost = ledger.state.jury.unheard
                gone = {site for site, why in lost.items() if why.cause is Cause.ABSENT}
                return [site for site in ledger.present() if site not in gone]
            case Step.UNMASK if not ledger.answered(Step.UNMASK):
                # A juror with no sketch of its own gives its share of the others' sum.
                jurors = set(ledger.answered(Step.JURY)) - set(ledger.present())
                return (*ledger.answered(Step.CONFIRM), *ledger.party.plan.ordered(jurors))
            case Step.RECOVER if unmasking.vanished_uploads(ledger):
                confirmed = ledger.answered(Step.CONFIRM)
                return [site for site in confirmed if ledger.has_answered(Step.UNMASK, site)]
        return Investigation(ledger).whom_to_ask(step) if step in BLAME_STEPS else None

    def requests(self, step: Step, parties: Sequence[str]) -> Mapping[str, Statement | Signed]:
        ledger = self.ledger
        match step:
            case Step.CONFIRM:
                return dict.fromkeys(parties, ledger.signed_verdict())
            case Step.UNMASK:
                enough = ledger.all_signed(Step.CONFIRM, ledger.state.asked[: ledger.terms.quorum])
                verdict = ledger.signed_verdict() if ledger.state.jury.panel else None
                request = ledger.say(say.Quorum, confirmations=enough, verdict=verdict)
                return dict.fromkeys(parties, request)
            case Step.RECOVER:
                vanished = unmasking.vanished_uploads(ledger)
                return {site: self._recovery(site, vanished) for site in parties}
        return Investigation(ledger).requests(step, parties)

    def work_ahead(self, step: Step) -> None:
        ledger = self.ledger
        if step not in (Step.JURY, Step.CONFIRM) or ledger.terms.relayed_words:
            return
        sites = present = ledger.present()  # most verdicts accept all, so a jury's is not awaited
        if step is Step.CONFIRM and set(sites := ledger.accepted) != set(present):
            self._hidden_sum(present).made()  # which frees it
        self._hidden_sum(sites).begin(ledger.terms.size)

    def check_reply(self, reply: Statement, packet: Packet) -> None:
        ledger = self.ledger
        match reply:
            case say.Upload():
                unmasking.check_upload(ledger.terms, reply, packet, self._cover.value_bytes)
            case say.Confirmation() if reply.transcript != ledger.transcript:
                raise VerificationError("it confirms another verdict")
            case say.Seeds() if reply.sender not in ledger.state.uploads:
                if reply.seeds:
                    raise VerificationError("it holds seeds, though it has no upload")
            case say.Seeds():
                upload = ledger.reply(say.Upload, reply.sender)
                unmasking.check_seeds(ledger.terms, ledger.accepted, upload, reply)
            case say.Shares():
                vanished = unmasking.vanished_uploads(ledger)
                unmasking.check_shares(ledger.terms, ledger.accepted, vanished, reply)
            case say.Claims():
                Investigation(ledger).check_claims(reply)
            case say.Disclosure():
                Investigation(ledger).check_disclosure(reply)

    def require_enough(self, step: Step) -> None:
        ledger, terms = self.ledger, self.ledger.terms
        answered = len(set(ledger.answered(step)) & set(terms.cohort))
        if answered >= terms.quorum:
            return
        if answered >= terms.plan.quorum(len(terms.cohort)):  # had no others been asked
            ledger.change(repeat_with=terms.cohort)
        raise RoundAborted(
            f"too few sites are left: {answered} of {len(terms.voters)} answered {step}, "
            f"and it takes {terms.quorum} to confirm a verdict"
        )

    def have_erased(self) -> Sequence[str]:
        return self.ledger.answered(Step.CONFIRM)

    def at_odds(self) -> Sequence[str]:
        """Two sites that commit to different pair seeds fail only together, and so look alike."""
        if self.can_blame:
            return ()
        pairs, out = unmasking.disagreeing(self.ledger.replies(say.Upload)), []
        for one, other in pairs[:_MOST_WARNINGS]:
            self.ledger.warn(f"{one} or {other} used a false seed for the mask that they share")
        while pairs:
            ends = [site for pair in pairs for site in pair]
            out.append(secrets.choice(statistics.multimode(ends)))
            pairs = [pair for pair in pairs if out[-1] not in pair]
        return out

    def unlocked(self) -> Mapping[str, Packet]:
        return unmasking.unlocked(self.ledger)

    def end(self, step: Step) -> Words | None:
        ledger = self.ledger
        if step in BLAME_STEPS:
            Investigation(ledger).end(step)
        elif step is Step.RECOVER or not unmasking.vanished_uploads(ledger):
            masks = unmasking.masks_of(unmasking.all_seeds(ledger))
            return Relaying(ledger).open(
                lambda sites: self._cover.open(ledger.terms, masks, self._hidden_sum(sites).take())
            )
        return None

    def _hidden_sum(self, sites: Collection[str]) -> Ahead[Array]:
        ledger, cover, terms = self.ledger, self._cover, self.ledger.terms
        ordered = terms.plan.ordered(sites)
        return ledger.ahead(ordered, lambda: cover.add_up(terms, map(ledger.hidden, ordered)))

    def _recovery(self, holder: str, vanished: Mapping[str, say.Upload]) -> say.Vanished:
        held = {
            site: said.shares[holder] for site, said in vanished.items() if holder in said.shares
        }
        return self.ledger.say(say.Vanished, shares=held)
