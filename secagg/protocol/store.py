"""Where a state machine keeps everything that it must not forget."""

import threading
from contextlib import AbstractContextManager
from typing import Any, Protocol

from secagg.crypto.hashing import Bytes


class Store(Protocol):
    """Values under keys such as `round/update`. A `put` is atomic, and durable when it returns."""

    def get(self, key: str) -> Bytes | None: ...

    def put(self, key: str, value: Bytes) -> None: ...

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

    def erase(self, key: str) -> None:
        for doomed in [k for k in self._values if k == key or k.startswith(f"{key}/")]:
            del self._values[doomed]

    def lock(self) -> AbstractContextManager[Any]:
        return self._lock
