"""How two sites agree on a pair secret: each seals a signed half of it to the other."""

from contextlib import suppress

from secagg.crypto.hashing import derive
from secagg.crypto.sealing import SealingKey, seal
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol.messages import Half, Halves, Pair
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.session import Link, Session
from secagg.protocol.wire import Scope


def deal_halves(party: Party, session: Session) -> Halves:
    scope = Scope(session.run)
    halves = {}
    for peer in party.plan.partners(party.name, session.members):
        keys = _pair_keys(session, party.name, peer)
        half = _own_half(session, keys)
        binding = derivations.half_binding(keys, party.name, peer)
        halves[peer] = Half.said(
            scope,
            party.name,
            recipient=peer,
            keys=keys,
            sealed=seal(session.members[peer].sealing_key, half, binding),
            commitment=derivations.half_commitment(keys, party.name, half),
        ).sign(party.key)
    return Halves.said(scope, party.name, halves=halves)


def pair_up(party: Party, session: Session, pair: Pair) -> Session:
    if pair.roster != session.roster:
        raise PeerError(COORDINATOR, "sent halves for another roster")
    sealing_key = SealingKey(session.sealing_key)
    # No earlier link is kept: blame goes by the halves that the coordinator delivered last.
    links = {}
    for peer in party.plan.partners(party.name, pair.halves):
        half = session.verify_peer(party, Half, pair.halves[peer], peer, pair.scope)
        keys = _pair_keys(session, party.name, peer)
        if (half.recipient, half.keys) != (party.name, keys):
            raise PeerError(COORDINATOR, f"relayed a half that {peer} meant for another key")
        # Nobody else can tell whether a half opens. One that does not costs only this pair's mask.
        with suppress(VerificationError):
            binding = derivations.half_binding(keys, peer, party.name)
            theirs = sealing_key.unseal(half.sealed, binding)
            committed = derivations.half_commitment(keys, peer, theirs) == half.commitment
            if committed and keys not in session.disclosed:
                halves = {party.name: _own_half(session, keys), peer: theirs}
                links[peer] = Link(keys=keys, halves=halves)
    return session.replace(links=links)


def _pair_keys(session: Session, *pair: str) -> bytes:
    keys = {site: session.members[site].public_keys for site in pair}
    return derivations.pair_keys(session.run, keys)


def _own_half(session: Session, keys: bytes) -> bytes:
    return derive(session.half_seed, "half", keys)
