"""Hybrid signatures: Ed25519 and ML-DSA-65, both required."""

import secrets
from functools import cached_property, lru_cache

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA65PrivateKey, MLDSA65PublicKey

from secagg.crypto.hashing import digest, frame
from secagg.errors import VerificationError

_ED25519_KEY_BYTES = 32
_ED25519_SIGNATURE_BYTES = 64
_REMEMBERED_BYTES = 16_384
PRIVATE_KEY_BYTES = _ED25519_KEY_BYTES + 32
PUBLIC_KEY_BYTES = _ED25519_KEY_BYTES + 1952
SIGNATURE_BYTES = _ED25519_SIGNATURE_BYTES + 3309


def fingerprint(public_key: bytes) -> str:
    return digest("fingerprint", public_key).hex()


class VerifyingKey:
    """A public key. A signature verifies only if both of its halves do."""

    def __init__(self, raw: bytes) -> None:
        if len(raw) != PUBLIC_KEY_BYTES:
            raise VerificationError(f"a public key has {len(raw)} bytes, not {PUBLIC_KEY_BYTES}")
        self.raw = raw

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.raw)

    @cached_property
    def ed25519(self) -> Ed25519PublicKey:
        return Ed25519PublicKey.from_public_bytes(self.raw[:_ED25519_KEY_BYTES])

    @cached_property
    def mldsa(self) -> MLDSA65PublicKey:
        return MLDSA65PublicKey.from_public_bytes(self.raw[_ED25519_KEY_BYTES:])

    def verify(self, signature: bytes, label: str, data: bytes) -> None:
        check = verify_once if len(data) <= _REMEMBERED_BYTES else _verify
        check(self.raw, signature, frame(label, data))


def _verify(public: bytes, signature: bytes, message: bytes) -> None:
    key = VerifyingKey(public)
    try:
        key.ed25519.verify(signature[:_ED25519_SIGNATURE_BYTES], message)
        key.mldsa.verify(signature[_ED25519_SIGNATURE_BYTES:], message)
    except InvalidSignature:
        raise VerificationError("its signature does not verify") from None


# Sites that share a process all verify the same statements. A failure is never remembered.
verify_once = lru_cache(maxsize=512)(_verify)


class SigningKey:
    """A private key, which signs with both Ed25519 and ML-DSA-65."""

    def __init__(self, raw: bytes) -> None:
        if len(raw) != PRIVATE_KEY_BYTES:
            raise VerificationError(f"a private key has {len(raw)} bytes, not {PRIVATE_KEY_BYTES}")
        self.raw = raw
        self.ed25519 = Ed25519PrivateKey.from_private_bytes(raw[:_ED25519_KEY_BYTES])
        self.mldsa = MLDSA65PrivateKey.from_seed_bytes(raw[_ED25519_KEY_BYTES:])

    @classmethod
    def generate(cls) -> "SigningKey":
        return cls(secrets.token_bytes(PRIVATE_KEY_BYTES))

    @cached_property
    def public(self) -> VerifyingKey:
        halves = (self.ed25519.public_key(), self.mldsa.public_key())
        return VerifyingKey(b"".join(half.public_bytes_raw() for half in halves))

    def sign(self, label: str, data: bytes) -> bytes:
        message = frame(label, data)
        return self.ed25519.sign(message) + self.mldsa.sign(message)
