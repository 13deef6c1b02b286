"""The coordinator's part in enrolment: who is behind each address, the roster, and the halves."""

import secrets
from collections.abc import Collection
from typing import Self

from secagg.crypto.hashing import SEED_BYTES, derive, digest
from secagg.crypto.sealing import seal
from secagg.crypto.signing import VerifyingKey
from secagg.errors import VerificationError
from secagg.identity.revocation import RevocationList
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.directory import RUN, Directory, Enrolled
from secagg.protocol.coordinator.exchange import NO_ANSWER, Failure, Reply, bad_reply
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.revocations import Revocations
from secagg.protocol.session import Member
from secagg.protocol.steps import MOVES, Step, following
from secagg.protocol.store import Store
from secagg.protocol.wire import Packet, Record, Scope, Signed, Statement

_ROSTER = f"{RUN}/roster"


class _DealtHalves(Record):
    halves: dict[str, Signed]
    keys: dict[str, bytes]


def signed_join(store: Store, member: str) -> Signed:
    return Signed.load(store, f"{RUN}/joins/{member}")


def signed_roster(store: Store) -> Signed:
    return Signed.load(store, _ROSTER)


def signed_half(store: Store, dealer: str, recipient: str) -> Signed:
    return _DealtHalves.load(store, f"{RUN}/halves/{dealer}").halves[recipient]


class Enrolment:
    """The coordinator in enrolment, before every round. It asks nothing if nothing changed."""

    def __init__(self, party: Party, store: Store) -> None:
        self._party = party
        self._store = store
        self.directory = Directory.read(store)
        self._scope = Scope(self.directory.run)
        self._revocations = Revocations(party, store)
        # Members know how long the coordinator is vouched for only from its latest hello.
        self._greeting = digest(
            "greeting", party.token, self._revocations.about(COORDINATOR).signed
        )

    @classmethod
    def begin(cls, party: Party, store: Store, addresses: Collection[str]) -> Self:
        self = cls(party, store)
        stored = self.directory
        self._change(connected=tuple(addresses), refused={}, claims={})
        self._drop_lapsed()
        entries = self.directory.sites.values()
        greeted = {entry.address for entry in entries if entry.greeting == self._greeting}
        self._change(step=Step.HELLO.value, waiting=tuple(sorted(set(addresses) - greeted)))
        if self.directory.waiting:
            self._change(challenge=secrets.token_bytes(SEED_BYTES))
        while self.step and not self.directory.waiting:
            self._end_step()
        if self.directory != stored:
            self._save()
        return self

    @property
    def step(self) -> Step | None:
        return Step(self.directory.step) if self.directory.step else None

    def requests(self) -> dict[str, Packet]:
        waiting = self.directory.waiting
        if not waiting:
            return {}
        if self.step is Step.HELLO:
            return {address: self._packet(self._hello(address)) for address in waiting}
        if self.step is Step.ROSTER:
            return dict.fromkeys(waiting, Packet(Step.ROSTER, 0, signed_roster(self._store).pack()))
        dealt = {
            site: _DealtHalves.load(self._store, f"{RUN}/halves/{site}").halves
            for site, entry in self.directory.sites.items()
            if entry.dealt == self.directory.roster_version
        }
        return {address: self._packet(self._pair(address, dealt)) for address in waiting}

    def receive(self, address: str, reply: Reply) -> None:
        step = self.step
        if step is None or address not in self.directory.waiting:
            return
        refused = dict(self.directory.refused)
        if isinstance(reply, Failure):
            refused[address] = reply.at(step)
            if reply.sender in self._party.plan.sites:
                self._change(claims={**self.directory.claims, address: reply.sender})
            if reply.cause is Cause.REFUSED:
                self.directory = self.directory.to_greet_again(address)
        else:
            try:
                self._accept(step, address, reply.signed(MOVES[step].reply, self._party.site_count))
                self.directory = self.directory.speaking(address, reply.protocol)
            except VerificationError as error:
                refused[address] = bad_reply(step, error)
        self._save(refused=refused, waiting=tuple(set(self.directory.waiting) - {address}))

    def advance(self) -> None:
        self._end_step()
        self._save()

    def _end_step(self) -> None:
        if (ended := self.step) is None:
            return
        late = dict.fromkeys(self.directory.waiting, NO_ANSWER.at(ended))
        self._change(refused={**self.directory.refused, **late})
        if ended is Step.HELLO:
            # A member that has just joined may have brought a list that revokes another.
            self._change(refused=self.directory.refused | self._drop_lapsed())
            if not self.directory.roster:
                self._make_roster()
        step = next(iter(following(ended)), None)
        self._change(step=step and step.value, waiting=self._whom_to_ask(step))

    def _whom_to_ask(self, step: Step | None) -> tuple[str, ...]:
        directory = self.directory
        if step is Step.ROSTER:
            return tuple(
                entry.address
                for entry in directory.sites.values()
                if entry.address in directory.connected
                and entry.address not in directory.refused
                and entry.dealt != directory.roster_version
            )
        return tuple(
            address
            for address, site in directory.ready.items()
            if step is Step.PAIR
            and directory.sites[site].paired != directory.halves_version
            and self._party.plan.partners(site, directory.sites)
        )

    def _drop_lapsed(self) -> dict[str, Reason]:
        """Take out whoever is revoked or about to expire, and give the reasons by address."""
        kept, reasons = {}, {}
        for site, entry in self.directory.sites.items():
            try:
                kept[site] = entry.replace(member=self._lasting(site, entry.member))
            except VerificationError as error:
                reasons[entry.address] = Reason(
                    f"it claims to be {site}, but {error}", Cause.INVALID
                )
        self._change(sites=kept, roster=b"" if reasons else self.directory.roster)
        return reasons

    def _lasting(self, site: str, member: Member) -> Member:
        member = member.checked(site, self._revocations)
        if not member.lasts(self._party.clock()):
            raise VerificationError("its token is about to expire")
        return member

    def _accept(self, step: Step, address: str, signed: Signed) -> None:
        site = self.directory.site_at(address)
        if step is Step.HELLO or site is None:
            self._accept_join(address, signed)
            return
        entry = self.directory.sites[site]
        key, sites = VerifyingKey(entry.member.key), self._party.site_count
        reply = MOVES[step].reply.verify(signed, key, site, self._scope, sites)
        if isinstance(reply, say.Halves):
            self._accept_halves(reply, key)
            entry = entry.replace(dealt=self.directory.roster_version)
            self._change(halves_version=self.directory.halves_version + 1)
        else:
            entry = entry.replace(paired=self.directory.halves_version)
        self._change(sites={**self.directory.sites, site: entry})

    def _accept_join(self, address: str, signed: Signed) -> None:
        site = say.Join.peek(signed, self._party.site_count).sender
        if site not in self._party.plan.members:
            raise VerificationError(f"it claims to be {site}, who is not in the plan")
        self._change(claims={**self.directory.claims, address: site})
        if (known := self.directory.site_at(address)) not in (None, site):
            raise VerificationError(f"it claims to be {site}, on the connection of {known}")
        if (site == REFEREE) != (address == REFEREE):
            raise VerificationError(f"it claims to be {site}, on a connection for another role")
        gate, now = self._party.gate, self._party.clock()
        try:
            join, identity = gate.identify(say.Join, signed, site, self._scope, now)
            if join.challenge != self._challenge(address):
                raise VerificationError("it answers another challenge")
            # A key that nobody can seal to would make every peer refuse the roster.
            seal(join.sealing_key, b"", b"")
            self._revocations.learn({self._party.plan.subject(site).organisation: join.revocations})
            if join.news:
                self._revocations.learn({RevocationList.trusted(join.news).organisation: join.news})
            member = self._lasting(site, Member.of(join, identity))
        except VerificationError as error:
            raise VerificationError(f"it claims to be {site}, but {error}") from None
        earlier = self.directory.sites.get(site)
        if earlier and earlier.address != address and earlier.address in self.directory.connected:
            raise VerificationError(f"{site} is already here, on another connection")
        if earlier and earlier.member.public_keys == member.public_keys:
            # Its keys are the same, so the roster stands, and so does a round that is under way.
            entry = earlier.replace(address=address, greeting=self._greeting)
            self._change(sites={**self.directory.sites, site: entry})
            return
        entry = Enrolled(member=member, address=address, greeting=self._greeting)
        signed.save(self._store, f"{RUN}/joins/{site}")
        self._change(sites={**self.directory.sites, site: entry}, roster=b"")

    def _accept_halves(self, reply: say.Halves, key: VerifyingKey) -> None:
        site, members = reply.sender, self.directory.sites
        if reply.halves.keys() != self._party.plan.partners(site, members):
            raise VerificationError("it does not hold one half for each peer")
        earlier = _DealtHalves.find(self._store, f"{RUN}/halves/{site}")
        halves = dict(earlier.halves) if earlier else {}
        keys = dict(earlier.keys) if earlier else {}
        for peer, signed in reply.halves.items():
            half = say.Half.verify(signed, key, site, self._scope, self._party.site_count)
            public_keys = {name: members[name].member.public_keys for name in (site, peer)}
            expected = derivations.pair_keys(self._scope.run, public_keys)
            if (half.recipient, half.keys) != (peer, expected):
                raise VerificationError(f"its half for {peer} is meant for another key")
            # A peer on the first release would refuse all its halves for one unknown field.
            if bool(self._party.plan.jury) != (half.juror_key is not None):
                raise VerificationError(f"its half for {peer} is not made for this plan's judge")
            # The first half is the one that the secret rests on, until any of the keys changes.
            if keys.get(peer) != expected:
                halves[peer], keys[peer] = signed, expected
        _DealtHalves(halves=halves, keys=keys).save(self._store, f"{RUN}/halves/{site}")

    def _hello(self, address: str) -> say.Hello:
        return say.Hello.said(
            self._scope,
            COORDINATOR,
            token=self._party.token,
            revocations=self._revocations.about(COORDINATOR).signed,
            plan=self._party.plan_digest,
            challenge=self._challenge(address),
        )

    def _make_roster(self) -> None:
        plan, version = self._party.plan, self.directory.roster_version + 1
        members = [name for name in plan.members if name in self.directory.sites]
        roster = say.Roster.said(
            self._scope,
            COORDINATOR,
            version=version,
            joins={name: signed_join(self._store, name) for name in members},
            revocations={
                name: self._revocations.newest(name).signed for name in plan.organisations
            },
        )
        roster.sign(self._party.key).save(self._store, _ROSTER)
        self._change(roster_version=version, roster=roster.digest)

    def _pair(self, address: str, dealt: dict[str, dict[str, Signed]]) -> say.Pair:
        site = self.directory.ready[address]
        halves = {peer: theirs[site] for peer, theirs in dealt.items() if site in theirs}
        return say.Pair.said(self._scope, COORDINATOR, roster=self.directory.roster, halves=halves)

    def _challenge(self, address: str) -> bytes:
        return derive(self.directory.challenge, "challenge", address)

    def _packet(self, request: Statement) -> Packet:
        return Packet(str(self.step), 0, request.sign(self._party.key).pack())

    def _change(self, **changes: object) -> None:
        self.directory = self.directory.replace(**changes)

    def _save(self, **changes: object) -> None:
        self._change(**changes)
        self.directory.write(self._store)
