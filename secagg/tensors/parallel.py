"""Passes over a long vector in threads: shared among the cores, or made ahead of their use."""

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from secagg.crypto.masks import CHUNK, WORD
from secagg.tensors.layout import spans
from secagg.tensors.pages import LARGE_BYTES

_MOST_THREADS = 8  # beyond which memory is the limit
_FEWEST_AHEAD = 2**19  # values; a pass over fewer is too quick to be worth a thread
# A smaller model's work takes next to no time. A larger one's would crowd out its training.
_DURING_TRAINING = range(2**21, LARGE_BYTES // WORD.itemsize)
_BRIEF_TRAINING = 0.2  # seconds; a thread would cost more than it can gain in that time

_Result = TypeVar("_Result")


def in_parts(size: int, act: Callable[[slice], None]) -> None:
    """Call `act` on parts of a range, in threads. Each part begins at a multiple of CHUNK."""
    cores = min(os.cpu_count() or 1, _MOST_THREADS)
    first, *others = spans(size, math.ceil(size / cores / CHUNK) * CHUNK)
    errors: list[Exception] = []

    def guarded(part: slice) -> None:
        try:
            act(part)
        except Exception as error:
            errors.append(error)

    # Not an executor, which takes no work once the main thread has returned.
    threads = [threading.Thread(target=guarded, args=(part,)) for part in others]
    for thread in threads:
        thread.start()
    guarded(first)
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def suits_training(size: int) -> bool:
    return size in _DURING_TRAINING


class Ahead(Generic[_Result]):
    """Work with no side effects, which a thread may do while its owner trains or waits."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._work = work
        self._thread: threading.Timer | None = None
        self._finished: list[_Result] = []

    def begin(self, size: int, delay: float = 0) -> None:
        """`size` is the number of values that the work goes over."""
        if size >= _FEWEST_AHEAD and self._thread is None:
            # It must not refer to `self`, or a result that nobody takes would stay in a cycle.
            thread = threading.Timer(delay, _attempt, (self._work, self._finished))
            thread.daemon = True
            with suppress(RuntimeError):  # the system allows no more threads
                thread.start()
                self._thread = thread

    def begin_with_training(self, size: int) -> None:
        self.begin(size, _BRIEF_TRAINING)

    def made(self) -> _Result | None:
        """Wait for the thread's result, and give it away. Work that has not begun is called off."""
        if self._thread:
            self._thread.cancel()
            self._thread.join()
        return self._finished.pop() if self._finished else None

    def take(self) -> _Result:
        return self._work() if (result := self.made()) is None else result


def _attempt(work: Callable[[], _Result], finished: list[_Result]) -> None:
    with suppress(Exception):  # the owner then does the work, and meets the error itself
        finished.append(work())
