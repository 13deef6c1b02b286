"""Where a state machine keeps everything that it must not forget."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import numpy as np

from secagg.crypto.hashing import Bytes

Write = Callable[[Bytes], object]


class Store(Protocol):
    """Values under keys such as `round/update`. A `put` is atomic, and durable when it returns."""

    def get(self, key: str) -> Bytes | None: ...

    def put(self, key: str, value: Bytes) -> None: ...

    def writer(self, key: str, size: int) -> AbstractContextManager[Write]:
        """Put a long value piece by piece. If the block raises, nothing is put."""

    def erase(self, key: str) -> None:
        """Remove `key` and every key below it."""

    def lock(self) -> AbstractContextManager[Any]:
        """Keep out every other thread and process that uses this store."""


class MemoryStore:
    def __init__(self) -> None:
        self._values: dict[str, Bytes] = {}
        self._lock = threading.Lock()

    def get(self, key: str) -> Bytes | None:
        return self._values.get(key)

    def put(self, key: str, value: Bytes) -> None:
        self._values[key] = value

    @contextmanager
    def writer(self, key: str, size: int) -> Iterator[Write]:
        value = np.empty(size, np.uint8).data
        filled = 0

        def write(piece: Bytes) -> None:
            nonlocal filled
            value[filled : filled + len(piece)] = piece
            filled += len(piece)

        yield write
        self._values[key] = value[:filled]

    def erase(self, key: str) -> None:
        for doomed in [k for k in self._values if k == key or k.startswith(f"{key}/")]:
            del self._values[doomed]

    def lock(self) -> AbstractContextManager[Any]:
        return self._lock
