"""The coordinator as a state machine for one round: what it decides when each step ends."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from secagg.crypto.hashing import SEED_BYTES
from secagg.crypto.signing import VerifyingKey
from secagg.errors import RoundAborted, VerificationError, printable
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.admission import odd_settings, prune
from secagg.protocol.average import Average, average, is_imprecise, unfiltered_fault
from secagg.protocol.coordinator import conversation, unmasking
from secagg.protocol.coordinator.enrolment import Directory
from secagg.protocol.coordinator.exchange import Failure, Reply
from secagg.protocol.coordinator.ledger import Ledger, RoundState
from secagg.protocol.judging import judge, outsized
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.steps import MOVES, Step
from secagg.protocol.store import Store
from secagg.protocol.terms import Announced, Opening
from secagg.protocol.wire import Packet, Scope
from secagg.tensors.sketch import SIZE, Sketch, chunks_of, sketch

_Next = tuple[Step, Sequence[str]]
_FEW_PARAMETERS = 4 * SIZE


@dataclass(frozen=True)
class Outcome:
    average: Average | None  # None if the round is void
    failure: str | None
    weights: Mapping[str, float]  # of the accepted sites
    excluded: Mapping[str, str]
    warnings: tuple[str, ...]
    repeat_with: tuple[str, ...] = ()  # a cohort with which a new round would succeed


class Round:
    def __init__(self, party: Party, store: Store) -> None:
        self._plan = party.plan
        self._ledger = Ledger(party, store)
        self._members = Directory.read(store).sites
        self._sites = {entry.address: site for site, entry in self._members.items()}

    @classmethod
    def begin(
        cls,
        party: Party,
        store: Store,
        cohort: Collection[str],
        tensors: say.TensorSpecs,
        model: bytes,
    ) -> Self:
        directory, last = Directory.read(store), Ledger.last_state(store)
        scope = Scope(directory.run, last.opening.train.round + 1 if last else 1)
        expiring = [s for s in cohort if not directory.sites[s].member.lasts(party.clock())]
        cohort = set(cohort).difference(expiring)
        nonce = secrets.token_bytes(SEED_BYTES)
        train = say.Train.said(
            scope,
            COORDINATOR,
            roster=directory.roster,
            cohort=party.plan.ordered(cohort),
            model=model,
            tensors=tensors,
            commitment=derivations.nonce_commitment(scope, nonce),
        )
        opening = Opening(train=train, train_digest=train.digest, announced={})
        memory = last.memory if last else {}
        state = RoundState(nonce=nonce, opening=opening, memory=memory, asked=train.cohort)
        state = state.replace(excluded=dict.fromkeys(expiring, "its token is about to expire"))
        if len(cohort) < party.plan.min_sites:
            failure = _too_few(len(cohort), party.plan.min_sites, "can take part")
            state = state.replace(step=None, asked=(), failure=failure)
        Ledger.reset(store, state)
        return cls(party, store)

    @property
    def step(self) -> Step | None:
        return Step(self._ledger.state.step) if self._ledger.state.step else None

    def requests(self) -> dict[str, Packet]:
        waiting = [site for site in self._ledger.state.asked if self._awaits(site)]
        if self.step is None or not waiting:
            return {}
        packets = conversation.requests(self._ledger, self.step, waiting)
        return {self._members[site].address: packet for site, packet in packets.items()}

    def receive(self, address: str, reply: Reply) -> None:
        ledger, step, site = self._ledger, self.step, self._sites.get(address, "")
        if step is None or not self._awaits(site):
            return
        if isinstance(reply, Failure):
            self._lose(site, reply.at(step))
            return
        kind, sites = MOVES[step].reply, len(self._plan.sites)
        try:
            signed = reply.signed(kind, sites)
            key = VerifyingKey(self._members[site].member.key)
            conversation.check_reply(
                ledger, kind.verify(signed, key, site, ledger.scope, sites), reply
            )
        except VerificationError as error:
            self._lose(site, printable(f"its reply to {step} was refused: {error}"))
        else:
            ledger.keep(step, site, signed, reply.bulk)

    def advance(self) -> None:
        ledger, step = self._ledger, self.step
        if step is None or step is Step.CLOSE:
            ledger.change(step=None, asked=(), lost={})
            ledger.save()
            ledger.erase_hidden()
            return
        self._account_for_losses(step)
        try:
            following, asked = self._decide(step)
        except RoundAborted as error:
            ledger.change(failure=str(error))
            following, asked = self._close()
        ledger.change(step=following.value, asked=tuple(asked), lost={})
        ledger.save()

    def outcome(self) -> Outcome:
        ledger, state = self._ledger, self._ledger.state
        excluded = {site: state.excluded[site] for site in self._plan.ordered(state.excluded)}
        if state.failure:
            return Outcome(None, state.failure, {}, excluded, state.warnings, state.repeat_with)
        mean = average(ledger.terms, ledger.accepted, ledger.opened_sum())
        weights = {site: ledger.terms.weights[site] for site in ledger.accepted}
        return Outcome(mean, None, weights, excluded, state.warnings + mean.warnings)

    def _awaits(self, site: str) -> bool:
        state, step = self._ledger.state, self.step
        if step is None or site not in state.asked or site in state.lost:
            return False
        return not self._ledger.has_answered(step, site)

    def _lose(self, site: str, reason: str) -> None:
        self._ledger.change(lost={**self._ledger.state.lost, site: reason})
        self._ledger.save()

    def _account_for_losses(self, step: Step) -> None:
        ledger = self._ledger
        late = [site for site in ledger.state.asked if self._awaits(site)]
        lost = {**ledger.state.lost, **dict.fromkeys(late, f"did not answer (at {step})")}
        for site in self._plan.ordered(lost):
            if site in ledger.accepted:
                ledger.warn(f"{site} was lost after it was accepted: {lost[site]}")
            elif site not in ledger.state.excluded:
                ledger.exclude({site: lost[site]})

    def _decide(self, step: Step) -> _Next:
        ledger = self._ledger
        answered = ledger.answered(step)
        if step is Step.TRAIN:
            return Step.UPLOAD, self._settle_cohort()
        if step in (Step.UPLOAD, Step.SKETCH, Step.CONFIRM):
            self._require_quorum(step, answered)
        if step is Step.UPLOAD:
            uploads = ledger.replies(say.Upload)
            ledger.change(uploads={site: upload.hidden for site, upload in uploads.items()})
            if self._plan.filtered:
                return Step.SKETCH, answered
        if step in (Step.UPLOAD, Step.SKETCH):
            self._reach_verdict(answered)
            return Step.CONFIRM, answered
        if step is Step.CONFIRM:
            return Step.UNMASK, answered
        if step is Step.UNMASK and not set(ledger.accepted) <= set(answered):
            return Step.RECOVER, answered
        self._open()
        return self._close()

    def _settle_cohort(self) -> Sequence[str]:
        ledger = self._ledger
        announced = {
            site: Announced(announcement=said, digest=ledger.signed(Step.TRAIN, site).digest)
            for site, said in ledger.replies(say.Announcement).items()
        }
        # Leaving a site out moves the medians and shares, so look again until nobody else goes.
        while True:
            self._require_minimum(announced, "can take part")
            ledger.change(opening=ledger.state.opening.replace(announced=announced))
            terms = ledger.terms
            left_out = odd_settings(terms) | (outsized(terms) if self._plan.filtered else {})
            left_out = left_out or prune(terms, announced)
            if not left_out:
                break
            ledger.exclude(left_out)
            announced = {site: entry for site, entry in announced.items() if site not in left_out}
        for site, weight in terms.weights.items():
            if weight != (claimed := terms.announcements[site].weight):
                ledger.warn(
                    f"{site} claimed a weight of {claimed:g} and counts as {weight:g}; "
                    "only a weight that the plan declares counts in full"
                )
        if self._plan.filtered and terms.layout.float_size <= _FEW_PARAMETERS:
            ledger.warn(
                f"with only {terms.layout.float_size} parameters, a sketch shows the coordinator "
                "much or all of a site's update"
            )
        return terms.cohort

    def _reach_verdict(self, answered: Sequence[str]) -> None:
        ledger, terms = self._ledger, self._ledger.terms
        rejected: dict[str, str] = {}
        memory = ledger.state.memory
        if self._plan.filtered:
            ruling = judge(terms, self._sketches(), memory)
            rejected, memory = dict(ruling.rejected), dict(ruling.memory)
        rejected |= prune(terms, set(answered) - rejected.keys())
        accepted = tuple(site for site in answered if site not in rejected)
        ledger.exclude(rejected)
        self._require_minimum(accepted, "were accepted")
        if is_imprecise(terms, accepted):
            ledger.change(repeat_with=accepted)
            raise RoundAborted("the sites that were left out took up most of the scale's range")
        verdict = say.Verdict.said(
            ledger.scope,
            COORDINATOR,
            context=terms.context,
            uploads=ledger.state.uploads,
            accepted=accepted,
            rejected=rejected,
        )
        ledger.change(verdict=verdict, memory=memory)

    def _open(self) -> None:
        ledger, terms, accepted = self._ledger, self._ledger.terms, self._ledger.accepted
        seeds = {site: reply.seeds for site, reply in ledger.replies(say.Seeds).items()}
        shares = ledger.replies(say.Shares)
        for site, upload in conversation.vanished_uploads(ledger).items():
            seeds[site] = unmasking.recover_seeds(terms, accepted, upload, shares)
        total = unmasking.open_sum(terms, map(ledger.hidden, accepted), seeds)
        if self._plan.filtered:
            sketches = self._sketches()
            opened = sketch(ledger.sketch_seed, chunks_of(total[: terms.layout.float_size]))
            if not np.array_equal(opened, sum(sketches[site] for site in accepted)):
                raise RoundAborted(
                    "the opened sum does not match the accepted sketches: a site lied"
                )
        elif fault := unfiltered_fault(terms, accepted, total):
            raise RoundAborted(fault)
        ledger.keep_sum(total)

    def _close(self) -> _Next:
        """A site erases its update when it confirms. The others must be told to."""
        confirmed = self._ledger.answered(Step.CONFIRM)
        cohort = self._ledger.state.opening.train.cohort
        return Step.CLOSE, [site for site in cohort if site not in confirmed]

    def _sketches(self) -> dict[str, Sketch]:
        reports = self._ledger.replies(say.SketchReport)
        return {site: np.frombuffer(report.sketch, "<i8") for site, report in reports.items()}

    def _require_minimum(self, sites: Collection[str], what: str) -> None:
        if len(sites) < self._plan.min_sites:
            raise RoundAborted(_too_few(len(sites), self._plan.min_sites, what))

    def _require_quorum(self, step: Step, answered: Collection[str]) -> None:
        cohort = len(self._ledger.terms.cohort)
        if len(answered) < (needed := self._plan.quorum(cohort)):
            raise RoundAborted(
                f"too few sites are left: {len(answered)} of {cohort} answered {step}, "
                f"and it takes {needed} to confirm a verdict"
            )


def _too_few(sites: int, fewest: int, what: str) -> str:
    return f"too few sites: {sites} {what}, and the plan needs {fewest}"
