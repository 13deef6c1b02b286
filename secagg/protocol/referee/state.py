"""What the referee has stored of the current round, and what every step needs to work with it."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from pydantic import Field

from secagg.crypto import ckks
from secagg.crypto.checksum import CHECKSUM_BYTES
from secagg.crypto.sealing import SealingKey
from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol.terms import RoundSetup
from secagg.protocol.turn import Answer, Turn
from secagg.protocol.wire import MAX_MEMORY, Record

STATE = "docket"
SUM = "sum"

Unsealed = dict[tuple[str, str], bytes]  # by what it is, and whose


@dataclass(frozen=True)
class Sealed:
    """Something that a site sealed to the referee, with the size that it must have inside."""

    what: str
    site: str
    context: bytes
    data: bytes
    size: int


class ExpectedSum(Record):
    """What the ciphertexts of the accepted sites must add up to."""

    context: bytes
    size: int
    checksums: bytes  # for each position, the sum of the accepted sites' own

    @property
    def ciphertexts(self) -> int:
        return len(self.checksums) // CHECKSUM_BYTES

    @property
    def bulk_bytes(self) -> int:
        return self.ciphertexts * ckks.ciphertext_bytes()


class BlameInputs(Record):
    """What the referee needs to check the sites' claims, should the check of the sum fail."""

    setup: RoundSetup = Field(alias="opening")
    transcript: bytes
    sketches: dict[str, bytes]  # of the accepted sites


class RefereeState(Record):
    """The latest round that the referee has heard of, and the filter's memory."""

    max_items: ClassVar[int] = MAX_MEMORY

    run: bytes
    round: int = 0
    memory: dict[str, float] = {}
    answers: dict[str, Answer] = {}
    secret_key: bytes = b""
    key: bytes = b""  # the digest of the statement that holds its public key
    expected: ExpectedSum | None = None
    blame: BlameInputs | None = Field(None, alias="case")
    open_request: bytes = Field(b"", alias="opening")  # the digest of the only one that counts


class RefereeRound(Turn[RefereeState]):
    """The referee in a round, as judging and the scheme both see it."""

    def save(self) -> None:
        self.state.save(self.store, STATE)

    def unseal(self, what: str, context: bytes, site: str, data: bytes) -> bytes | None:
        """Return what a site sealed to the referee, or None if it does not open."""
        try:
            return self._key.unseal(data, derivations.referee_binding(what, context, site))
        except VerificationError:
            return None

    @cached_property
    def _key(self) -> SealingKey:
        return SealingKey(self.session.sealing_key)
