"""The bytes of TPM evidence: our three messages, and the TPM 2.0 structures inside them.

Nothing here judges trust. A parser reads the one layout that we use and refuses every other, so
a stranger's bytes never choose an algorithm.
"""

from dataclasses import astuple, dataclass, field, fields
from enum import IntFlag
from typing import ClassVar, Self

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from secagg.crypto.hashing import sha256
from secagg.errors import VerificationError

MAX_MESSAGE_BYTES = 16_384  # the largest is an offer, whose certificates take 1 to 2 KB each
PCR_BYTES = 32

_SHA256 = b"\x00\x0b"
_NULL = b"\x00\x10"
_ECDSA = b"\x00\x18"
_ECC = b"\x00\x23"
_P256 = b"\x00\x03"
_GENERATED = b"\xffTCG"
_QUOTE = b"\x80\x18"
_CLOCK_AND_FIRMWARE_BYTES = 25


class Attribute(IntFlag):
    """The bits of TPMA_OBJECT that bear on what a key's signature proves."""

    FIXED_TPM = 1 << 1
    FIXED_PARENT = 1 << 4
    SENSITIVE_DATA_ORIGIN = 1 << 5
    RESTRICTED = 1 << 16
    DECRYPT = 1 << 17
    SIGN = 1 << 18


def sized(*parts: bytes) -> bytes:
    """Return each part as a TPM2B: two bytes of length, then the part."""
    return b"".join(len(part).to_bytes(2) + part for part in parts)


class _Reader:
    def __init__(self, data: bytes, what: str) -> None:
        self._rest = data
        self._what = what
        if len(data) > MAX_MESSAGE_BYTES:
            raise self._fault(f"is longer than {MAX_MESSAGE_BYTES} bytes")

    def take(self, count: int) -> bytes:
        if count > len(self._rest):
            raise self._fault("is cut short")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def sized(self) -> bytes:
        return self.take(self.number(2))

    def expect(self, wanted: bytes, otherwise: str) -> None:
        if self.take(len(wanted)) != wanted:
            raise self._fault(otherwise)

    def end(self) -> None:
        if self._rest:
            raise self._fault("has bytes left over")

    def _fault(self, fault: str) -> VerificationError:
        return VerificationError(f"its {self._what} {fault}")


@dataclass(frozen=True)
class _Message:
    """One of our three messages. Its bytes are its fields in order, each as a TPM2B."""

    NAME: ClassVar[str]  # what an error calls it

    @classmethod
    def parse(cls, data: bytes) -> Self:
        reader = _Reader(data, cls.NAME)
        parts = [reader.sized() for _ in fields(cls)]
        reader.end()
        return cls(*parts)

    def encode(self) -> bytes:
        return sized(*astuple(self))


@dataclass(frozen=True)
class Offer(_Message):
    """What a TPM shows before it is challenged."""

    NAME = "offer"
    certificate: bytes  # of the endorsement key, in DER; any intermediates follow it
    attestation_key: bytes  # TPMT_PUBLIC


@dataclass(frozen=True)
class Challenge(_Message):
    """What TPM2_MakeCredential returns."""

    NAME = "challenge"
    wrapped_credential: bytes
    encrypted_seed: bytes


@dataclass(frozen=True)
class Answer(_Message):
    """The attester's evidence."""

    NAME = "evidence"
    credential: bytes = field(repr=False)
    quote: bytes  # TPMS_ATTEST
    signature: bytes  # TPMT_SIGNATURE
    values: bytes  # of the quoted PCRs, lowest index first


@dataclass(frozen=True)
class AttestationKey:
    """The key with which a TPM signs its quotes."""

    name: bytes  # a hash of the whole public area, so it covers the attributes
    attributes: Attribute
    public: ec.EllipticCurvePublicKey

    @classmethod
    def parse(cls, area: bytes) -> Self:
        reader = _Reader(area, "attestation key")
        other_algorithm = "is not for ECDSA on P-256 with SHA-256"
        reader.expect(_ECC + _SHA256, other_algorithm)
        attributes = Attribute(reader.number(4))
        reader.sized()  # the policy says who may use the key, not what it signs
        reader.expect(_NULL + _ECDSA + _SHA256 + _P256 + _NULL, other_algorithm)
        x, y = int.from_bytes(reader.sized()), int.from_bytes(reader.sized())
        reader.end()
        try:
            public = ec.EllipticCurvePublicNumbers(x, y, ec.SECP256R1()).public_key()
        except ValueError:
            raise VerificationError("its attestation key is not a point on P-256") from None
        return cls(_SHA256 + sha256(area), attributes, public)


@dataclass(frozen=True)
class Template:
    """Where a maker's template for an RSA 2048 or P-256 endorsement key may differ."""

    attributes: int
    policy: bytes
    unique: tuple[bytes, ...]  # what is mixed into the key: a modulus, or a point's coordinates

    @classmethod
    def parse(cls, area: bytes, nonce: bytes | None) -> Self:
        reader = _Reader(area, "template for the endorsement key")
        is_ecc = reader.take(4).startswith(_ECC)
        attributes, policy = reader.number(4), reader.sized()
        reader.take(12 if is_ecc else 14)  # the algorithms, which the kind of key fixes
        unique = (reader.sized(), reader.sized()) if is_ecc else (reader.sized(),)
        if nonce is not None:
            unique = (nonce.ljust(32, b"\0"), bytes(32)) if is_ecc else (nonce.ljust(256, b"\0"),)
        return cls(attributes, policy, unique)


@dataclass(frozen=True)
class Quote:
    """A TPM's signed report of its PCRs."""

    qualifying_data: bytes
    pcrs: tuple[int, ...]  # in the order in which they were hashed
    digest: bytes

    @classmethod
    def parse(cls, data: bytes) -> Self:
        reader = _Reader(data, "quote")
        # A restricted key signs whatever its user likes, unless that starts with this number.
        reader.expect(_GENERATED, "was not generated by a TPM")
        reader.expect(_QUOTE, "is another type of statement")
        reader.sized()  # the signer, which the signature already proves
        qualifying_data = reader.sized()
        reader.take(_CLOCK_AND_FIRMWARE_BYTES)
        # With several selections the attester would choose the order in which values are hashed.
        reader.expect((1).to_bytes(4) + _SHA256, "is not of the SHA-256 bank alone")
        bitmap = int.from_bytes(reader.take(reader.number(1)), "little")
        digest = reader.sized()
        reader.end()
        pcrs = tuple(pcr for pcr in range(bitmap.bit_length()) if bitmap >> pcr & 1)
        return cls(qualifying_data, pcrs, digest)


def der_signature(signature: bytes) -> bytes:
    reader = _Reader(signature, "quote's signature")
    reader.expect(_ECDSA + _SHA256, "is not ECDSA with SHA-256")
    r, s = int.from_bytes(reader.sized()), int.from_bytes(reader.sized())
    reader.end()
    return encode_dss_signature(r, s)


def split_values(pcrs: tuple[int, ...], values: bytes) -> dict[int, bytes]:
    reader = _Reader(values, "list of PCR values")
    split = {pcr: reader.take(PCR_BYTES) for pcr in pcrs}
    reader.end()
    return split
