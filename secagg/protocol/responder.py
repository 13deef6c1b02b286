"""What a site and the referee have in common: the gate for requests, and enrolment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import ClassVar

from secagg.crypto.hashing import SEED_BYTES, derive
from secagg.crypto.sealing import SealingKey, seal
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.revocations import Revocations
from secagg.protocol.session import SESSION, Link, Session, accept_roster, join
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


def deal_halves(party: Party, session: Session) -> say.Halves:
    """Return the site's signed half of a pair secret for each peer, sealed to that peer."""
    scope = Scope(session.run)
    halves = {}
    for peer in party.plan.partners(party.name, session.members):
        keys = session.pair_keys(party.name, peer)
        half, for_shares = _own_halves(session, keys)
        seed = session.juror_seed(party.name, peer) if party.plan.jury else b""
        binding = derivations.half_binding(keys, party.name, peer)
        halves[peer] = say.Half.said(
            scope,
            party.name,
            recipient=peer,
            keys=keys,
            sealed=seal(session.members[peer].sealing_key, half + for_shares + seed, binding),
            commitment=derivations.half_commitment(keys, party.name, half),
            juror_key=SealingKey.from_seed(seed).public if seed else None,
        ).sign(party.key)
    return say.Halves.said(scope, party.name, halves=halves)


def pair_up(party: Party, session: Session, pair: say.Pair) -> Session:
    if pair.roster != session.roster:
        raise PeerError(COORDINATOR, "sent halves for another roster")
    sealing_key = SealingKey(session.sealing_key)
    # No earlier link is kept: blame goes by the halves that the coordinator delivered last.
    links, juror_keys, juror_seeds = {}, {}, {}
    if party.plan.jury:
        juror_seeds[party.name] = session.juror_seed(party.name, party.name)
        juror_keys[party.name] = SealingKey.from_seed(juror_seeds[party.name]).public
    for peer in party.plan.partners(party.name, pair.halves):
        half = session.verify_peer(party, say.Half, pair.halves[peer], peer, pair.scope)
        keys = session.pair_keys(party.name, peer)
        if (half.recipient, half.keys) != (party.name, keys):
            raise PeerError(COORDINATOR, f"forwarded a half that {peer} meant for another key")
        if party.plan.jury:
            if half.juror_key is None:
                raise PeerError(COORDINATOR, f"forwarded a half from {peer} with no juror's key")
            juror_keys[peer] = half.juror_key
        # Nobody else can tell whether a half opens. One that does not costs only this pair's mask.
        with suppress(VerificationError):
            binding = derivations.half_binding(keys, peer, party.name)
            plain = sealing_key.unseal(half.sealed, binding)
            theirs, their_second = plain[:SEED_BYTES], plain[SEED_BYTES : 2 * SEED_BYTES]
            seed = plain[2 * SEED_BYTES :]
            if seed and SealingKey.from_seed(seed).public == half.juror_key:
                juror_seeds[peer] = seed
            committed = derivations.half_commitment(keys, peer, theirs) == half.commitment
            if committed and keys not in session.disclosed:
                own, own_second = _own_halves(session, keys)
                seconds = {party.name: own_second, peer: their_second}
                links[peer] = Link(
                    keys=keys,
                    halves={party.name: own, peer: theirs},
                    share_secret=derivations.pair_secret(keys, seconds),
                )
    return session.replace(links=links, juror_keys=juror_keys, juror_seeds=juror_seeds)


def _own_halves(session: Session, keys: bytes) -> tuple[bytes, bytes]:
    return derive(session.half_seed, "half", keys), derive(session.half_seed, "second half", keys)
