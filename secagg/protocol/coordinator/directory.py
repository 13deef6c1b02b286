"""What the coordinator has stored of its run: its id, and who is behind each address."""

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
    challenge: bytes = b""
    connected: tuple[str, ...] = ()
    sites: dict[str, Enrolled] = {}
    refused: dict[str, str] = {}  # by address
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

    def site_at(self, address: str) -> str | None:
        return next((site for site, entry in self.sites.items() if entry.address == address), None)


def current_run(store: Store) -> bytes | None:
    directory = Directory.find(store, _DIRECTORY)
    return directory.run if directory else None


def start_run(party: Party, store: Store) -> bytes:
    run = new_run(party.clock(), current_run(store))
    store.erase(RUN)
    Directory(run=run).write(store)
    return run
