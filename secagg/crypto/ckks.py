"""CKKS on SEAL, as an exact sum of integers: encrypt, add, decrypt and round.

One set of parameters serves every plan. A sum stays within 32 bits and has at most 1,024 terms, so
its noise stays far below a half, and there is nothing for a user to choose.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray
from tenseal import sealapi as seal

from secagg.crypto.hashing import Bytes
from secagg.errors import SecAggError, VerificationError

DEGREE = 4096
SLOTS = DEGREE  # half as many complex slots, with two values in each
PRIME_BITS = 60
# Under the prime lie a sign, 31 bits of value, and two bits of room for the encoding.
SCALE = 2.0 ** (PRIME_BITS - 1 - 31 - 2)
GRID_TOLERANCE = 0.25

_COEFFICIENT_BYTES = 2 * DEGREE * 8
_SEAL_HEADER_BYTES = 16
_COMPRESSION_AT = 5
_LENGTH_AT = 8


@cache
def _context() -> Any:
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(seal.CoeffModulus.Create(DEGREE, [PRIME_BITS]))
    context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
    if not context.parameters_set():
        raise SecAggError("SEAL does not rate the CKKS parameters at 128 bits of security")
    return context


class _Port:
    """SEAL saves and loads only through a path. What passes here is its uncompressed form.

    That form has a fixed size and header, so a stranger's bytes can be checked whole before SEAL,
    which would inflate anything that it is given, sees them.
    """

    def __init__(self, descriptor: int, path: str) -> None:
        self._descriptor = descriptor
        self._path = path
        self._inflater = zstandard.ZstdDecompressor()

    def save(self, value: Any) -> bytes:
        value.save(self._path)
        saved = os.pread(self._descriptor, 2 * _COEFFICIENT_BYTES, 0)
        body = self._inflater.decompressobj().decompress(saved[_SEAL_HEADER_BYTES:])
        header = bytearray(saved[:_SEAL_HEADER_BYTES])
        header[_COMPRESSION_AT] = 0
        header[_LENGTH_AT:] = (_SEAL_HEADER_BYTES + len(body)).to_bytes(8, "little")
        return bytes(header) + body

    def load(self, value: Any, data: Bytes) -> Any:
        os.pwrite(self._descriptor, data, 0)
        value.load(_context(), self._path)
        return value


@contextmanager
def _port() -> Iterator[_Port]:
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("seal"), "rb") as memory:
            yield _Port(memory.fileno(), f"/proc/self/fd/{memory.fileno()}")
    else:
        with tempfile.NamedTemporaryFile() as file:
            yield _Port(file.fileno(), file.name)


def generate_keys() -> tuple[bytes, bytes]:
    """A secret key and its public key."""
    generator, public = seal.KeyGenerator(_context()), seal.PublicKey()
    generator.create_public_key(public)
    with _port() as port:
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
    prime = _context().first_context_data().parms().coeff_modulus()[0].value()
    # SEAL raises on the first, and on a sum of the second, which hides nothing.
    if coefficients.max() >= prime or not coefficients[DEGREE:].any():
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
    with _port() as port:
        encryptor = seal.Encryptor(_context(), port.load(seal.PublicKey(), public))
        for block in blocks:
            encoder.encode(block.astype(np.float64).view(np.complex128).tolist(), SCALE, plain)
            encryptor.encrypt(plain, ciphertext)
            yield port.save(ciphertext)


def add(vectors: Iterable[Bytes]) -> Iterator[bytes]:
    """Add checked vectors of ciphertexts position by position, holding one beside the sum."""
    evaluator, addend = seal.Evaluator(_context()), seal.Ciphertext()
    totals: list[Any] = []
    with _port() as port:
        for vector in vectors:
            if not totals:
                totals = [port.load(seal.Ciphertext(), each) for each in _split(vector)]
            else:
                _accumulate(evaluator, totals, (port.load(addend, each) for each in _split(vector)))
            del vector
        yield from map(port.save, totals)


def _accumulate(evaluator: Any, totals: list[Any], addends: Iterable[Any]) -> None:
    try:
        for total, addend in zip(totals, addends, strict=True):
            evaluator.add_inplace(total, addend)
    except RuntimeError:
        raise VerificationError("two sites' ciphertexts cancel each other") from None


def decrypt(secret: bytes, data: Bytes) -> Iterator[tuple[NDArray[np.int64], bool]]:
    """Each checked ciphertext's integers, and whether it really held 32-bit integers.

    Only rounded values leave here: the noise in a decryption gives away the key.
    """
    encoder, plain, ciphertext = seal.CKKSEncoder(_context()), seal.Plaintext(), seal.Ciphertext()
    with _port() as port:
        decryptor = seal.Decryptor(_context(), port.load(seal.SecretKey(), secret))
        for each in _split(data):
            decryptor.decrypt(port.load(ciphertext, each), plain)
            values = np.array(encoder.decode_complex(plain)).view(np.float64)
            rounded = np.rint(values)
            on_grid = np.abs(values - rounded).max() < GRID_TOLERANCE
            yield rounded.astype(np.int64), bool(on_grid and np.abs(rounded).max() < 2**31)
