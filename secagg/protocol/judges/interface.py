"""What a judge must do at a site and at the coordinator, and how it is described."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from secagg.crypto.hashing import Bytes
from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.judges.verdict import Submission, decide
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.protocol.site.round import SiteRound
from secagg.protocol.steps import Step
from secagg.protocol.terms import Terms
from secagg.protocol.wire import Packet, Signed, Statement
from secagg.tensors import sketch

AddsUp = Callable[[say.Claims, bytes], bool]  # of a site's claims and its sketch, both in the clear


class Judge(ABC):
    """Takes the sites' sketches, and gives the verdict. All judges use `verdict.decide`."""

    signer: ClassVar[str]  # of the verdict
    asked: ClassVar[tuple[str, ...]]  # in the steps `judge` and `arbitrate`
    overhead: ClassVar[int]  # the bytes that `wrap` adds
    # What people are told of it:
    trusted: ClassVar[str]  # who is trusted, and with what
    must_be_honest: ClassVar[str]  # for the check of the sum to mean anything
    seen: ClassVar[str]  # a report's heading for what it gave away
    caveat: ClassVar[str]  # under that heading

    @abstractmethod
    def in_plan(self, plan: Plan) -> Iterator[str]:
        """Yield the lines of a plan's plain words that say who sees what of the sketches."""

    @abstractmethod
    def wrap(self, round_: SiteRound, what: str, data: bytes) -> bytes:
        """Return a site's sketch or claims in the form in which they go to the judge."""

    def report(
        self, round_: SiteRound, draw: say.Draw, digest: bytes, values: sketch.Sketch
    ) -> tuple[say.SketchReport, bytes]:
        """Return a site's answer to the draw, and any long bytes that travel beside it."""
        context, sent = round_.terms.context, self.wrap(round_, "sketch", sketch.to_bytes(values))
        return round_.say(say.SketchReport, context=context, draw=digest, sketch=sent), b""

    def before_draw(self, ledger: Ledger) -> None:  # noqa: B027
        """Settle what the sites must know of the judge before they sketch."""

    def jurors_to_ask(self, ledger: Ledger, step: Step) -> Sequence[str] | None:
        """Prepare `jury` or `reveal`. Return None if this judge has no such step."""
        return None

    def requests(self, ledger: Ledger, uploads: dict[str, Signed]) -> dict[str, Statement]:
        """Return what each party is asked in a judge's step. The scheme encloses `uploads`."""
        return {}

    def report_bytes(self, ledger: Ledger) -> int:
        """Return the size of what travels beside a site's answer to the draw."""
        return 0

    def bulks(self, ledger: Ledger, step: Step) -> Mapping[str, Bytes]:
        """Return the long bytes that travel beside a step's request to each party."""
        return {}

    def check_reply(self, ledger: Ledger, reply: Statement, packet: Packet) -> None:
        """Raise a VerificationError for a reply whose part for the judge is bad."""
        if not isinstance(reply, say.SketchReport):
            return
        if len(reply.sketch) != ledger.terms.sketch_bytes + self.overhead or len(packet.bulk):
            raise VerificationError("its sketch has the wrong size")
        if reply.dealt:  # a referee of the first release cannot read it
            raise VerificationError("it deals shares, and there is no jury")

    @abstractmethod
    def verdict(self, ledger: Ledger) -> Signed:
        """Return the round's verdict, once `judge` has ended."""

    def can_check(self, ledger: Ledger) -> bool:
        """Return whether the replies to `unmask` so far are all that the check of the sum needs."""
        return True

    def is_sum_of_accepted(self, ledger: Ledger, opened: sketch.Sketch) -> bool:
        """Return whether the sketch of the opened sum is the sum of the accepted sketches."""
        judged = say.Verdict.unpack(ledger.signed_verdict().body).sketch_sum
        return derivations.sketch_sum(ledger.terms.context, sketch.to_bytes(opened)) == judged

    @abstractmethod
    def liars(self, ledger: Ledger, adds_up: AddsUp) -> list[str]:
        """Return the sites whose claims contradict their sketches, once `arbitrate` has ended."""

    def warnings(self, terms: Terms) -> list[str]:
        """Return what users should know about judging this round's model."""
        return []


def decide_here(ledger: Ledger, given: Submission) -> say.Verdict:
    """Return the coordinator's own verdict, and note what the rule saw and will remember."""
    memory = ledger.state.reputation.memory
    given = replace(given, benched=ledger.state.benched)
    decision = decide(ledger.terms, ledger.scope, COORDINATOR, given, memory)
    ledger.remember(memory=decision.memory)
    ledger.change(scores=decision.scores)
    return decision.verdict


def readable(terms: Terms, reader: str, most: int) -> list[str]:
    """Return a warning if the model, or one of its records, has at most `most` parameters."""
    parameters = min(each.size for each in terms.layout.records)
    remedy = 'with judge = "sites", nobody sees a sketch'
    if terms.plan.opens_histograms:  # at first they hold few distinct numbers
        return [f"a sketch can show the {reader} a site's own histograms: {remedy}"]
    warning = (
        f"with only {parameters} parameters, a sketch shows the {reader} much or all of a site's "
        f"update: {remedy}"
    )
    return [warning] if parameters <= most else []
