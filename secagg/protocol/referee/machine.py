"""The referee as a state machine: it judges sketches whose map it does not know, and holds the key.

It makes one key, gives one verdict and opens one sum in a round, and stores each before it answers.
"""

from collections.abc import Collection
from functools import partial

from secagg.crypto.hashing import Bytes
from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.judges.verdict import Sketches, Submission, decide
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.referee.state import STATE, SUM, RefereeRound, RefereeState, Sealed, Unsealed
from secagg.protocol.responder import Responder
from secagg.protocol.revocations import Revocations
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.schemes.interface import RefereePart
from secagg.protocol.session import Session
from secagg.protocol.steps import REFEREE_STEPS, Step
from secagg.protocol.terms import RoundSetup, Terms
from secagg.protocol.turn import Answer
from secagg.protocol.wire import Packet, Statement
from secagg.tensors import sketch


class Referee(Responder):
    """The referee's side of the protocol: `handle` takes a request and returns the signed reply."""

    STEPS = (*REFEREE_STEPS, Step.CLOSE)

    def handle(self, packet: Packet) -> Packet:
        return self._respond(packet, partial(self._act, packet.bulk))

    def bulk_limit(self) -> int:
        """Return how many bytes of ciphertexts a request may carry now."""
        state = RefereeState.find(self._store, STATE)
        return state.expected.bulk_bytes if state and state.expected else 0

    def _end_round(self, session: Session) -> None:
        state = self._state(session)
        state.replace(secret_key=b"", expected=None, blame=None).save(self._store, STATE)
        self._store.erase(SUM)

    def _state(self, session: Session) -> RefereeState:
        state = RefereeState.find(self._store, STATE)
        return state if state and state.run == session.run else RefereeState(run=session.run)

    def _act(
        self, given: Bytes, step: Step, session: Session, request: Statement, digest: bytes
    ) -> Packet:
        state = self._state(session)
        if request.round < state.round:
            raise PeerError(COORDINATOR, f"replayed round {request.round} in round {state.round}")
        if step is Step.CLOSE:
            self._end_round(session)
            return self._packet(step, self._acknowledgement(request, digest))
        if request.round > state.round:
            state = RefereeState(run=session.run, round=request.round, memory=state.memory)
            self._store.erase(SUM)
        round_ = RefereeRound(self._party, self._store, session, request.scope, state)
        if step not in state.answers:
            scheme = SCHEMES[self._party.plan.scheme].referee(round_)
            said = (
                _judge(round_, scheme, request)
                if isinstance(request, say.VerdictRequest)
                else scheme.answer(step, request, digest, given)
            )
            answer = Answer(request=digest, reply=said.sign(self._party.key).pack())
            round_.change(answers={**state.answers, step.value: answer})
            round_.save()
        reply = round_.state.answers[step].repeat(digest, step)
        if (bulk := self._store.get(SUM) if step is Step.OPEN else b"") is None:
            raise PeerError(COORDINATOR, "asked again for a sum that has been erased")
        return Packet(step, request.round, reply, bulk)


def _judge(round_: RefereeRound, scheme: RefereePart, request: say.VerdictRequest) -> say.Verdict:
    """Return the verdict, and note in the round's state what it allows."""
    party, session, state = round_.party, round_.session, round_.state
    train = session.verify_coordinator(party, say.Train, request.train, request.scope)
    session.require_cohort(party, train, Revocations(party, round_.store))
    setup = RoundSetup(train=train, train_digest=request.train.digest, announced={}, key=state.key)
    setup = session.settle(party, setup, request.announcements, bool(request.early))
    terms = Terms(party.plan, party.plan_digest, setup)
    candidates = request.reports.keys() if terms.plan.filtered else request.uploads.keys()
    if not candidates <= request.uploads.keys() <= set(terms.cohort):
        raise PeerError(COORDINATOR, "asked for a verdict on a site with no upload in this cohort")
    if len(request.trend) != sketch.SIZE * len(terms.layout.records):
        raise PeerError(COORDINATOR, "sent a trend that does not fit this round's sketches")

    sealed = _sealed_sketches(round_, request, terms) if terms.plan.filtered else []
    sealed += [part for site in candidates for part in scheme.sealed_by(site, request, terms)]
    plain, faulty = _unseal(round_, terms, sealed)
    sound = candidates - faulty.keys()
    sketches = {
        site: sketch.from_bytes(plain["sketch", site]) for site in sound if terms.plan.filtered
    }
    measured = Sketches(terms, sketches, request.trend)
    given = Submission(request.uploads, sound, measured, faulty, request.benched)
    decision = decide(terms, request.scope, REFEREE, given, state.memory)
    round_.change(memory=decision.memory)
    if decision.can_open:
        scheme.allow(setup, terms, decision.verdict, plain)
    else:
        round_.change(secret_key=b"")
    return decision.verdict


def _sealed_sketches(
    round_: RefereeRound, request: say.VerdictRequest, terms: Terms
) -> list[Sealed]:
    reports = [
        round_.verify_peer(say.SketchReport, signed, site)
        for site, signed in request.reports.items()
    ]
    if len({report.draw for report in reports}) > 1:
        raise PeerError(COORDINATOR, "had sites sketch under different maps")
    return [Sealed("sketch", r.sender, r.context, r.sketch, terms.sketch_bytes) for r in reports]


def _unseal(
    round_: RefereeRound, terms: Terms, sealed: Collection[Sealed]
) -> tuple[Unsealed, dict[str, str]]:
    """Return what opened, and the reason to set aside each site with something that did not."""
    if misled := [part.site for part in sealed if part.context != terms.context]:
        raise PeerError(COORDINATOR, f"showed {misled[0]} another model, key or scales")
    plain, faulty = {}, {}
    for part in sealed:
        data = round_.unseal(part.what, terms.context, part.site, part.data)
        if data is not None and len(data) == part.size:
            plain[part.what, part.site] = data
        else:
            faulty[part.site] = f"the referee could not unseal its {part.what}"
    return plain, faulty
