"""The checksum that tells the referee the accepted sum, and the tag that tells the coordinator.

Checksums are linear, so sites' add up to that of their sum. Each includes a fresh uniform pad,
encrypted in the same ciphertext. Only the site knows the pad, so a ciphertext that is left out,
repeated or moved changes the checksum in a way that nobody can make up for.
"""

import secrets
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from secagg.crypto.masks import Words, in_blocks, key_stream

PRIME = 2**61 - 1
CHECKSUM_BYTES = 8
PAD_SLOTS = 3
_PAD_BITS = 21  # in each slot, so that the pads of 1,024 sites still sum to less than 2³¹
_LIMB_BITS = 16  # of a coefficient, so that a block's products sum within int64
_MOST_PRODUCTS = 2**15  # that sum within int64

Block = NDArray[np.int64]


class Checksum:
    """For blocks of `slots` integers: values first, and then the pad."""

    def __init__(self, seed: bytes, slots: int) -> None:
        self._values = slots - PAD_SLOTS
        stream = key_stream(seed).update(bytes(8 * self._values))
        self._limbs = np.frombuffer(stream, "<u2").reshape(4, self._values).astype(np.int64)

    def __call__(self, block: Block) -> int:
        products = _join((self._limbs @ block[: self._values]).tolist(), _LIMB_BITS)
        return (products + pad_in(block[self._values :])) % PRIME

    def blocks(self, chunks: Iterable[Words]) -> Iterator[Block]:
        """Cut a vector into blocks, each with a fresh pad. Zeros fill up the last one."""
        for values in in_blocks(chunks, self._values):
            zeros = np.zeros(self._values - len(values), np.int64)
            yield np.concatenate([values, zeros, _fresh_pad()])


class Tag:
    """The inner product of a vector with one that the referee does not know, plus a pad.

    The pad hides the product. It is encrypted after the vector, so only the pads' sum is opened.
    """

    def __init__(self, seed: bytes) -> None:
        self._stream, self.value = key_stream(seed), 0

    def add(self, values: Words) -> None:
        """Take in the vector's next values."""
        for start in range(0, len(values), _MOST_PRODUCTS):
            part = values[start : start + _MOST_PRODUCTS].astype(np.int64)
            limbs = np.frombuffer(self._stream.update(bytes(8 * len(part))), "<u2").reshape(-1, 4)
            products = [int(part @ limb.astype(np.int64)) for limb in limbs.T]
            self.value = (self.value + _join(products, _LIMB_BITS)) % PRIME

    def padded(self, chunks: Iterable[Words]) -> Iterator[Words]:
        """Pass a vector on, and then a fresh pad. After that, `value` is its tag."""
        for chunk in chunks:
            self.add(chunk)
            yield chunk
        pad = _fresh_pad()
        self.value = (self.value + pad_in(pad)) % PRIME
        yield pad


def pad_in(slots: Block | Words) -> int:
    """Return the pad, or the sum of pads, that those slots hold. Unreduced, it would leak."""
    return _join(slots.tolist(), _PAD_BITS) % PRIME


def _fresh_pad() -> Words:
    pad = secrets.randbelow(PRIME)
    return np.array([(pad >> (_PAD_BITS * n)) % 2**_PAD_BITS for n in range(PAD_SLOTS)], np.int32)


def _join(limbs: list[int], bits: int) -> int:
    return sum(limb << (bits * place) for place, limb in enumerate(limbs))
