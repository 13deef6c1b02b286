"""Encryption of small messages: HPKE to a public key, and AES-GCM under a shared one."""

import secrets
from functools import cached_property
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import key_stream
from secagg.errors import VerificationError

_MLKEM_SEED_BYTES = 64
_MLKEM_PUBLIC_BYTES = 1184
_NONCE_BYTES = 12
_MOST_AT_ONCE = 2**30  # bytes, since OpenSSL counts them in an int
PRIVATE_KEY_BYTES = _MLKEM_SEED_BYTES + 32
PUBLIC_KEY_BYTES = _MLKEM_PUBLIC_BYTES + 32
SEAL_OVERHEAD = 1136
ENCRYPT_OVERHEAD = _NONCE_BYTES + 16

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class SealingKey:
    """The private key that opens what was sealed to `public`."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw
        self._mlkem = MLKEM768PrivateKey.from_seed_bytes(raw[:_MLKEM_SEED_BYTES])
        self._x25519 = X25519PrivateKey.from_private_bytes(raw[_MLKEM_SEED_BYTES:])
        self._key = hpke.MLKEM768X25519PrivateKey(self._mlkem, self._x25519)

    @cached_property
    def public(self) -> bytes:
        halves = self._mlkem.public_key(), self._x25519.public_key()
        return b"".join(half.public_bytes_raw() for half in halves)

    @classmethod
    def generate(cls) -> "SealingKey":
        return cls(secrets.token_bytes(PRIVATE_KEY_BYTES))

    @classmethod
    def from_seed(cls, seed: bytes) -> "SealingKey":
        return cls(key_stream(seed).update(bytes(PRIVATE_KEY_BYTES)))

    def unseal(self, sealed: bytes, binding: bytes) -> bytes:
        try:
            return _SUITE.decrypt(sealed, self._key, info=binding)
        except (InvalidTag, ValueError):
            raise VerificationError("it does not decrypt") from None


def seal(public: bytes, plain: bytes, binding: bytes) -> bytes:
    try:
        key = hpke.MLKEM768X25519PublicKey(
            MLKEM768PublicKey.from_public_bytes(public[:_MLKEM_PUBLIC_BYTES]),
            X25519PublicKey.from_public_bytes(public[_MLKEM_PUBLIC_BYTES:]),
        )
        return _SUITE.encrypt(plain, key, info=binding)
    except ValueError:
        raise VerificationError("its sealing key is not valid") from None


def encrypt(key: bytes, plain: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, plain, None)


def decrypt(key: bytes, sealed: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        raise VerificationError("it does not decrypt") from None


class Gmac:
    """A tag on one long value, under a key that has no other use. It is far quicker than a hash."""

    def __init__(self, key: bytes) -> None:
        self._state = Cipher(algorithms.AES256(key), modes.GCM(bytes(_NONCE_BYTES))).encryptor()

    def update(self, piece: Bytes) -> Self:
        for start in range(0, len(piece), _MOST_AT_ONCE):
            self._state.authenticate_additional_data(piece[start : start + _MOST_AT_ONCE])
        return self

    def tag(self) -> bytes:
        self._state.finalize()
        return self._state.tag
