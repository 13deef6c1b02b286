"""One pass over a long vector, shared among the cores."""

import math
import os
import threading
from collections.abc import Callable

from secagg.crypto.masks import CHUNK
from secagg.tensors.layout import spans

_MOST_THREADS = 8  # beyond which memory is the limit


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
