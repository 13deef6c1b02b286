"""The referee as a state machine: it judges sketches whose map it does not know, and holds the key.

It makes one key, gives one verdict and opens one sum in a round, and stores each before it answers.
"""

from functools import partial
from typing import ClassVar

from secagg.crypto import ckks
from secagg.errors import PeerError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.referee.arbitration import Case, inconsistent
from secagg.protocol.referee.hearing import hear
from secagg.protocol.referee.opening import Expected, open_sum
from secagg.protocol.responder import Answer, Responder
from secagg.protocol.session import Session
from secagg.protocol.steps import REFEREE_STEPS, Step
from secagg.protocol.wire import MAX_MEMORY, Packet, Record, Signed, Statement
from secagg.tensors.layout import raw

_DOCKET = "docket"
_SUM = "sum"


class Docket(Record):
    """The latest round that the referee has heard of, and the filter's memory."""

    max_items: ClassVar[int] = MAX_MEMORY

    run: bytes
    round: int = 0
    memory: dict[str, float] = {}
    answers: dict[str, Answer] = {}
    secret_key: bytes = b""
    key: bytes = b""  # the digest of the statement that holds its public key
    expected: Expected | None = None
    case: Case | None = None
    opening: bytes = b""  # the digest of the one request to open


class Referee(Responder):
    STEPS = (*REFEREE_STEPS, Step.CLOSE)

    def handle(self, packet: Packet) -> Packet:
        return self._respond(packet, partial(self._act, packet))

    def bulk_limit(self) -> int:
        """How many bytes of ciphertexts a request may carry now."""
        docket = Docket.find(self._store, _DOCKET)
        return (
            docket.expected.ciphertexts * ckks.ciphertext_bytes()
            if docket and docket.expected
            else 0
        )

    def _end_round(self, session: Session) -> None:
        docket = self._docket(session)
        docket.replace(secret_key=b"", expected=None, case=None).save(self._store, _DOCKET)
        self._store.erase(_SUM)

    def _docket(self, session: Session) -> Docket:
        docket = Docket.find(self._store, _DOCKET)
        return docket if docket and docket.run == session.run else Docket(run=session.run)

    def _act(self, packet: Packet, session: Session, request: Statement, digest: bytes) -> Packet:
        step, docket = Step(packet.step), self._docket(session)
        if request.round < docket.round:
            raise PeerError(COORDINATOR, f"replayed round {request.round} in round {docket.round}")
        if step is Step.CLOSE:
            self._end_round(session)
            return self._packet(
                step, say.Acknowledgement.said(request.scope, REFEREE, request=digest)
            )
        if request.round > docket.round:
            docket = Docket(run=session.run, round=request.round, memory=docket.memory)
            self._store.erase(_SUM)
        if step not in docket.answers:
            match request:
                case say.Hearing():
                    docket, reply = self._judge(session, docket, request)
                case say.Open():
                    docket, reply = self._open(docket, request, digest, packet)
                case say.Arbitration():
                    reply = self._arbitrate(session, docket, request)
                case _:
                    docket, reply = self._make_key(docket, request)
            answers = {**docket.answers, step.value: Answer(request=digest, reply=reply.pack())}
            docket = docket.replace(answers=answers)
            docket.save(self._store, _DOCKET)
        reply_bytes = docket.answers[step].repeat(digest, step)
        if (bulk := self._store.get(_SUM) if step is Step.OPEN else b"") is None:
            raise PeerError(COORDINATOR, "asked again for a sum that has been erased")
        return Packet(step, request.round, reply_bytes, bulk)

    def _make_key(self, docket: Docket, request: Statement) -> tuple[Docket, Signed]:
        if not self._party.plan.encrypted:
            raise PeerError(COORDINATOR, "asked for a CKKS key, but the plan's scheme is not CKKS")
        secret, public = ckks.generate_keys()
        reply = say.RoundKey.said(request.scope, self._party.name, key=public).sign(self._party.key)
        return docket.replace(secret_key=secret, key=reply.digest), reply

    def _judge(
        self, session: Session, docket: Docket, hearing: say.Hearing
    ) -> tuple[Docket, Signed]:
        heard = hear(self._party, session, hearing, docket.key, docket.memory, self._revocations())
        docket = docket.replace(
            memory=heard.decision.memory, expected=heard.expected, case=heard.case
        )
        if heard.expected is None:
            docket = docket.replace(secret_key=b"")
        return docket, heard.decision.verdict.sign(self._party.key)

    def _arbitrate(self, session: Session, docket: Docket, request: say.Arbitration) -> Signed:
        if docket.case is None:
            raise PeerError(COORDINATOR, "asked for blame in a round with no sketches to check")
        liars = tuple(inconsistent(self._party, session, docket.case, request))
        return say.Finding.said(request.scope, REFEREE, liars=liars).sign(self._party.key)

    def _open(
        self, docket: Docket, request: say.Open, digest: bytes, packet: Packet
    ) -> tuple[Docket, Signed]:
        # Even an attempt that a crash cuts short counts: each could tell whether a guess passed.
        if docket.opening not in (b"", digest):
            raise PeerError(COORDINATOR, "sent a second, different open request in one round")
        if (expected := docket.expected) is None or not docket.secret_key:
            raise PeerError(COORDINATOR, "asked to open a sum that no verdict of this round allows")
        docket = docket.replace(opening=digest)
        docket.save(self._store, _DOCKET)
        context = expected.context
        if derivations.bulk_digest(context, COORDINATOR, packet.bulk) != request.ciphertexts:
            raise PeerError(COORDINATOR, "sent ciphertexts other than those that it signed")
        total = open_sum(docket.secret_key, expected, packet.bulk)
        opened = b"" if total is None else raw(total)
        self._store.put(_SUM, opened)
        signed_for = None if total is None else derivations.bulk_digest(context, REFEREE, opened)
        reply = say.Opened.said(request.scope, REFEREE, sum=signed_for)
        return docket.replace(secret_key=b""), reply.sign(self._party.key)
