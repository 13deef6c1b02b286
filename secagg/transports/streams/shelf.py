"""Streams on disk: those that a party offers or has fetched, and those that it is being sent.

Nothing here is flushed. Every stream is verified against a signed digest before it is used.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from secagg.crypto.hashing import Bytes
from secagg.protocol.wire import BySite, Count, Record
from secagg.storage.disk import PRIVATE_FILE, DiskStore, make_private_folder
from secagg.storage.party_folder import STATE

_ALLOWANCE = "allowance"
_MODELS = "models"
_RECEIVED = "received"


class Allowance(Record):
    """The bytes of bulk that each party may send in the step that is under way."""

    streamed: BySite[Count] = {}
    relayed: BySite[Count] = {}  # to a relay
    inside: BySite[Count] = {}  # Flower's message, from a site of the first release


class Shelf:
    """A party's streams. At the coordinator, its port and its run both use this folder."""

    def __init__(self, folder: Path) -> None:
        self._store = DiskStore(folder / STATE / "streams", durable=False)

    @property
    def allowance(self) -> Allowance:
        return Allowance.find(self._store, _ALLOWANCE) or Allowance()

    def allow(self, allowance: Allowance) -> None:
        """Begin a step. What was sent in the last one goes."""
        if allowance != self.allowance:
            allowance.save(self._store, _ALLOWANCE)
        self.forget()

    def clear(self) -> None:
        self.allow(Allowance())
        self._store.erase(_MODELS)

    def path_of(self, name: bytes) -> Path:
        """Return where a stream is once it is whole."""
        return self._store.root / _MODELS / name.hex()

    def offer(self, name: bytes, pieces: Iterable[Bytes]) -> None:
        if not self.path_of(name).exists():
            with self._store.writer(f"{_MODELS}/{name.hex()}", 0) as write:
                for piece in pieces:
                    write(piece)

    def get(self, name: bytes) -> Bytes | None:
        return self._store.get(f"{_MODELS}/{name.hex()}")

    def keep_only(self, names: Collection[bytes], *, newest: int = 0) -> None:
        """Erase the other whole streams, but for so many of the newest."""
        others = set(self.path_of(b"").glob("[0-9a-f]*")) - set(map(self.path_of, names))
        for path in sorted(others, key=os.path.getmtime, reverse=True)[newest:]:
            path.unlink()

    def held(self, party: str, name: bytes, size: int) -> int | None:
        """Return how much of a party's stream has come, or None if it has not begun."""
        with suppress(FileNotFoundError):
            return (self._store.root / _received(party, name, size)).stat().st_size
        return None

    def begin(self, party: str, name: bytes, size: int) -> None:
        """A party has one stream at a time, so any other goes."""
        self.forget(party)
        path = self._store.root / _received(party, name, size)
        make_private_folder(path.parent, durable=False)
        path.touch(PRIVATE_FILE)

    def add(self, party: str, name: bytes, size: int, piece: bytes) -> None:
        """The file is not kept open, or a stalled request would keep an erased one on the disk."""
        with (self._store.root / _received(party, name, size)).open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(piece)

    def received(self, party: str, name: bytes, size: int) -> Bytes | None:
        """Return a party's stream if all of it has come. It can then no longer change."""
        data = self._store.get(_received(party, name, size))
        return data if data is not None and len(data) == size else None

    def forget(self, party: str = "*") -> None:
        """The folders stay, since the port may be putting a file into one."""
        for path in self._store.root.glob(f"{_RECEIVED}/{party}/*"):
            path.unlink(missing_ok=True)


def _received(party: str, name: bytes, size: int) -> str:
    return f"{_RECEIVED}/{party}/{name.hex()}-{size}"
