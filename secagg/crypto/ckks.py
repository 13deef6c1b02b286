"""CKKS on SEAL, as an exact sum of integers: encrypt, add, decrypt and round.

One set of parameters serves every plan. A sum stays within 32 bits and has at most 1,024 terms, so
its noise stays far below a half, and there is nothing for a user to choose.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi as seal

from secagg.crypto.hashing import Bytes
from secagg.crypto.seal_port import context_of, open_port, prime_of
from secagg.errors import VerificationError

DEGREE = 4096
SLOTS = DEGREE  # half as many complex slots, with two values in each
PRIME_BITS = 60
# Under the prime lie a sign, 31 bits of value, and two bits of room for the encoding.
SCALE = 2.0 ** (PRIME_BITS - 1 - 31 - 2)
GRID_TOLERANCE = 0.25

_COEFFICIENT_BYTES = 2 * DEGREE * 8
_PRIME = prime_of(DEGREE, PRIME_BITS)


def _context() -> Any:
    return context_of(DEGREE, PRIME_BITS)


def generate_keys() -> tuple[bytes, bytes]:
    """A secret key and its public key."""
    generator, public = seal.KeyGenerator(_context()), seal.PublicKey()
    generator.create_public_key(public)
    with open_port(_context()) as port:
        return port.save(generator.secret_key()), port.save(public)


@cache
def _headers() -> tuple[bytes, bytes]:
    """What comes before the coefficients in every public key, and in every ciphertext."""
    public = generate_keys()[1]
    (ciphertext,) = _encrypt(public, [np.zeros(SLOTS, np.int64)])
    return public[:-_COEFFICIENT_BYTES], ciphertext[:-_COEFFICIENT_BYTES]


def ciphertext_bytes() -> int:
    return len(_headers()[1]) + _COEFFICIENT_BYTES


def check_public_key(public: bytes) -> None:
    _check(public, _headers()[0], "the public key")


def check_ciphertexts(data: Bytes, count: int) -> None:
    if len(data) != (size := count * ciphertext_bytes()):
        raise VerificationError(f"it has {len(data)} bytes, and {count} ciphertexts take {size}")
    for ciphertext in _split(data):
        _check(ciphertext, _headers()[1], "a ciphertext")


def _check(data: Bytes, header: bytes, what: str) -> None:
    if len(data) != len(header) + _COEFFICIENT_BYTES or data[: len(header)] != header:
        raise VerificationError(f"{what} has other CKKS parameters than the plan's")
    coefficients = np.frombuffer(data, "<u8", offset=len(header))
    # SEAL raises on the first, and on a sum of the second, which hides nothing.
    if coefficients.max() >= _PRIME or not coefficients[DEGREE:].any():
        raise VerificationError(f"{what} has coefficients that no encryption gives")


def _split(data: Bytes) -> Iterator[memoryview]:
    view, size = memoryview(data), ciphertext_bytes()
    return (view[start : start + size] for start in range(0, len(view), size))


def encrypt(public: bytes, blocks: Iterable[NDArray[np.int64]]) -> Iterator[bytes]:
    """One ciphertext for each block of SLOTS integers."""
    check_public_key(public)
    return _encrypt(public, blocks)


def _encrypt(public: bytes, blocks: Iterable[NDArray[np.int64]]) -> Iterator[bytes]:
    encoder, plain, ciphertext = seal.CKKSEncoder(_context()), seal.Plaintext(), seal.Ciphertext()
    with open_port(_context()) as port:
        encryptor = seal.Encryptor(_context(), port.load(seal.PublicKey(), public))
        for block in blocks:
            encoder.encode(block.astype(np.float64).view(np.complex128).tolist(), SCALE, plain)
            encryptor.encrypt(plain, ciphertext)
            yield port.save(ciphertext)


def add(vectors: Iterable[Bytes]) -> Iterator[bytes]:
    """Add checked vectors of ciphertexts position by position, holding one beside the sum.

    That is to add their coefficients, which takes far less than loading them into SEAL.
    """
    header, totals = _headers()[1], list[NDArray[np.uint64]]()
    for vector in vectors:
        addends = (np.frombuffer(each, "<u8", offset=len(header)) for each in _split(vector))
        if not totals:
            totals = [each.copy() for each in addends]
        else:
            for total, addend in zip(totals, addends, strict=True):
                total += addend
                np.minimum(total, total - np.uint64(_PRIME), out=total)  # below zero, it wraps
            del addend
        del vector, addends
    if not all(total[DEGREE:].any() for total in totals):
        raise VerificationError("two sites' ciphertexts cancel each other")
    yield from (header + total.tobytes() for total in totals)


def decrypt(secret: bytes, data: Bytes) -> Iterator[tuple[NDArray[np.int64], bool]]:
    """Each checked ciphertext's integers, and whether it really held 32-bit integers.

    Only rounded values leave here: the noise in a decryption gives away the key.
    """
    encoder, plain, ciphertext = seal.CKKSEncoder(_context()), seal.Plaintext(), seal.Ciphertext()
    with open_port(_context()) as port:
        decryptor = seal.Decryptor(_context(), port.load(seal.SecretKey(), secret))
        for each in _split(data):
            decryptor.decrypt(port.load(ciphertext, each), plain)
            values = np.array(encoder.decode_complex(plain)).view(np.float64)
            rounded = np.rint(values)
            on_grid = np.abs(values - rounded).max() < GRID_TOLERANCE
            yield rounded.astype(np.int64), bool(on_grid and np.abs(rounded).max() < 2**31)
