"""Values of 16 bits, two to a word. A word is low + 2¹⁶·high, so sums of words add both halves."""

from collections.abc import Iterable, Iterator

import numpy as np

from secagg.crypto.masks import CHUNK, WORD, Words, key_stream
from secagg.tensors.layout import Array, spans

ROOM = 2.0**15 - 1


def packed(pieces: Iterable[tuple[Array, float]], seed: bytes) -> Iterator[Words]:
    """Yield the scaled values, two to a word. Each rounds up with the chance of its fraction."""
    dither, left = key_stream(seed), np.empty(0, WORD)
    for values, factor in pieces:
        for span in spans(len(values), CHUNK):
            scaled = np.multiply(values[span], factor, dtype=np.float64)
            scaled += (np.frombuffer(dither.update(bytes(2 * len(scaled))), "<u2") + 0.5) / 2**16
            halves = np.concatenate([left, np.floor(scaled).astype(WORD)])
            even = len(halves) - len(halves) % 2
            left = halves[even:]
            yield halves[:even:2] + (halves[1:even:2] << 16)
    yield left.copy()


def unpacked(total: Words, count: int) -> Words:
    """Return a word for each value, given that the first `count` lie two to a word."""
    used = (count + 1) // 2
    values = np.empty(len(total) - used + count, WORD)
    low = total[:used].astype(np.int16)
    values[:count:2], values[1:count:2] = low, ((total[:used] - low) >> 16)[: count // 2]
    values[count:] = total[used:]
    return values
