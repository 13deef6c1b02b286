"""The coordinator as its own judge."""

from collections.abc import Iterator

from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.trend import trend_sketch
from secagg.protocol.judges.interface import AddsUp, Judge, decide_here, readable
from secagg.protocol.judges.verdict import Sketches, Submission
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.protocol.site.round import SiteRound
from secagg.protocol.terms import Terms
from secagg.protocol.wire import Signed
from secagg.tensors import sketch

_FEW_PARAMETERS = 4 * sketch.SIZE


class CoordinatorJudge(Judge):
    """Sketches go to the coordinator in the clear, so it asks nobody and judges them itself."""

    signer, asked, overhead = COORDINATOR, (), 0
    trusted = "coordinator, with sketches and to judge fairly"
    must_be_honest = "coordinator"
    seen = "The coordinator saw a sketch of each update"
    caveat = (
        "These 512 measurements can show whether a record was used, and give away a small "
        "or sparse update whole. A jury of the sites would show them to nobody."
    )

    def in_plan(self, plan: Plan) -> Iterator[str]:
        yield "512 measurements of each update go to the coordinator, who can test guesses about it"
        yield "against them, and can READ an update of up to about 500 parameters."
        if plan.grouped:
            yield "So do 512 of any running statistics. With a crafted model, the coordinator can"
            yield "read about 500 statistics of its choice in each round."
        if plan.seats >= plan.fewest_jurors:
            yield 'With aggregation.judge = "sites", nobody would see them.'

    def wrap(self, round_: SiteRound, what: str, data: bytes) -> bytes:
        return data

    def verdict(self, ledger: Ledger) -> Signed:
        reports = ledger.replies(say.SketchReport)
        sketches = {site: sketch.from_bytes(report.sketch) for site, report in reports.items()}
        measured = Sketches(ledger.terms, sketches, trend_sketch(ledger))
        given = Submission(ledger.state.uploads, ledger.present(), measured)
        return decide_here(ledger, given).sign(ledger.party.key)

    def liars(self, ledger: Ledger, adds_up: AddsUp) -> list[str]:
        said, reports = ledger.replies(say.Claims), ledger.replies(say.SketchReport)
        return [site for site in said if not adds_up(said[site], reports[site].sketch)]

    def warnings(self, terms: Terms) -> list[str]:
        return readable(terms, COORDINATOR, _FEW_PARAMETERS)
