"""A store for a coordinator that never resumes, and so need not flush a round's state to disk."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from secagg.crypto.hashing import Bytes
from secagg.protocol.store import Buffer, Write, is_below
from secagg.storage.disk import DiskStore

MEMORY_BYTES = 2**27


class BufferedStore:
    """Keys below `buffered` are held in memory while they fit, and then on disk with no flush."""

    def __init__(self, lasting: DiskStore, buffered: tuple[str, ...]) -> None:
        self._lasting = lasting
        self._unflushed = DiskStore(lasting.root, durable=False)
        self._buffered = buffered
        self._held: dict[str, Bytes] = {}
        self._room = MEMORY_BYTES

    def get(self, key: str) -> Bytes | None:
        return self._held[key] if key in self._held else self._lasting.get(key)

    def put(self, key: str, value: Bytes) -> None:
        if disk := self._disk_for(key, len(value)):
            disk.put(key, value)
            self._release(key)
        else:
            self._release(key)
            self._held[key] = value
            self._room -= len(value)

    @contextmanager
    def writer(self, key: str, size: int) -> Iterator[Write]:
        if disk := self._disk_for(key, size):
            with disk.writer(key, size) as write:
                yield write
            self._release(key)
        else:
            buffer = Buffer(size)
            yield buffer.write
            self.put(key, buffer.value)

    def erase(self, key: str) -> None:
        for doomed in [each for each in self._held if is_below(each, key)]:
            self._release(doomed)
        self._lasting.erase(key)

    def lock(self) -> AbstractContextManager[Any]:
        return self._lasting.lock()

    def _disk_for(self, key: str, size: int) -> DiskStore | None:
        """Where a new value goes, unless it is held. One that is held hides any on disk."""
        if not any(is_below(key, each) for each in self._buffered):
            return self._lasting
        return self._unflushed if size > self._room else None

    def _release(self, key: str) -> None:
        self._room += len(self._held.pop(key, b""))
