"""Shamir sharing of 32-byte seeds. Holder number k gets the polynomial's value at k + 1."""

import secrets
from collections.abc import Mapping
from math import prod

from secagg.crypto.hashing import SEED_BYTES

PRIME = 2**256 + 297
SHARE_BYTES = 33


def split(seed: bytes, holders: int, threshold: int) -> list[bytes]:
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(seed))
    shares = []
    for point in range(1, holders + 1):
        value = 0
        for coefficient in coefficients:
            value = (value * point + coefficient) % PRIME
        shares.append(value.to_bytes(SHARE_BYTES))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Wrong shares give a wrong seed, not an error: check the result against a commitment."""
    value = 0
    for holder, share in shares.items():
        others = shares.keys() - {holder}
        above, below = prod(k + 1 for k in others), prod(k - holder for k in others)
        value += int.from_bytes(share) * above * pow(below, -1, PRIME)
    return (value % PRIME).to_bytes(SHARE_BYTES)[-SEED_BYTES:]
