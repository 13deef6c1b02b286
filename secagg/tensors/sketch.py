"""The sketch: a random linear map S from any number of words down to 512 integers.

The vector is cut into blocks of 64. In each of 8 repetitions every block is rotated by its own
random shift, multiplied by random entries, and added into 64 buckets. S is drawn from a key stream
as the vector goes by, and is never held whole.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from secagg import compiled
from secagg.crypto.masks import CHUNK, WORD, Words, key_stream
from secagg.tensors.layout import spans

BUCKETS = 64
REPETITIONS = 8
# Entries of ±1 miss an error of 2³¹ on an even number of coordinates, modulo 2³². So in the last
# repetitions half the entries are zero, and those repetitions count double in a length.
TERNARY_REPETITIONS = 2
SIZE = REPETITIONS * BUCKETS
BYTES = 8 * SIZE

Sketch = NDArray[np.int64]

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.int32)
_SIGNS = 1 - 2 * _BITS  # a byte is eight entries of ±1
_TERNARY = _BITS[:, :4] - _BITS[:, 4:]  # or four of −1, 0, 0, +1
_TABLES = [_SIGNS] * (REPETITIONS - TERNARY_REPETITIONS) + [_TERNARY] * TERNARY_REPETITIONS
_DRAWN_PER_BLOCK = sum(1 + BUCKETS // table.shape[1] for table in _TABLES)  # a shift, and entries
_COUNTS = np.repeat([2 if table is _TERNARY else 1 for table in _TABLES], BUCKETS)
_GAINS = _COUNTS / REPETITIONS
COUNTED = np.repeat(np.arange(SIZE), _COUNTS)  # each place, as often as it counts in a length


def chunks_of(words: Words) -> Iterator[Words]:
    return (words[span] for span in spans(len(words), CHUNK))


def sketch(seed: bytes, chunks: Iterable[Words], group: int = 0) -> Sketch:
    """S·x, exactly, for a vector given in chunks of CHUNK words and a last, shorter one.

    Each group of tensors has a map of its own, from a far part of the seed's key stream.
    """
    stream = key_stream(seed, group << 64)
    add = _add_compiled if compiled.tensors else _NumpySketcher().add
    total = np.zeros((REPETITIONS, BUCKETS), np.int64)
    for chunk in chunks:
        if remainder := -len(chunk) % BUCKETS:
            chunk = np.pad(chunk, (0, remainder))
        add(total, chunk, stream.update(bytes(len(chunk) // BUCKETS * _DRAWN_PER_BLOCK)))
    return total.reshape(SIZE)


def _add_compiled(total: Sketch, chunk: Words, drawn: bytes) -> None:
    sums = np.empty(total.shape)
    compiled.tensors.sketch(np.ascontiguousarray(chunk, WORD), drawn, sums)
    total += sums.astype(np.int64)


class _NumpySketcher:
    def __init__(self) -> None:
        # Each block lies twice in a row, so that a rotation is one contiguous copy.
        self._doubled = np.empty((CHUNK // BUCKETS, 2, BUCKETS), np.int32)
        starts = self._doubled.size - BUCKETS + 1
        self._windows = np.ndarray(starts, f"V{BUCKETS * 4}", self._doubled, strides=(4,))
        self._entries = np.empty(CHUNK, np.int32)

    def add(self, total: Sketch, chunk: Words, drawn: bytes) -> None:
        blocks, entries = len(chunk) // BUCKETS, self._entries[: len(chunk)]
        self._doubled[:blocks] = chunk.reshape(blocks, 1, BUCKETS)
        starts, rest = np.arange(blocks) * 2 * BUCKETS, np.frombuffer(drawn, np.uint8)
        # int32 is much faster, and is exact unless a bucket could pass 2³¹ within this chunk.
        overflows = blocks * max(int(chunk.max()), -int(chunk.min())) >= 2**31
        for row, table in zip(total, _TABLES, strict=True):
            width = table.shape[1]
            used = blocks + len(chunk) // width
            shifts, picks, rest = rest[:blocks], rest[blocks:used], rest[used:]
            rotated = self._windows[starts + shifts % BUCKETS].view(np.int32)
            table.take(picks, axis=0, out=entries.reshape(-1, width), mode="clip")
            row += np.einsum(
                "ij,ij->j",
                rotated.reshape(blocks, BUCKETS),
                entries.reshape(blocks, BUCKETS),
                dtype=np.int64 if overflows else np.int32,
            )


def of_group(sketches: Sketch, group: int) -> Sketch:
    return sketches[group * SIZE : (group + 1) * SIZE]


def to_bytes(sketch: Sketch) -> bytes:
    return sketch.astype("<i8").tobytes()


def from_bytes(data: bytes) -> Sketch:
    return np.frombuffer(data, "<i8")


def inner_products(sketches: NDArray[np.float64]) -> NDArray[np.float64]:
    """Unbiased estimates of the inner products between the vectors that the rows sketch."""
    return np.asarray((sketches * _GAINS) @ sketches.T)


def counted_square(sketch: Sketch) -> int:
    """Return exactly REPETITIONS times the square of `length`."""
    return sum(value * value for value in sketch[COUNTED].tolist())


def length(sketch: Sketch) -> float:
    return float(np.sqrt(_GAINS @ np.square(sketch, dtype=np.float64)))
