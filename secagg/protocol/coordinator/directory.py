"""What the coordinator has stored of its run: its id, and who is behind each address."""

from collections.abc import Container, Iterable
from typing import ClassVar, Self

from secagg.protocol.party import Party
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.session import Member, new_run
from secagg.protocol.store import Store
from secagg.protocol.wire import PROTOCOL, Record

RUN = "run"
_DIRECTORY = f"{RUN}/directory"


class Enrolled(Record):
    """A verified member, its address, and how far it has come in enrolment."""

    member: Member
    address: str
    greeting: bytes  # the coordinator's credentials that it has seen
    dealt: int = 0  # the last roster for which it dealt halves
    paired: int = 0  # the last state of the halves that it acknowledged
    protocol: int = 1  # the version that it spoke when it last answered


class Directory(Record):
    """Who has enrolled in the run and at which address, and where enrolment stands."""

    latest_format: ClassVar[int] = 2  # in format 1 a reason is its text alone

    run: bytes
    plan: bytes
    challenge: bytes = b""
    connected: tuple[str, ...] = ()
    sites: dict[str, Enrolled] = {}
    refused: dict[str, Reason] = {}  # by address
    claims: dict[str, str] = {}  # the name that each gave, true or not
    roster_version: int = 0
    roster: bytes = b""  # its digest; empty while the roster is out of date
    halves_version: int = 1
    step: str | None = None
    waiting: tuple[str, ...] = ()

    @classmethod
    def read(cls, store: Store) -> Self:
        return cls.load(store, _DIRECTORY)

    def write(self, store: Store) -> None:
        self.save(store, _DIRECTORY)

    @property
    def ready(self) -> dict[str, str]:
        """The members that can take part in a round, by address."""
        return {
            entry.address: site
            for site, entry in self.sites.items()
            if entry.address in self.connected
            and entry.address not in self.refused
            and entry.dealt == self.roster_version
        }

    def serving(self, relays: Iterable[str]) -> tuple[str, ...]:
        return tuple(relay for relay in relays if relay in self.ready.values())

    def name_at(self, address: str) -> str:
        """Return the member at an address, or else whom it claims to be, if nobody else is."""
        claimed = self.claims.get(address)
        taken = claimed in self.sites and self.sites[claimed].address in self.connected
        unproven = None if taken else claimed
        return self.site_at(address) or unproven or f"node {address}"

    def absence_at(self, address: str) -> Reason | None:
        """Return why whoever is at an address cannot take part, if it cannot."""
        if address in self.ready:
            return None
        return self.refused.get(address, Reason("vanished", Cause.ABSENT))

    def absences(self, sites: Iterable[str]) -> dict[str, Reason]:
        return {
            site: Reason("vanished: it is not connected", Cause.ABSENT)
            for site in sites
            if site not in self.sites or self.sites[site].address not in self.connected
        }

    def to_greet_again(self, address: str) -> Self:
        """Have a member greeted anew: one that refuses may know of a revocation, or have reset."""
        if (site := self.site_at(address)) is None:
            return self
        return self.replace(sites={**self.sites, site: self.sites[site].replace(greeting=b"")})

    def speaking(self, address: str, protocol: int) -> Self:
        if (site := self.site_at(address)) is None:
            return self
        return self.replace(sites={**self.sites, site: self.sites[site].replace(protocol=protocol)})

    def outdated(self, members: Container[str]) -> list[str]:
        """Return those of them that are here, and speak an earlier version of the protocol."""
        here = (site for site in self.ready.values() if site in members)
        return [site for site in here if self.sites[site].protocol < PROTOCOL]

    def site_at(self, address: str) -> str | None:
        return next((site for site, entry in self.sites.items() if entry.address == address), None)


def start_run(party: Party, store: Store) -> bytes:
    previous = Directory.find(store, _DIRECTORY)
    run = new_run(party.clock(), previous.run if previous else None)
    store.erase(RUN)
    Directory(run=run, plan=party.plan_digest).write(store)
    return run
