"""The one decryption of a round, which gives the sum of the accepted sites or nothing."""

import numpy as np

from secagg.crypto import ckks
from secagg.crypto.checksum import PAD_SLOTS, Checksum
from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import WORD, Words
from secagg.protocol import derivations
from secagg.protocol.wire import Record


class Expected(Record):
    context: bytes
    size: int
    checksums: bytes  # for each position, the sum of the accepted sites' own

    @property
    def ciphertexts(self) -> int:
        return len(self.checksums) // 8


def open_sum(secret_key: bytes, expected: Expected, ciphertexts: Bytes) -> Words | None:
    ckks.check_ciphertexts(ciphertexts, expected.ciphertexts)
    checksum = Checksum(derivations.checksum_seed(expected.context), ckks.SLOTS)
    total = np.empty((expected.ciphertexts, ckks.SLOTS - PAD_SLOTS), WORD)
    checksums = np.frombuffer(expected.checksums, "<u8").tolist()
    sound = True
    # Every position is checked, since which one failed first would itself be an answer.
    for row, wanted, (block, on_grid) in zip(
        total, checksums, ckks.decrypt(secret_key, ciphertexts), strict=True
    ):
        sound &= on_grid & (checksum(block) == wanted)
        row[:] = block[:-PAD_SLOTS]
    return total.reshape(-1)[: expected.size] if sound else None
