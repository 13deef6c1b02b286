"""What a site and the referee have in common: the gate for requests, and enrolment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from secagg.errors import PeerError, VerificationError
from secagg.protocol import messages as say
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.pairing import deal_halves, pair_up
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.revocations import Revocations
from secagg.protocol.session import SESSION, Session, accept_roster, join
from secagg.protocol.steps import ENROLMENT_STEPS, MOVES, Step
from secagg.protocol.store import Store
from secagg.protocol.wire import Packet, Scope, Signed, Statement


class Responder(ABC):
    """A party that answers the coordinator's requests: a site or the referee.

    It holds nothing between messages, so any process with the same store can take the next one.
    """

    STEPS: ClassVar[tuple[Step, ...]]

    def __init__(self, party: Party, store: Store) -> None:
        self._party = party
        self._store = store

    @abstractmethod
    def _end_round(self, session: Session) -> None:
        """Erase the open round's secrets, and answer nothing more in it."""

    def _require_true_ending(self, session: Session, leave: say.Leave, packet: Packet) -> None:  # noqa: B027
        """A site's answer goes in the audit log, as its word that the run ended so."""

    def _respond(
        self, packet: Packet, act: Callable[[Step, Session, Statement, bytes], Packet]
    ) -> Packet:
        """`act` is given each verified request of a round, and its digest."""
        if packet.step not in (*ENROLMENT_STEPS, *self.STEPS):
            raise PeerError(
                COORDINATOR, f"asked for a step that does not exist for {self._party.name}"
            )
        step = Step(packet.step)
        # Two requests handled at once could otherwise both find their step unanswered.
        with self._store.lock():
            try:
                signed = packet.signed(MOVES[step].request, self._party.site_count)
                session = Session.find(self._store, SESSION)
                if step is Step.HELLO:
                    joined = join(self._party, session, signed, self._revocations())
                    return self._enrolled(step, session, *joined)
                if session is None or session.is_over(self._party):
                    raise PeerError(
                        COORDINATOR, f"sent {step} while {self._party.name} is in no run"
                    )
                request = self._verify(step, session, signed, packet.round)
                if isinstance(request, say.Leave):
                    self._require_true_ending(session, request, packet)
                if step in ENROLMENT_STEPS:
                    return self._enrolled(
                        step, session, *self._enrol(session, request, signed.digest)
                    )
                return act(step, session, request, signed.digest)
            except VerificationError as error:
                raise PeerError(COORDINATOR, f"sent a bad {step} request: {error}") from None

    def _verify(self, step: Step, session: Session, signed: Signed, round_: int) -> Statement:
        kind = MOVES[step].request
        scope = Scope(session.run, 0 if step in ENROLMENT_STEPS else round_)
        self._revocations().about(COORDINATOR).require_not_revoked(session.coordinator_key)
        if kind is say.Verdict and (signer := JUDGES[self._party.plan.judge].signer) != COORDINATOR:
            return session.verify_peer(self._party, kind, signed, signer, scope)
        return session.verify_coordinator(self._party, kind, signed, scope)

    def _enrol(
        self, session: Session, request: Statement, digest: bytes
    ) -> tuple[Session, Statement]:
        match request:
            case say.Roster():
                session = accept_roster(self._party, session, request, digest, self._revocations())
                return session, deal_halves(self._party, session)
            case say.Pair():
                session = pair_up(self._party, session, request)
            case _:
                session = session.ended()
        return session, self._acknowledgement(request, digest)

    def _enrolled(
        self, step: Step, before: Session | None, session: Session, reply: Statement
    ) -> Packet:
        if session != before:
            # A round rests on the keys that it began with, so it ends when they change.
            if before and session.replace(coordinator_expires=before.coordinator_expires) != before:
                self._end_round(before)
            session.save(self._store, SESSION)
        return self._packet(step, reply)

    def _acknowledgement(self, request: Statement, digest: bytes) -> Statement:
        return say.Acknowledgement.said(request.scope, self._party.name, request=digest)

    def _revocations(self) -> Revocations:
        return Revocations(self._party, self._store)

    def _packet(self, step: Step, reply: Statement) -> Packet:
        return Packet(step, reply.round, reply.sign(self._party.key).pack())
