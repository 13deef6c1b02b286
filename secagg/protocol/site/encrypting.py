"""A site's side of CKKS: it encrypts to the referee's key, and seals its checksums to it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from secagg.crypto import ckks
from secagg.crypto.checksum import Block, Checksum
from secagg.crypto.masks import Words
from secagg.crypto.sealing import seal
from secagg.protocol import derivations
from secagg.protocol.store import Write
from secagg.protocol.terms import Terms


@dataclass(frozen=True)
class Encrypting:
    terms: Terms
    site: str
    public_key: bytes
    referee_sealing_key: bytes

    @property
    def size(self) -> int:
        return self.terms.ciphertexts * ckks.ciphertext_bytes()

    def hide(self, chunks: Iterable[Words], write: Write) -> dict[str, object]:
        checksum = Checksum(derivations.checksum_seed(self.terms.context), ckks.SLOTS)
        checksums = []

        def blocks() -> Iterator[Block]:
            for block in checksum.blocks(chunks):
                checksums.append(checksum(block))
                yield block

        for ciphertext in ckks.encrypt(self.public_key, blocks()):
            write(ciphertext)
        binding = derivations.referee_binding("checksums", self.terms.context, self.site)
        packed = np.array(checksums, "<u8").tobytes()
        return {"checksums": seal(self.referee_sealing_key, packed, binding)}
