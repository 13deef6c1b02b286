"""The coordinator as a state machine for one round: what it decides when each step ends."""

import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

from secagg.crypto.hashing import SEED_BYTES
from secagg.crypto.signing import VerifyingKey
from secagg.errors import RoundAborted, VerificationError, printable
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.average import Average, average, is_imprecise, unfiltered_fault
from secagg.protocol.coordinator import conversation
from secagg.protocol.coordinator.cohort import settle_cohort
from secagg.protocol.coordinator.enrolment import Directory
from secagg.protocol.coordinator.exchange import Failure, Reply
from secagg.protocol.coordinator.ledger import Ledger, RoundState
from secagg.protocol.coordinator.schemes import CheckFailed, Next, scheme_of
from secagg.protocol.judging import decide
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.steps import MOVES, Step
from secagg.protocol.store import Store
from secagg.protocol.terms import Opening
from secagg.protocol.wire import Packet, Scope, Signed
from secagg.tensors import sketch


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
        self._scheme = scheme_of(self._ledger)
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
        excluded = dict.fromkeys(expiring, "its token is about to expire")
        signed = train.sign(party.key)
        state = RoundState(
            nonce=nonce,
            opening=opening,
            memory=memory,
            train=signed,
            step=None,
            asked=(),
            excluded=excluded,
        )
        Ledger.reset(store, state)
        self = cls(party, store)
        self._move(partial(self._first_step, directory))
        return self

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
        self._move(partial(self._decide, step))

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

    def _move(self, decide: Callable[[], Next]) -> None:
        try:
            step, asked = decide()
        except RoundAborted as error:
            self._ledger.change(failure=str(error))
            step, asked = self._close()
        self._ledger.change(step=step.value, asked=tuple(asked), lost={})
        self._ledger.save()

    def _first_step(self, directory: Directory) -> Next:
        cohort = self._ledger.state.opening.train.cohort
        if self._plan.referee and REFEREE not in directory.ready:
            raise _no_referee(directory.refused.get(REFEREE, "it is not connected"))
        self._ledger.require_minimum(cohort, "can take part")
        return (Step.KEY, [REFEREE]) if self._plan.encrypted else (Step.TRAIN, cohort)

    def _decide(self, step: Step) -> Next:
        ledger = self._ledger
        self._account_for_losses(step)
        answered = ledger.answered(step)
        match step:
            case Step.KEY:
                key = ledger.signed(step, REFEREE).digest
                ledger.change(opening=ledger.state.opening.replace(key=key))
                return Step.TRAIN, ledger.state.opening.train.cohort
            case Step.TRAIN:
                return Step.UPLOAD, settle_cohort(ledger)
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
            case _:
                return self._scheme.go_on(step, answered) or self._check()

    def _account_for_losses(self, step: Step) -> None:
        ledger = self._ledger
        late = [site for site in ledger.state.asked if self._awaits(site)]
        lost = {**ledger.state.lost, **dict.fromkeys(late, f"did not answer (at {step})")}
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
        decision = decide(ledger.terms, ledger.present(), sketches, ledger.state.memory)
        ledger.change(memory=decision.memory)
        verdict = decision.verdict(
            ledger.scope, COORDINATOR, ledger.terms, ledger.state.uploads, {}
        )
        return self._follow(verdict.sign(ledger.party.key))

    def _follow(self, signed: Signed) -> Next:
        ledger, verdict = self._ledger, say.Verdict.unpack(signed.body)
        ledger.exclude(verdict.rejected)
        ledger.require_minimum(verdict.accepted, "were accepted")
        if is_imprecise(ledger.terms, verdict.accepted):
            ledger.change(repeat_with=verdict.accepted)
            raise RoundAborted("the sites that were left out took up most of the scale's range")
        ledger.change(verdict=signed, accepted=verdict.accepted)
        return self._scheme.begin_opening(ledger.present())

    def _check(self) -> Next:
        ledger, terms = self._ledger, self._ledger.terms
        total = self._scheme.total()
        if self._plan.filtered:
            opened = sketch.sketch(
                ledger.sketch_seed, sketch.chunks_of(total[: terms.layout.float_size])
            )
            if (
                sketch.to_bytes(opened)
                != say.Verdict.unpack(ledger.signed_verdict().body).sketch_sum
            ):
                raise CheckFailed(
                    "the opened sum does not match the accepted sketches: a site lied"
                )
        elif fault := unfiltered_fault(terms, ledger.accepted, total):
            raise CheckFailed(fault)
        ledger.keep_sum(total)
        return self._close()

    def _close(self) -> Next:
        """A site erases its update when it confirms. The others that were asked must be told to."""
        ledger = self._ledger
        if ledger.state.step in (None, Step.KEY):
            return Step.CLOSE, ()
        confirmed = ledger.answered(Step.CONFIRM)
        return Step.CLOSE, [s for s in ledger.state.opening.train.cohort if s not in confirmed]


def _no_referee(reason: str) -> RoundAborted:
    return RoundAborted(f"the referee did not take part: {reason}")
