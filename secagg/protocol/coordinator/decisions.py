"""What the coordinator decides when each step of a round ends."""

from collections.abc import Collection, Mapping, Sequence

from secagg.crypto.masks import Words
from secagg.errors import RoundAborted, Stalled
from secagg.protocol import messages as say
from secagg.protocol.admission import objection
from secagg.protocol.average import is_imprecise, unfiltered_fault
from secagg.protocol.coordinator.cohort import choose_way, settle_cohort
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.coordinator.evidence import keep_evidence
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.relaying import Relaying
from secagg.protocol.coordinator.trend import update_trend
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.judges.verdict import BENCHED
from secagg.protocol.plan import REFEREE
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.restraints import held_to_sizes
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.schemes.interface import CheckFailed
from secagg.protocol.steps import Step, following
from secagg.protocol.wire import Signed
from secagg.tensors import sixteen_bits


class Decisions:
    """Concludes a step, and moves the round on to the next one that `steps.MOVES` allows."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._plan = ledger.party.plan
        self._scheme = SCHEMES[self._plan.scheme].coordinator(ledger)
        self._judge = JUDGES[self._plan.judge]
        # The search for a spoiler goes by training alone, or spoilt tallies could bench the honest.
        self._tally = ledger.state.setup.train.tally

    def after(self, step: Step | None, lost: Mapping[str, Reason]) -> None:
        """End `step`, in which `lost` gave no good reply. With no step, begin the round.

        Raises:
            ErrandsDue: Uploads must be fetched first. The state has not been saved.
        """
        ledger = self._ledger
        if step is Step.CLOSE:
            for site in (ledger.notices().keys() & ledger.state.asked) - lost.keys():
                ledger.set_penalties(site, ledger.penalties(site).replace(told=True))
            ledger.change(step=None, asked=(), lost={})
            ledger.save()
            ledger.erase_hidden()
            return
        try:
            self._account_for(step, lost)
            step, asked = self._next(step)
        except RoundAborted as error:
            self._note_failure(error)
            if isinstance(error, Stalled):
                ledger.change(remedy=error.remedy)
            elif not isinstance(error, CheckFailed):
                ledger.change(short_handed=self._is_short_handed(step, lost))
            elif not self._tally:
                self._bisect()
            step, asked = Step.CLOSE, self._close()
        ledger.change(step=step.value, asked=tuple(asked), lost={})
        ledger.save()

    def _next(self, ended: Step | None) -> tuple[Step, Sequence[str]]:
        self._end(ended)
        options = ((step, self._whom_to_ask(step)) for step in following(ended))
        step, asked = next((step, asked) for step, asked in options if asked is not None)
        # A step with nobody to ask, as when the coordinator is its own judge, ends at once. Errands
        # need the terms to be saved first.
        waits = step is Step.CLOSE or (step is Step.UPLOAD and self._plan.relays)
        return (step, asked) if asked or waits else self._next(step)

    def _whom_to_ask(self, step: Step) -> Sequence[str] | None:
        """Return None if this round does not need the step."""
        ledger = self._ledger
        match step:
            case Step.TRAIN:
                return ledger.state.setup.train.cohort
            case Step.UPLOAD:
                return () if ledger.terms.is_early else ledger.terms.cohort
            case Step.SKETCH:
                return ledger.answered(Step.UPLOAD) if self._plan.filtered else None
            case Step.JURY | Step.REVEAL:
                return self._judge.jurors_to_ask(ledger, step)
            case Step.JUDGE:
                return self._judge.asked
            case Step.CLOSE:
                return self._close()
        return self._scheme.whom_to_ask(step)

    def _end(self, step: Step | None) -> None:
        ledger = self._ledger
        match step:
            case None:
                ledger.require_minimum(ledger.state.setup.train.cohort, "can take part")
            case Step.TRAIN:
                settle_cohort(ledger)
                self._scheme.require_enough(step)
                if ledger.state.setup.train.invites:
                    choose_way(ledger)
                ledger.remember(uploads=ledger.state.reputation.uploads + 1)
            case Step.UPLOAD:
                Relaying(ledger).gather()
                self._scheme.require_enough(step)
                uploads = ledger.replies(say.Upload)
                ledger.change(uploads={site: upload.hidden for site, upload in uploads.items()})
                self._draw_bench(uploads)
                self._judge.before_draw(ledger)
            case Step.SKETCH:
                self._scheme.require_enough(step)
            case Step.JURY | Step.REVEAL:
                pass  # the judge takes the answers up in the next step
            case Step.JUDGE:
                self._follow(self._judge.verdict(ledger))
            case Step.CONFIRM:
                self._scheme.require_enough(step)
                self._open_unlocked()
            case _:
                try:
                    if (total := self._scheme.end(step)) is not None:
                        self._check(total)
                except CheckFailed as error:
                    if not self._scheme.can_blame:
                        raise
                    self._note_failure(error)  # and the round goes on, to the steps of blame

    def _open_unlocked(self) -> None:
        """Open the sum with the seeds that came with the confirmations, or else discard those."""
        ledger, before = self._ledger, self._ledger.state
        heard = ledger.answered(Step.UNMASK)
        if self._judge.can_check(ledger) and (total := self._scheme.end(Step.UNMASK)) is not None:
            try:
                return self._check(total)
            except RoundAborted:
                if not self._scheme.can_blame:
                    raise
        # Recovery and blame go on only with sites that have seen the quorum's signatures.
        ledger.state = before
        ledger.forget(Step.UNMASK, heard)

    def _account_for(self, step: Step | None, lost: Mapping[str, Reason]) -> None:
        ledger = self._ledger
        if REFEREE in lost:
            raise Stalled(
                f"the referee did not take part: {lost[REFEREE]}",
                "have its operator run `secagg status` on its folder, and read its log",
            )
        if step is Step.JURY:
            ledger.note_of_jury(unheard=dict(lost))
        for site in self._plan.ordered(lost):
            # A juror's own sketch is with the others by now, and is judged without it.
            if step is Step.JURY or site not in ledger.state.setup.train.cohort:
                ledger.warn(f"{site} did not serve as a juror: {lost[site]}")
            elif site in ledger.accepted:
                ledger.warn(f"{site} was lost after it was accepted: {lost[site]}")
            elif site not in ledger.state.excluded:
                ledger.exclude({site: lost[site]}, lost[site].cause)

    def _is_short_handed(self, step: Step | None, lost: Mapping[str, Reason]) -> bool:
        """Return whether the step failed for want of sites that may come back."""
        if step is None:
            barred = [
                why for why in self._ledger.state.excluded.values() if not why.cause.is_absence
            ]
            return len(self._plan.sites) - len(barred) >= self._plan.min_sites
        # A site that declines, as when its budget is spent, will do so again.
        reasons = (*lost.values(), *self._ledger.state.jury.unheard.values())
        return any(why.cause.is_absence and why.cause is not Cause.DECLINED for why in reasons)

    def _follow(self, signed: Signed) -> None:
        ledger, verdict = self._ledger, say.Verdict.unpack(signed.body)
        unnamed = {s: why for s, why in verdict.rejected.items() if s not in ledger.state.liars}
        ledger.exclude(unnamed, Cause.REJECTED)
        benched = [site for site in ledger.state.benched if unnamed.get(site) == BENCHED]
        ledger.exclude(dict.fromkeys(benched, BENCHED), Cause.BENCHED)
        ledger.change(flagged=verdict.flagged)
        ledger.require_minimum(verdict.accepted, "were accepted")
        # Only a referee's verdict can fail this, and under some schemes no site confirms it.
        if found := objection(ledger.terms, verdict.accepted):
            raise RoundAborted(f"the referee accepted {found[0]}, but {found[1]}")
        if ledger.state.jury.is_sure:
            ledger.strike(verdict.flagged)
        if is_imprecise(ledger.terms, verdict.accepted):
            ledger.change(repeat_with=verdict.accepted)
            raise RoundAborted("the sites that were left out took up most of the scale's range")
        ledger.change(verdict=signed, accepted=verdict.accepted)

    def _check(self, total: Words) -> None:
        """Keep the opened sum, if it is what the accepted sites said it would be."""
        ledger, terms = self._ledger, self._ledger.terms
        if terms.sixteen_bit_values:
            total = sixteen_bits.unpacked(total, terms.sixteen_bit_values)
        if self._plan.filtered:
            opened = terms.sketch_of(ledger.sketch_seed, total)
            if not self._judge.is_sum_of_accepted(ledger, opened):
                Relaying(ledger).doubt()
                raise CheckFailed("the opened sum does not match the accepted sketches")
            if self._plan.grouped:
                total, warnings = held_to_sizes(terms, ledger.accepted, total)
                ledger.warn(*warnings)
            update_trend(ledger, total)
        elif fault := unfiltered_fault(terms, ledger.accepted, total):
            Relaying(ledger).doubt()
            raise CheckFailed(fault)
        ledger.keep_sum(total)
        ledger.change(reputation=ledger.state.reputation.after_sum(ledger.state.setup))
        if not self._tally:
            ledger.remember(search=ledger.state.reputation.search.after_success(ledger.accepted))

    def _note_failure(self, error: RoundAborted) -> None:
        earlier = self._ledger.state.failure
        self._ledger.change(failure=f"{earlier}; {error}" if earlier else str(error))

    def _draw_bench(self, present: Collection[str]) -> None:
        ledger = self._ledger
        # A referee of the first release would refuse the list. No site's word may turn it off.
        if not (self._plan.referee and Directory.read(ledger.store).outdated([REFEREE])):
            drawn = () if self._tally else ledger.state.reputation.search.to_bench(present)
            ledger.change(benched=tuple(dict.fromkeys([*self._scheme.at_odds(), *drawn])))

    def _bisect(self) -> None:
        ledger = self._ledger
        search, found = ledger.state.reputation.search.after_failure(ledger.accepted)
        ledger.remember(search=search)
        if found:
            ledger.suspend(found, "it alone was in every round that failed; it may still be honest")

    def _close(self) -> list[str]:
        """Return who must be told to erase. Most sites did so with their last answer."""
        ledger = self._ledger
        if ledger.state.liars:
            keep_evidence(ledger)
        trained = () if ledger.state.step in (None, Step.KEY) else ledger.state.setup.train.cohort
        holding = set(trained) - set(self._scheme.have_erased())
        for old in Directory.read(ledger.store).outdated((*trained, REFEREE)):
            ledger.warn(f"{old} runs an earlier release of secagg, so rounds take more trips")
        untold = ledger.notices().keys() & ledger.state.excluded.keys()
        # The referee erases its key and sketches. One that has just failed is not waited for again.
        heard = any(ledger.has_answered(step, REFEREE) for step in (Step.KEY, Step.JUDGE))
        referee = [REFEREE] if heard and REFEREE not in ledger.state.lost else []
        return [*self._plan.ordered(holding | untold), *referee]
