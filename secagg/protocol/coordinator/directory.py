"""What the coordinator has stored of its run: its id, and who is behind each address."""

from collections.abc import Iterable
from typing import Self

from secagg.protocol.members import Member, new_run
from secagg.protocol.party import Party
from secagg.protocol.store import Store
from secagg.protocol.wire import Record

RUN = "run"
_DIRECTORY = f"{RUN}/directory"


class Enrolled(Record):
    member: Member
    address: str
    greeting: bytes  # the coordinator's credentials that it has seen
    dealt: int = 0  # the last roster for which it dealt halves
    paired: int = 0  # the last state of the halves that it acknowledged


class Directory(Record):
    run: bytes
    plan: bytes
    challenge: bytes = b""
    connected: tuple[str, ...] = ()
    sites: dict[str, Enrolled] = {}
    refused: dict[str, str] = {}  # by address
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

    def claimant(self, address: str) -> str | None:
        """The site that a refused node says it is, if nobody else is known as that site."""
        site = self.claims.get(address)
        return None if site in self.sites else site

    def absences(self, sites: Iterable[str]) -> dict[str, str]:
        return {
            site: "vanished: it is not connected"
            for site in sites
            if site not in self.sites or self.sites[site].address not in self.connected
        }

    def to_greet_again(self, address: str) -> Self:
        """A member that refuses may know of a revocation, or may have lost its state."""
        if (site := self.site_at(address)) is None:
            return self
        return self.replace(sites={**self.sites, site: self.sites[site].replace(greeting=b"")})

    def site_at(self, address: str) -> str | None:
        return next((site for site, entry in self.sites.items() if entry.address == address), None)


def start_run(party: Party, store: Store) -> bytes:
    previous = Directory.find(store, _DIRECTORY)
    run = new_run(party.clock(), previous.run if previous else None)
    store.erase(RUN)
    Directory(run=run, plan=party.plan_digest).write(store)
    return run
