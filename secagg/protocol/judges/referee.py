"""The referee as judge, as sites and the coordinator see it. Its own side is in `referee/`."""

from collections.abc import Iterator

from secagg.crypto.sealing import SEAL_OVERHEAD
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.trend import trend_sketch
from secagg.protocol.judges.interface import AddsUp, Judge, readable
from secagg.protocol.plan import REFEREE, Plan
from secagg.protocol.site.round import SiteRound
from secagg.protocol.steps import Step
from secagg.protocol.terms import Terms
from secagg.protocol.wire import Signed, Statement
from secagg.tensors import sketch


class RefereeJudge(Judge):
    """Sketches are sealed to the referee, which never learns the map that made them."""

    signer, asked, overhead = REFEREE, (REFEREE,), SEAL_OVERHEAD
    trusted = "referee, to judge fairly and not to collude"
    must_be_honest = "coordinator and referee"
    seen = "The referee saw a sketch of each update"
    caveat = (
        "It learned the updates' lengths and the angles between them, and chose who was "
        "accepted. It could read most of a very small model, or of a small model's running "
        "statistics. With the coordinator or any site, it could learn about a site's records."
    )

    def in_plan(self, plan: Plan) -> Iterator[str]:
        yield "512 measurements of each update go to the referee."
        if plan.grouped:
            yield "So do 512 of any running statistics."
            yield "A referee can read a small model's statistics, of up to about 64 values."

    def wrap(self, round_: SiteRound, what: str, data: bytes) -> bytes:
        return round_.seal_to_referee(what, data)

    def requests(self, ledger: Ledger, uploads: dict[str, Signed]) -> dict[str, Statement]:
        request = ledger.say(
            say.VerdictRequest,
            train=ledger.state.train,
            announcements=ledger.all_signed(Step.TRAIN, ledger.terms.cohort),
            uploads=ledger.state.uploads,
            statements=uploads,
            reports=ledger.all_signed(Step.SKETCH, ledger.answered(Step.SKETCH)),
            trend=trend_sketch(ledger),
            early=ledger.terms.is_early or None,
            benched=ledger.state.benched,
        )
        return {REFEREE: request}

    def verdict(self, ledger: Ledger) -> Signed:
        return ledger.signed(Step.JUDGE, REFEREE)

    def liars(self, ledger: Ledger, adds_up: AddsUp) -> list[str]:
        found = ledger.reply(say.Finding, REFEREE).liars
        return [site for site in ledger.answered(Step.BLAME) if site in found]

    def warnings(self, terms: Terms) -> list[str]:
        # A referee that opens the sum can work the map out from it, for a small enough model.
        blocks = 8 if terms.plan.traits.key_holder else 2
        return readable(terms, REFEREE, blocks * sketch.BUCKETS)
