"""What the coordinator decides when each step of a round ends."""

from collections.abc import Callable, Mapping
from functools import partial

from secagg.errors import RoundAborted
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.admission import objection
from secagg.protocol.average import is_imprecise, unfiltered_fault
from secagg.protocol.coordinator.blame import BLAME_STEPS, Inquiry
from secagg.protocol.coordinator.cohort import settle_cohort
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.coordinator.evidence import keep_evidence
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.schemes import CheckFailed, Next, scheme_of
from secagg.protocol.coordinator.trend import trend_sketch, update_trend
from secagg.protocol.coordinator.unmasking import BadDealer
from secagg.protocol.judging import Submission, decide
from secagg.protocol.plan import REFEREE
from secagg.protocol.steps import Step
from secagg.protocol.wire import Signed
from secagg.tensors import sixteen_bits, sketch


class Decisions:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._plan = ledger.party.plan
        self._scheme = scheme_of(ledger)
        # The search for a spoiler goes by training alone, or spoilt tallies could bench the honest.
        self._tally = ledger.state.opening.train.tally

    def begin(self, directory: Directory) -> None:
        self._move(partial(self._first_step, directory))

    def after(self, step: Step, lost: Mapping[str, str]) -> None:
        if step is not Step.CLOSE:
            self._move(partial(self._following, step, lost))
            return
        ledger = self._ledger
        for site in (ledger.notices().keys() & ledger.state.asked) - lost.keys():
            ledger.set_standing(site, ledger.standing(site).replace(told=True))
        ledger.change(step=None, asked=(), lost={})
        ledger.save()
        ledger.erase_hidden()

    def _move(self, choose: Callable[[], Next]) -> None:
        try:
            step, asked = choose()
        except RoundAborted as error:
            earlier = self._ledger.state.failure
            self._ledger.change(failure=f"{earlier}; {error}" if earlier else str(error))
            step, asked = self._look_into(error) or self._close()
        self._ledger.change(step=step.value, asked=tuple(asked), lost={})
        self._ledger.save()

    def _first_step(self, directory: Directory) -> Next:
        cohort = self._ledger.state.opening.train.cohort
        if self._plan.referee and REFEREE not in directory.ready:
            raise _no_referee(directory.refused.get(REFEREE, "it is not connected"))
        self._ledger.require_minimum(cohort, "can take part")
        return (Step.KEY, [REFEREE]) if self._plan.encrypted else (Step.TRAIN, cohort)

    def _following(self, step: Step, lost: Mapping[str, str]) -> Next:
        ledger = self._ledger
        self._account_for(lost)
        answered = ledger.answered(step)
        match step:
            case Step.KEY:
                key = ledger.signed(step, REFEREE).digest
                ledger.change(opening=ledger.state.opening.replace(key=key))
                return Step.TRAIN, ledger.state.opening.train.cohort
            case Step.TRAIN:
                cohort = settle_cohort(ledger)
                ledger.remember(uploads=ledger.state.reputation.uploads + 1)
                return Step.UPLOAD, cohort
            case Step.UPLOAD:
                self._scheme.require_enough(step, answered)
                uploads = ledger.replies(say.Upload)
                ledger.change(uploads={site: upload.hidden for site, upload in uploads.items()})
                return (Step.SKETCH, answered) if self._plan.filtered else self._seek_verdict()
            case Step.SKETCH:
                self._scheme.require_enough(step, answered)
                return self._seek_verdict()
            case Step.JUDGE:
                return self._follow(ledger.signed(step, REFEREE))
            case _ if step in BLAME_STEPS:
                return Inquiry(ledger).go_on(step) or self._close()
            case _:
                return self._scheme.go_on(step, answered) or self._check()

    def _account_for(self, lost: Mapping[str, str]) -> None:
        ledger = self._ledger
        if REFEREE in lost:
            raise _no_referee(lost[REFEREE])
        for site in self._plan.ordered(lost):
            if site in ledger.accepted:
                ledger.warn(f"{site} was lost after it was accepted: {lost[site]}")
            elif site not in ledger.state.excluded:
                ledger.exclude({site: lost[site]})

    def _seek_verdict(self) -> Next:
        if self._plan.referee:
            return Step.JUDGE, [REFEREE]
        ledger = self._ledger
        reports = ledger.replies(say.SketchReport)
        sketches = {site: sketch.from_bytes(report.sketch) for site, report in reports.items()}
        given = Submission(ledger.state.uploads, ledger.present(), sketches, trend_sketch(ledger))
        decision = decide(ledger.terms, ledger.scope, given, ledger.state.reputation.memory)
        ledger.remember(memory=decision.memory)
        ledger.change(scores=decision.scores)
        return self._follow(decision.verdict.sign(ledger.party.key))

    def _follow(self, signed: Signed) -> Next:
        ledger, verdict = self._ledger, say.Verdict.unpack(signed.body)
        ledger.exclude(verdict.rejected)
        ledger.change(flagged=verdict.flagged)
        ledger.require_minimum(verdict.accepted, "were accepted")
        # Under CKKS no site confirms the verdict, and the referee gets to see the sum.
        if found := objection(ledger.terms, verdict.accepted):
            raise RoundAborted(f"the referee accepted {found[0]}, but {found[1]}")
        ledger.strike(verdict.flagged)
        if is_imprecise(ledger.terms, verdict.accepted):
            ledger.change(repeat_with=verdict.accepted)
            raise RoundAborted("the sites that were left out took up most of the scale's range")
        ledger.change(verdict=signed, accepted=verdict.accepted)
        return self._scheme.begin_opening(ledger.present())

    def _check(self) -> Next:
        ledger, terms = self._ledger, self._ledger.terms
        total = self._scheme.total()
        if terms.halved:
            total = sixteen_bits.unpacked(total, terms.halved)
        if self._plan.filtered:
            floats = sketch.chunks_of(total[: terms.layout.float_size])
            opened = sketch.to_bytes(sketch.sketch(ledger.sketch_seed, floats))
            if (
                derivations.sketch_sum(terms.context, opened)
                != say.Verdict.unpack(ledger.signed_verdict().body).sketch_sum
            ):
                raise CheckFailed("the opened sum does not match the accepted sketches")
            update_trend(ledger, total)
        elif fault := unfiltered_fault(terms, ledger.accepted, total):
            raise CheckFailed(fault)
        ledger.keep_sum(total)
        if not self._tally:
            ledger.remember(search=ledger.state.reputation.search.after_success(ledger.accepted))
        return self._close()

    def _look_into(self, error: RoundAborted) -> Next | None:
        """Find who spoiled the round: by blame where there are masks and sketches, or by halves."""
        ledger = self._ledger
        if isinstance(error, BadDealer):
            act = ledger.name_liar if error.proven else ledger.suspend
            act(error.site, f"it {error.fault}")
        elif isinstance(error, CheckFailed) and not self._tally:
            if self._plan.filtered and not self._plan.encrypted:
                return Inquiry(ledger).begin()
            search, found = ledger.state.reputation.search.after_failure(ledger.accepted)
            ledger.remember(search=search)
            if found:
                ledger.suspend(
                    found, "a round failed with it and opened without it; it may still be honest"
                )
        return None

    def _close(self) -> Next:
        """A site erases its update when it confirms. The others that were asked must be told to."""
        ledger = self._ledger
        if ledger.state.liars:
            keep_evidence(ledger)
        trained = () if ledger.state.step in (None, Step.KEY) else ledger.state.opening.train.cohort
        absent = ledger.state.excluded.keys() & trained
        ledger.remember(
            search=ledger.state.reputation.search.after_round(absent, len(self._plan.sites))
        )
        unconfirmed = set(trained) - set(ledger.answered(Step.CONFIRM))
        untold = ledger.notices().keys() & ledger.state.excluded.keys()
        # The referee erases its key and sketches. One that has just failed is not waited for again.
        heard = any(ledger.has_answered(step, REFEREE) for step in (Step.KEY, Step.JUDGE))
        referee = [REFEREE] if heard and REFEREE not in ledger.state.lost else []
        return Step.CLOSE, [*self._plan.ordered(unconfirmed | untold), *referee]


def _no_referee(reason: str) -> RoundAborted:
    return RoundAborted(f"the referee did not take part: {reason}")
