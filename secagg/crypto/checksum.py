"""The checksum that tells the sum of all accepted ciphertexts from anything else.

It is linear, so sites' checksums add up to that of their sum. Each includes a fresh uniform pad,
encrypted in the same ciphertext. Only the site knows the pad, so a ciphertext that is left out,
repeated or moved changes the checksum in a way that nobody can make up for.
"""

import secrets
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from secagg.crypto.masks import Words, key_stream

PRIME = 2**61 - 1
CHECKSUM_BYTES = 8
PAD_SLOTS = 3
_PAD_BITS = 21  # in each slot, so that the pads of 1,024 sites still sum to less than 2³¹
_LIMB_BITS = 16  # of a coefficient, so that a block's products sum within int64

Block = NDArray[np.int64]


class Checksum:
    """For blocks of `slots` integers: values first, and then the pad."""

    def __init__(self, seed: bytes, slots: int) -> None:
        self._values = slots - PAD_SLOTS
        stream = key_stream(seed).update(bytes(8 * self._values))
        self._limbs = np.frombuffer(stream, "<u2").reshape(4, self._values).astype(np.int64)

    def __call__(self, block: Block) -> int:
        products = _join((self._limbs @ block[: self._values]).tolist(), _LIMB_BITS)
        return (products + _join(block[self._values :].tolist(), _PAD_BITS)) % PRIME

    def blocks(self, chunks: Iterable[Words]) -> Iterator[Block]:
        """Cut a vector into blocks, each with a fresh pad. Zeros fill up the last one."""
        rest = np.zeros(0, np.int64)
        for chunk in chunks:
            rest = np.concatenate([rest, chunk])
            while len(rest) >= self._values:
                yield _padded(rest[: self._values])
                rest = rest[self._values :]
        if len(rest):
            yield _padded(np.pad(rest, (0, self._values - len(rest))))


def _padded(values: Block) -> Block:
    pad = secrets.randbelow(PRIME)
    limbs = [(pad >> (_PAD_BITS * slot)) % 2**_PAD_BITS for slot in range(PAD_SLOTS)]
    return np.append(values, limbs)


def _join(limbs: list[int], bits: int) -> int:
    return sum(limb << (bits * place) for place, limb in enumerate(limbs))
