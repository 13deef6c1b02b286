"""A site's part in enrolment: it joins a run, verifies its peers, and agrees a secret with each."""

import secrets
from contextlib import suppress
from typing import TypeVar

from secagg.crypto.hashing import SEED_BYTES, derive
from secagg.crypto.sealing import SealingKey, seal
from secagg.crypto.signing import VerifyingKey
from secagg.errors import PeerError, VerificationError
from secagg.identity.tokens import require_current
from secagg.protocol import derivations
from secagg.protocol.members import Member, run_started
from secagg.protocol.messages import Half, Halves, Hello, Join, Pair, Roster
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.wire import Record, Scope, Signed, Statement

_Statement = TypeVar("_Statement", bound=Statement)
_DAY = 86_400


class Link(Record):
    """What two sites share. It holds for as long as both keep their sealing keys."""

    keys: bytes
    secret: bytes


class Session(Record):
    run: bytes
    coordinator_key: bytes
    coordinator_expires: int
    sealing_key: bytes
    half_seed: bytes
    roster_version: int = 0
    roster: bytes = b""
    members: dict[str, Member] = {}
    links: dict[str, Link] = {}

    @property
    def has_ended(self) -> bool:
        return not self.sealing_key

    def ended(self) -> "Session":
        """Without its secrets, a folder stolen later opens nothing that was recorded in the run."""
        return self.replace(sealing_key=b"", half_seed=b"", members={}, links={})

    def verify_peer(
        self, party: Party, kind: type[_Statement], signed: Signed, sender: str, scope: Scope
    ) -> _Statement:
        """Verify what the coordinator relayed. It checks these first, so a bad one is its fault."""
        if sender not in self.members:
            raise PeerError(COORDINATOR, f"relayed a message from {sender}, who is not enrolled")
        try:
            key = VerifyingKey(self.members[sender].key)
            return kind.verify(signed, key, sender, scope, party.site_count)
        except VerificationError as error:
            raise PeerError(COORDINATOR, f"relayed a bad message from {sender}: {error}") from None

    def require_current(self, party: Party, cohort: tuple[str, ...]) -> None:
        for site in cohort:
            if site not in self.members:
                raise PeerError(COORDINATOR, f"put {site}, who is not enrolled, in the cohort")
            try:
                require_current(self.members[site].expires, party.clock())
            except VerificationError as error:
                raise PeerError(COORDINATOR, f"put {site} in the cohort, but {error}") from None


def join(party: Party, session: Session | None, signed: Signed) -> tuple[Session, Join]:
    scope = Scope(Hello.peek(signed, party.site_count).run)
    hello, coordinator = party.identify(Hello, signed, COORDINATOR, scope)
    # A site is in one run at a time and never returns to one, so no old round can be replayed.
    if session and (hello.run < session.run or (hello.run == session.run and session.has_ended)):
        raise PeerError(COORDINATOR, "invited this site to a run that is over")
    if run_started(hello.run) > party.clock() + _DAY:
        raise PeerError(COORDINATOR, "dated its run in the future: check the clocks")
    known = {"coordinator_key": coordinator.key.raw, "coordinator_expires": coordinator.expires}
    if session and hello.run == session.run:
        session = session.replace(**known)
    else:
        fresh = SealingKey.generate().raw, secrets.token_bytes(SEED_BYTES)
        session = Session.model_validate(
            {"run": hello.run, "sealing_key": fresh[0], "half_seed": fresh[1], **known}
        )
    return session, Join.said(
        scope,
        party.name,
        token=party.token,
        plan=party.plan_digest,
        challenge=hello.challenge,
        sealing_key=SealingKey(session.sealing_key).public,
    )


def deal_halves(
    party: Party, session: Session, roster: Roster, digest: bytes
) -> tuple[Session, Halves]:
    if roster.version <= session.roster_version and digest != session.roster:
        raise PeerError(
            COORDINATOR, f"sent roster {roster.version} after roster {session.roster_version}"
        )
    members = {site: _member(party, roster, site) for site in roster.joins}
    own = members.get(party.name)
    if own is None or own.sealing_key != SealingKey(session.sealing_key).public:
        raise PeerError(COORDINATOR, "sent a roster that lacks this site's own key")
    session = session.replace(roster_version=roster.version, roster=digest, members=members)
    halves, links = {}, {}
    for peer in members.keys() - {party.name}:
        keys = _pair_keys(session, party.name, peer)
        if peer in session.links and session.links[peer].keys == keys:
            links[peer] = session.links[peer]
        half = _own_half(session, keys)
        binding = derivations.half_binding(keys, party.name, peer)
        halves[peer] = Half.said(
            roster.scope,
            party.name,
            recipient=peer,
            keys=keys,
            sealed=seal(members[peer].sealing_key, half, binding),
            commitment=derivations.half_commitment(keys, party.name, half),
        ).sign(party.key)
    return session.replace(links=links), Halves.said(roster.scope, party.name, halves=halves)


def pair_up(party: Party, session: Session, pair: Pair) -> Session:
    if pair.roster != session.roster:
        raise PeerError(COORDINATOR, "sent halves for another roster")
    sealing_key = SealingKey(session.sealing_key)
    links = dict(session.links)
    for peer in pair.halves.keys() - links.keys():
        half = session.verify_peer(party, Half, pair.halves[peer], peer, pair.scope)
        keys = _pair_keys(session, party.name, peer)
        if (half.recipient, half.keys) != (party.name, keys):
            raise PeerError(COORDINATOR, f"relayed a half that {peer} meant for another key")
        # Nobody else can tell whether a half opens. One that does not costs only this pair's mask.
        with suppress(VerificationError):
            binding = derivations.half_binding(keys, peer, party.name)
            theirs = sealing_key.unseal(half.sealed, binding)
            if derivations.half_commitment(keys, peer, theirs) == half.commitment:
                halves = {party.name: _own_half(session, keys), peer: theirs}
                links[peer] = Link(keys=keys, secret=derivations.pair_secret(keys, halves))
    return session.replace(links=links)


def _member(party: Party, roster: Roster, site: str) -> Member:
    if site not in party.plan.sites:
        raise PeerError(COORDINATOR, f"listed {site}, who is not in the plan")
    try:
        return Member.of(*party.identify(Join, roster.joins[site], site, roster.scope))
    except VerificationError as error:
        raise PeerError(COORDINATOR, f"listed {site}, but {error}") from None


def _pair_keys(session: Session, *pair: str) -> bytes:
    keys = {site: session.members[site].sealing_key for site in pair}
    return derivations.pair_keys(session.run, keys)


def _own_half(session: Session, keys: bytes) -> bytes:
    return derive(session.half_seed, "half", keys)
