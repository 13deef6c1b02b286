"""CKKS under many keys: each site's ciphertext is a·s + e + Δ·m, for its own key s.

All sites use the same public polynomials a, so the sum of their ciphertexts opens under the sum of
their keys. Values are coefficients and not slots, since none are multiplied: that makes the sum
exact, and lets the last polynomial be cut short. SEAL draws the noise, and multiplies polynomials.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tenseal import sealapi as seal

from secagg.crypto.hashing import Bytes, derive
from secagg.crypto.masks import CHUNK, WORD, Mask, Words, in_blocks, key_stream
from secagg.crypto.seal_port import Port, context_of, open_port, prime_of

MOST_TERMS = 1024
_LARGEST_NOISE = 21  # that SEAL draws for a coefficient
_MARGIN = 4  # SEAL's table for 128 bits allows a prime this many times as long

# A 32-bit sum, and below it twice the most that the noise can come to.
PRIME_BITS = 32 + (2 * _LARGEST_NOISE * MOST_TERMS).bit_length()
DEGREE = next(
    degree
    for degree in (2**power for power in range(10, 16))
    if seal.CoeffModulus.MaxBitCount(degree, seal.SEC_LEVEL_TYPE.TC128) >= _MARGIN * PRIME_BITS
)
PRIME = prime_of(DEGREE, PRIME_BITS)
SCALE = PRIME >> 32
VALUE_BYTES = (PRIME_BITS + 7) // 8

_BLOCK = 2 * DEGREE  # SEAL works on pairs of polynomials
_PACKED = np.dtype([("low", "<u4"), ("high", f"<u{VALUE_BYTES - 4}")])

Residues = NDArray[np.int64]


def key_of(masks: Iterable[Mask]) -> Residues:
    """Return the sum of the uniform keys that the seeds give, each with its mask's sign."""
    total = np.zeros(DEGREE, np.int64)
    for mask in masks:
        own = next(_uniform(derive(mask.seed, "ring key"), DEGREE))
        total = (total - own if mask.subtract else total + own) % PRIME
    return total


def encrypt(key: Residues, public: bytes, chunks: Iterable[Words]) -> Iterator[memoryview]:
    """Yield the ciphertext of the values, in pieces. Under one key, `public` must be used once."""
    with open_port(_context()) as port:
        pads = _products(port, key, public, noisy=True)
        for values in in_blocks(chunks, _BLOCK):
            hidden = next(pads)[: len(values)] + values.astype(np.int64) * SCALE
            yield _packed(hidden % PRIME)


def add_up(ciphertexts: Iterable[Bytes], size: int) -> Residues:
    """Any bytes are a ciphertext of something, and SEAL reads none of them."""
    total = np.zeros(size, np.int64)
    for data in ciphertexts:
        packed = np.frombuffer(data, _PACKED)
        for start in range(0, size, CHUNK):
            total[start : start + CHUNK] += _unpacked(packed[start : start + CHUNK])
        del data, packed  # before the next one is read
    return total


def open_sum(key: Residues, public: bytes, total: Residues) -> Words:
    """Return the values in a sum of ciphertexts, given the sum of their keys."""
    opened = np.empty(size := len(total), WORD)
    with open_port(_context()) as port:
        pads = _products(port, key, public, noisy=False)
        for start in range(0, size, _BLOCK):
            block = total[start : start + _BLOCK]
            centred = (block - next(pads)[: len(block)] + PRIME // 2) % PRIME - PRIME // 2
            opened[start : start + _BLOCK] = (centred + SCALE // 2) // SCALE
    return opened


def _context() -> Any:
    return context_of(DEGREE, PRIME_BITS)


def _products(port: Port, key: Residues, public: bytes, *, noisy: bool) -> Iterator[Residues]:
    """Yield the coefficients of a·s, or of a·s + e, for one pair of polynomials after another."""
    evaluator, pair, noise = seal.Evaluator(_context()), seal.Ciphertext(), seal.Ciphertext()
    of_key, of_public_key, of_pair = _headers()
    secret = port.load(seal.Plaintext(), of_key + key.astype("<i8").tobytes())
    # Under a public key of zeros, an encryption of zero is two polynomials of fresh noise alone.
    zeros = port.load(seal.PublicKey(), of_public_key + bytes(8 * _BLOCK))
    encryptor = seal.Encryptor(_context(), zeros)
    for uniform in _uniform(public, _BLOCK):
        port.load(pair, of_pair + uniform.astype("<i8", copy=False).tobytes())
        evaluator.multiply_plain_inplace(pair, secret)
        if noisy:
            encryptor.encrypt_zero(noise)
            evaluator.add_inplace(pair, noise)
        evaluator.transform_from_ntt_inplace(pair)
        yield np.frombuffer(port.save(pair)[-8 * _BLOCK :], "<i8")


@cache
def _headers() -> tuple[bytes, bytes, bytes]:
    """Return what SEAL saves before the coefficients of a key, a public key and a ciphertext."""
    generator, public, pair = seal.KeyGenerator(_context()), seal.PublicKey(), seal.Ciphertext()
    generator.create_public_key(public)
    seal.Encryptor(_context(), public).encrypt_zero(pair)
    with open_port(_context()) as port:
        secret = port.save(generator.secret_key())[: -8 * DEGREE]
        return secret, port.save(public)[: -8 * _BLOCK], port.save(pair)[: -8 * _BLOCK]


def _uniform(seed: bytes, size: int) -> Iterator[Residues]:
    """Yield that many residues, again and again: the key stream's numbers below the prime."""
    stream, found = key_stream(seed), np.zeros(0, np.int64)
    while True:
        while len(found) < size:
            drawn = _unpacked(np.frombuffer(stream.update(bytes(size * VALUE_BYTES)), _PACKED))
            found = np.concatenate([found, drawn[drawn < PRIME]])
        yield found[:size]
        found = found[size:]


def _packed(residues: Residues) -> memoryview:
    packed = np.empty(len(residues), _PACKED)
    packed["low"], packed["high"] = residues, residues >> 32
    return packed.view(np.uint8).data


def _unpacked(packed: NDArray[np.void]) -> Residues:
    return np.asarray(packed["high"].astype(np.int64) << 32 | packed["low"])
