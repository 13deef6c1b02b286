"""Masks: AES-256-CTR key streams, read as 32-bit words and added modulo 2³²."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

WORD = np.dtype("<i4")
CHUNK = 1 << 16  # words; a chunk and one mask's worth of key stream stay in the cache together

Words = NDArray[np.int32]

_BLOCK_BYTES = 16
_ZEROS = memoryview(bytes(CHUNK * WORD.itemsize))


def key_stream(seed: bytes, first_block: int = 0) -> CipherContext:
    # A seed has one use, so every stream counts from zero.
    return Cipher(algorithms.AES256(seed), modes.CTR(first_block.to_bytes(16))).encryptor()


@dataclass(frozen=True)
class Mask:
    """The key stream of one seed, and whether it is added or subtracted."""

    seed: bytes = field(repr=False)
    subtract: bool = False

    def __neg__(self) -> "Mask":
        return Mask(self.seed, not self.subtract)


class Masker:
    """Applies masks to a vector that is handed over in consecutive pieces."""

    def __init__(self, masks: Iterable[Mask], start: int = 0) -> None:
        """`start` is the word at which the first piece lies, and a multiple of CHUNK."""
        block = start * WORD.itemsize // _BLOCK_BYTES
        self._streams = [
            (key_stream(mask.seed, block), np.subtract if mask.subtract else np.add)
            for mask in masks
        ]
        self._buffer = bytearray(len(_ZEROS))
        self._words = np.frombuffer(self._buffer, WORD)

    def apply(self, words: Words) -> None:
        for start in range(0, len(words), CHUNK):
            chunk = words[start : start + CHUNK]
            for stream, combine in self._streams:
                stream.update_into(_ZEROS[: chunk.nbytes], self._buffer)
                combine(chunk, self._words[: len(chunk)], out=chunk)


def sum_of(masks: Iterable[Mask], size: int) -> Words:
    total, masker = np.empty(size, WORD), Masker(masks)
    for start in range(0, size, CHUNK):
        chunk = total[start : start + CHUNK]
        chunk.fill(0)  # a fresh page that is read before it is written faults twice
        masker.apply(chunk)
    return total


def in_blocks(chunks: Iterable[Words], size: int) -> Iterator[Words]:
    """Cut a vector anew, into blocks of that size. The last may be shorter."""
    rest = np.zeros(0, WORD)
    for chunk in chunks:
        rest = np.concatenate([rest, chunk])
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[size:]
    if len(rest):
        yield rest
