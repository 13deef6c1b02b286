"""How two sites agree on a pair secret: each seals a signed half of it to the other."""

from contextlib import suppress

from secagg.crypto.hashing import SEED_BYTES, derive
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
        half, for_shares = _own_halves(session, keys)
        binding = derivations.half_binding(keys, party.name, peer)
        halves[peer] = Half.said(
            scope,
            party.name,
            recipient=peer,
            keys=keys,
            sealed=seal(session.members[peer].sealing_key, half + for_shares, binding),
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
            plain = sealing_key.unseal(half.sealed, binding)
            theirs, their_second = plain[:SEED_BYTES], plain[SEED_BYTES:]
            committed = derivations.half_commitment(keys, peer, theirs) == half.commitment
            if committed and keys not in session.disclosed:
                own, own_second = _own_halves(session, keys)
                seconds = {party.name: own_second, peer: their_second}
                links[peer] = Link(
                    keys=keys,
                    halves={party.name: own, peer: theirs},
                    share_secret=derivations.pair_secret(keys, seconds),
                )
    return session.replace(links=links)


def _pair_keys(session: Session, *pair: str) -> bytes:
    keys = {site: session.members[site].public_keys for site in pair}
    return derivations.pair_keys(session.run, keys)


def _own_halves(session: Session, keys: bytes) -> tuple[bytes, bytes]:
    return derive(session.half_seed, "half", keys), derive(session.half_seed, "second half", keys)
