"""What a party knows of its run: whom it has verified, and the secrets that it shares."""

import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from pydantic import Field

from secagg.crypto.hashing import SEED_BYTES, derive
from secagg.crypto.sealing import SealingKey
from secagg.crypto.signing import VerifyingKey
from secagg.errors import PeerError, VerificationError
from secagg.identity.tokens import Identity, require_current
from secagg.protocol import derivations
from secagg.protocol.early import obstacle
from secagg.protocol.messages import Announcement, Hello, Join, Roster, Train
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE, Plan
from secagg.protocol.revocations import Revocations
from secagg.protocol.terms import Announced, RoundSetup, Terms, require_fitting
from secagg.protocol.wire import (
    MAX_MACS,
    RUN_BYTES,
    AnyStatement,
    CheckedRecord,
    Record,
    Scope,
    Signed,
    Statement,
)

_TIME_BYTES = 8
_EXPIRY_MARGIN = 600
_DAY = 86_400


def new_run(now: float, previous: bytes | None) -> bytes:
    """A run id begins with its time in microseconds, so that later runs sort later."""
    earliest = int.from_bytes(previous[:_TIME_BYTES]) + 1 if previous else 0
    started = max(int(now * 1e6), earliest)
    return started.to_bytes(_TIME_BYTES) + secrets.token_bytes(RUN_BYTES - _TIME_BYTES)


def run_started(run: bytes) -> float:
    return int.from_bytes(run[:_TIME_BYTES]) / 1e6


def require_begun(run: bytes, now: float) -> None:
    if run_started(run) > now + _DAY:
        raise PeerError(COORDINATOR, "dated its run in the future: check the clocks")


class Member(Record):
    """A verified site or referee: its public keys, and until when it is vouched for."""

    key: bytes
    expires: int
    sealing_key: bytes

    @classmethod
    def of(cls, join: Join, identity: Identity) -> Self:
        return cls(key=identity.key.raw, expires=identity.expires, sealing_key=join.sealing_key)

    def checked(self, name: str, revocations: Revocations) -> Self:
        return self.replace(expires=revocations.vouched_until(name, self.key, self.expires))

    @property
    def public_keys(self) -> bytes:
        return self.key + self.sealing_key

    def lasts(self, now: float) -> bool:
        # Peers check the token later, by their own clocks, and would refuse the whole request.
        return self.expires > now + _EXPIRY_MARGIN


SESSION = "session"


class Link(Record):
    """What two sites share. It holds for as long as both keep their keys."""

    keys: bytes
    halves: dict[str, bytes]
    share_secret: bytes  # apart from the pair secret, so that a dispute opens a mask and no shares

    @property
    def secret(self) -> bytes:
        return derivations.pair_secret(self.keys, self.halves)


class Session(CheckedRecord):
    """A member's stored view of one run: the verified roster, its keys, and its pair secrets."""

    run: bytes
    plan: bytes
    coordinator_key: bytes
    coordinator_expires: int
    sealing_key: bytes
    half_seed: bytes
    roster_version: int = 0
    roster: bytes = b""
    members: dict[str, Member] = {}
    links: dict[str, Link] = {}
    disclosed: tuple[bytes, ...] = ()  # the keys of links whose secret was opened in a dispute
    juror_keys: dict[str, bytes] = Field({}, exclude_if=lambda keys: not keys)  # for its shares
    juror_seeds: dict[str, bytes] = Field({}, exclude_if=lambda seeds: not seeds)  # of those keys

    def pair_keys(self, *pair: str) -> bytes:
        keys = {site: self.members[site].public_keys for site in pair}
        return derivations.pair_keys(self.run, keys)

    def juror_seed(self, site: str, dealer: str) -> bytes:
        """Return the seed that opens what one dealer deals to this site, and no more."""
        return derive(self.half_seed, "juror key", self.pair_keys(site, dealer))

    def is_over(self, party: Party) -> bool:
        return not self.sealing_key or self.plan != party.plan_digest

    def ended(self) -> "Session":
        """Return it without its secrets, so that a folder stolen later opens nothing of the run."""
        return self.unpaired().replace(sealing_key=b"", half_seed=b"", members={})

    def unpaired(self) -> "Session":
        return self.replace(links={}, juror_keys={}, juror_seeds={})

    def disclosing(self, peers: Collection[str]) -> "Session":
        """Return it without its secrets with those peers, which a dispute has opened."""
        opened = tuple(link.keys for peer, link in self.links.items() if peer in peers)
        links = {peer: link for peer, link in self.links.items() if peer not in peers}
        return self.replace(links=links, disclosed=self.disclosed + opened)

    def with_macs(self, said: Statement, signed: Signed, readers: Collection[str]) -> Signed:
        """Spare the sites that will be shown a statement the cost of verifying its signature."""
        few = readers if len(readers) <= MAX_MACS else ()
        macs = (self._mac(said.sender, peer, type(said), signed) for peer in few)
        return signed.replace(macs=b"".join(macs))

    def _mac(self, sender: str, reader: str, kind: type[Statement], signed: Signed) -> bytes:
        """This site is one of the two. Return nothing if it has no secret with the other."""
        if sender == reader:
            secret = self.half_seed
        elif link := self.links.get(sender) or self.links.get(reader):
            secret = link.share_secret
        else:
            return b""
        return derivations.statement_mac(secret, sender, reader, kind.label(), signed.digest)

    def verify_peer(
        self, party: Party, kind: type[AnyStatement], signed: Signed, sender: str, scope: Scope
    ) -> AnyStatement:
        """Verify what the coordinator forwarded. It checks these too, so a bad one is its fault."""
        if sender not in self.members:
            raise PeerError(COORDINATOR, f"forwarded a message from {sender}, who is not enrolled")
        has_macs = kind.may_have_macs and signed.macs
        try:
            if has_macs and signed.has_mac(self._mac(sender, party.name, kind, signed)):
                return kind.from_authentic(signed, sender, scope, party.site_count)
            key = VerifyingKey(self.members[sender].key)
            return kind.verify(signed, key, sender, scope, party.site_count)
        except VerificationError as error:
            raise PeerError(
                COORDINATOR, f"forwarded a bad message from {sender}: {error}"
            ) from None

    def verify_coordinator(
        self, party: Party, kind: type[AnyStatement], signed: Signed, scope: Scope
    ) -> AnyStatement:
        require_current(self.coordinator_expires, party.clock())
        key = VerifyingKey(self.coordinator_key)
        return kind.verify(signed, key, COORDINATOR, scope, party.site_count)

    def settle(
        self, party: Party, setup: RoundSetup, announcements: Mapping[str, Signed], early: bool
    ) -> RoundSetup:
        """Verify a cohort's announcements, and add them to the setup.

        `early` is the coordinator's word that the uploads which came with them are to stand.
        """
        require_minimum(party.plan, len(announcements), "a cohort")
        announced = {}
        for site, signed in announcements.items():
            own = setup.announced.get(site) if site == party.name else None
            if own and own.digest == signed.digest:
                said = own.announcement
            else:
                said = self.verify_peer(party, Announcement, signed, site, setup.train.scope)
            with _blaming_coordinator(f"forwarded {site}'s announcement"):
                require_fitting(party.plan, setup, said)
            announced[site] = Announced(announcement=said, digest=signed.digest)
        if len({entry.announcement.settings for entry in announced.values()}) > 1:
            raise PeerError(COORDINATOR, "gave the sites of one cohort different run configs")
        setup = setup.replace(announced=announced, early=False)
        if early and (why := obstacle(Terms(party.plan, party.plan_digest, setup))):
            raise PeerError(COORDINATOR, f"let the early uploads stand, but {why}")
        return setup.replace(early=early)

    def require_cohort(self, party: Party, train: Train, revocations: Revocations) -> None:
        """Raise unless a round's members are on this roster and unrevoked, by the newest lists."""
        if train.roster != self.roster:
            raise PeerError(COORDINATOR, "began a round on another roster")
        if REFEREE in train.cohort:
            raise PeerError(COORDINATOR, "put the referee in the cohort")
        if relays := party.plan.relays.keys() & train.cohort:
            raise PeerError(COORDINATOR, f"put the relay {min(relays)} in the cohort")
        for site in (*train.cohort, REFEREE) if party.plan.referee else train.cohort:
            if site not in self.members:
                raise PeerError(COORDINATOR, f"put {site}, who is not enrolled, in a round")
            with _blaming_coordinator(f"put {site} in a round"):
                revocations.about(site).require_not_revoked(self.members[site].key)

    def require_current_cohort(self, party: Party, train: Train, revocations: Revocations) -> None:
        """Also require unexpired tokens. Only a round's start does, so that none ends midway."""
        self.require_cohort(party, train, revocations)
        for name in self.members.keys() & {*train.cohort, REFEREE}:
            with _blaming_coordinator(f"put {name} in a round"):
                require_current(self.members[name].expires, party.clock())


@contextmanager
def _blaming_coordinator(act: str) -> Iterator[None]:
    try:
        yield
    except VerificationError as error:
        raise PeerError(COORDINATOR, f"{act}, but {error}") from None


def require_minimum(plan: Plan, sites: int, what: str) -> None:
    if sites < plan.min_sites:
        raise PeerError(
            COORDINATOR, f"sent {what} of {sites} sites; the plan needs {plan.min_sites}"
        )


def join(
    party: Party, session: Session | None, signed: Signed, revocations: Revocations
) -> tuple[Session, Join]:
    scope = Scope(Hello.peek(signed, party.site_count).run)
    hello, coordinator = party.gate.identify(Hello, signed, COORDINATOR, scope, party.clock())
    revocations.learn({party.plan.coordinator: hello.revocations})
    expires = revocations.vouched_until(COORDINATOR, coordinator.key.raw, coordinator.expires)
    if session and hello.run == session.run and coordinator.key.raw != session.coordinator_key:
        raise PeerError(COORDINATOR, "changed its key in the middle of a run")
    if session and revocations.about(COORDINATOR).revokes(session.coordinator_key):
        session = None  # or whoever stole that key could lock out its successor with a late date
    # A party is in one run at a time and never returns to one, so no old round can be replayed.
    if session and (
        hello.run < session.run or (hello.run == session.run and session.is_over(party))
    ):
        raise PeerError(COORDINATOR, "sent an invitation to a run that is over")
    require_begun(hello.run, party.clock())
    known = {"coordinator_key": coordinator.key.raw, "coordinator_expires": expires}
    if session and hello.run == session.run:
        session = session.replace(**known)
    else:
        fresh = SealingKey.generate().raw, secrets.token_bytes(SEED_BYTES)
        session = Session.model_validate(
            {"run": hello.run, "plan": hello.plan, "sealing_key": fresh[0], "half_seed": fresh[1]}
            | known
        )
    return session, Join.said(
        scope,
        party.name,
        token=party.token,
        revocations=revocations.about(party.name).signed,
        plan=party.plan_digest,
        news=revocations.news(),
        challenge=hello.challenge,
        sealing_key=SealingKey(session.sealing_key).public,
    )


def accept_roster(
    party: Party, session: Session, roster: Roster, digest: bytes, revocations: Revocations
) -> Session:
    if roster.version <= session.roster_version and digest != session.roster:
        raise PeerError(
            COORDINATOR, f"sent roster {roster.version} after roster {session.roster_version}"
        )
    revocations.learn(roster.revocations)
    members = {site: _member(party, roster, site, revocations) for site in roster.joins}
    own = members.get(party.name)
    if own is None or own.sealing_key != SealingKey(session.sealing_key).public:
        raise PeerError(COORDINATOR, "sent a roster that lacks its recipient's own key")
    if digest != session.roster:
        session = session.unpaired()
    return session.replace(roster_version=roster.version, roster=digest, members=members)


def _member(party: Party, roster: Roster, site: str, revocations: Revocations) -> Member:
    if site not in party.plan.members:
        raise PeerError(COORDINATOR, f"listed {site}, who is not in the plan")
    with _blaming_coordinator(f"listed {site}"):
        said = party.gate.identify(Join, roster.joins[site], site, roster.scope, party.clock())
        return Member.of(*said).checked(site, revocations)
