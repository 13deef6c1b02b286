"""A limit on how often, and how many at once, each caller of a service may ask."""

import threading
import time
from collections import Counter


class RateLimit:
    """Allows `each` requests a minute from a caller, `in_all` from everyone, and `at_once`."""

    def __init__(self, each: int, in_all: int, at_once: int) -> None:
        self._each, self._in_all, self._at_once = each, in_all, at_once
        self._lock = threading.Lock()
        self._since = time.monotonic()
        self._counts: Counter[str] = Counter()
        self._open: Counter[str] = Counter()

    def allows(self, caller: str) -> bool:
        """Count a request if it may go ahead. Each that does needs a `release`."""
        with self._lock:
            if time.monotonic() > self._since + 60:
                self._since, self._counts = time.monotonic(), Counter()
            if self._counts[caller] >= self._each or self._counts.total() >= self._in_all:
                return False
            if self._open[caller] >= self._at_once:
                return False
            self._counts[caller] += 1
            self._open[caller] += 1
            return True

    def release(self, caller: str) -> None:
        with self._lock:
            self._open -= Counter([caller])
