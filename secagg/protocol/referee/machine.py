"""The referee as a state machine: it judges sketches whose map it does not know, and holds the key.

It makes one key, gives one verdict and opens one sum in a round, and stores each before it answers.
"""

from functools import partial

from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.referee.judging import judge
from secagg.protocol.referee.state import STATE, SUM, RefereeRound, RefereeState
from secagg.protocol.responder import Responder
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.session import Session
from secagg.protocol.steps import REFEREE_STEPS, Step
from secagg.protocol.turn import Answer
from secagg.protocol.wire import Packet, Statement


class Referee(Responder):
    """The referee's side of the protocol: `handle` takes a request and returns the signed reply."""

    STEPS = (*REFEREE_STEPS, Step.CLOSE)

    def handle(self, packet: Packet) -> Packet:
        return self._respond(packet, partial(self._act, packet))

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

    def _act(self, packet: Packet, session: Session, request: Statement, digest: bytes) -> Packet:
        step, state = Step(packet.step), self._state(session)
        if request.round < state.round:
            raise PeerError(COORDINATOR, f"replayed round {request.round} in round {state.round}")
        if step is Step.CLOSE:
            self._end_round(session)
            return self._packet(
                step, say.Acknowledgement.said(request.scope, REFEREE, request=digest)
            )
        if request.round > state.round:
            state = RefereeState(run=session.run, round=request.round, memory=state.memory)
            self._store.erase(SUM)
        round_ = RefereeRound(self._party, self._store, session, request.scope, state)
        if step not in state.answers:
            scheme = SCHEMES[self._party.plan.scheme].referee(round_)
            said = (
                judge(round_, scheme, request)
                if isinstance(request, say.VerdictRequest)
                else scheme.answer(step, request, digest, packet.bulk)
            )
            answer = Answer(request=digest, reply=said.sign(self._party.key).pack())
            round_.change(answers={**state.answers, step.value: answer})
            round_.save()
        reply = round_.state.answers[step].repeat(digest, step)
        if (bulk := self._store.get(SUM) if step is Step.OPEN else b"") is None:
            raise PeerError(COORDINATOR, "asked again for a sum that has been erased")
        return Packet(step, request.round, reply, bulk)
