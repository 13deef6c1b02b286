"""Where a state machine keeps everything that it must not forget."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np

from secagg.crypto.hashing import Bytes, sha256

Write = Callable[[Bytes], object]


class Store(Protocol):
    """Values under keys such as `round/update`. A `put` is atomic, and durable when it returns."""

    def get(self, key: str) -> Bytes | None: ...

    def put(self, key: str, value: Bytes) -> None: ...

    def writer(self, key: str, size: int, *, durable: bool = True) -> AbstractContextManager[Write]:
        """Put a long value piece by piece. If the block raises, nothing is put.

        Unless it is `durable`, a power cut may lose the value or leave a wrong one.
        """

    def expecting(self, key: str, size: int) -> AbstractContextManager[None]:
        """Use the time that the block takes to make the next write of a long value quicker."""

    def erase(self, key: str) -> None:
        """Remove `key` and every key below it."""

    def lock(self) -> AbstractContextManager[Any]:
        """Keep out every other thread and process that uses this store."""


def put_unflushed(store: Store, key: str, value: Bytes) -> None:
    """The caller must flush a digest or a tag that shows whether a power cut has torn it."""
    with store.writer(key, len(value), durable=False) as write:
        write(value)


def intact(store: Store, key: str, digest: bytes) -> Bytes | None:
    """Return a value that was not flushed, if it still has that SHA-256."""
    value = store.get(key)
    return value if value is not None and sha256(value) == digest else None


def is_below(key: str, top: str) -> bool:
    return key == top or key.startswith(f"{top}/")


class Buffer:
    """A long value in memory. NumPy asks for huge pages, which fill faster than those of bytes."""

    def __init__(self, size: int) -> None:
        self._room = np.empty(size, np.uint8).data
        self._filled = 0

    def write(self, piece: Bytes) -> None:
        self._room[self._filled : self._filled + len(piece)] = piece
        self._filled += len(piece)

    @property
    def value(self) -> memoryview:
        return self._room[: self._filled]


class MemoryStore:
    """A store that lasts only as long as the process."""

    def __init__(self) -> None:
        self._values: dict[str, Bytes] = {}
        self._lock = threading.Lock()

    def get(self, key: str) -> Bytes | None:
        return self._values.get(key)

    def put(self, key: str, value: Bytes) -> None:
        self._values[key] = value

    @contextmanager
    def writer(self, key: str, size: int, *, durable: bool = True) -> Iterator[Write]:
        buffer = Buffer(size)
        yield buffer.write
        self._values[key] = buffer.value

    def expecting(self, key: str, size: int) -> AbstractContextManager[None]:
        return nullcontext()

    def erase(self, key: str) -> None:
        for doomed in [k for k in self._values if is_below(k, key)]:
            del self._values[doomed]

    def lock(self) -> AbstractContextManager[Any]:
        return self._lock
