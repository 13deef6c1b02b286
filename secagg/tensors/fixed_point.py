"""Real values as 32-bit words. Scales are powers of two, so scaling itself loses nothing."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from secagg import compiled
from secagg.crypto.masks import CHUNK, WORD, Words
from secagg.tensors.layout import Array
from secagg.tensors.pages import read_once

_COMPILED_TYPES = (np.dtype(np.float32), np.dtype(np.float64))


def fit_scale(total: float, room: float) -> float:
    """The largest power of two that keeps `total` times it below `room`."""
    return 2.0 ** -math.frexp(total / room)[1] if total else 1.0


def encode(pieces: Iterable[tuple[Array, float]]) -> Iterator[Words]:
    """Multiply each flat piece by its factor and round, CHUNK words at a time.

    The results must fit in 32 bits. Every chunk is the same buffer: use it before the next.
    """
    words = np.empty(CHUNK, WORD)
    filled = 0
    for values, factor in pieces:
        while len(values):
            count = min(len(values), CHUNK - filled)
            _scale(values[:count], factor, words[filled : filled + count])
            values, filled = values[count:], filled + count
            if filled == CHUNK:
                yield words
                filled = 0
    if filled:
        yield words[:filled]


def _scale(values: Array, factor: float, out: Words) -> None:
    if compiled.tensors and values.dtype in _COMPILED_TYPES:
        compiled.tensors.scale(np.ascontiguousarray(values), factor, out)
    else:
        scaled = np.multiply(values, factor, dtype=np.float64)
        out[:] = np.rint(scaled, out=scaled)


def decode(words: Words, divisor: float, dtype: DTypeLike) -> Array:
    values = np.empty(len(words), dtype)
    with np.errstate(over="ignore"):
        for span in read_once(words):
            values[span] = words[span] / divisor
    return values
