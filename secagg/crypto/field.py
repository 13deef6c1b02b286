"""Matrices of integers modulo the prime 2¹²⁷ − 1.

An element is eight 16-bit limbs on an array's last axis, which are also its 16 little-endian bytes.
Any such bytes are an element. What is computed here is always below the prime.
"""

import math
import secrets
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from secagg import compiled
from secagg.crypto.hashing import SEED_BYTES, Bytes
from secagg.crypto.masks import key_stream

PRIME = 2**127 - 1
ELEMENT_BYTES = 16
SUMS = 128  # that `sums` makes of each row

Elements = NDArray[np.uint16]

_LIMB, _LIMBS, _LIMB_BITS = np.dtype("<u2"), 8, 16
_MOST_TERMS = 2**16  # in one sum of products, so that float64 adds them exactly
_MOST_ENTRIES = 2**14  # of a matrix that is worked out at once, at 64 numbers for each
# What the product of limbs i and j counts in limb k. 2¹²⁸ is 2, so it comes round doubled.
_PLACES = np.fromfunction(
    lambda k, i, j: (i + j == k) + 2.0 * (i + j == k + _LIMBS), (_LIMBS, _LIMBS, _LIMBS)
)
# After a product, OpenBLAS's other threads spin for a tenth of a second: longer than it took.
_in_one_thread = partial(ThreadpoolController().limit, limits=1, user_api="blas")


def from_bytes(data: Bytes, *shape: int) -> Elements:
    return np.frombuffer(data, _LIMB).reshape(*shape, _LIMBS)


def from_ints(values: Iterable[int], *shape: int) -> Elements:
    return from_bytes(
        b"".join((value % PRIME).to_bytes(ELEMENT_BYTES, "little") for value in values), *shape
    )


def to_ints(elements: Elements) -> list[int]:
    """Return the elements in one flat list, each as the integer of its class nearest to zero."""
    data, half = elements.tobytes(), PRIME // 2
    return [
        (int.from_bytes(data[start : start + ELEMENT_BYTES], "little") + half) % PRIME - half
        for start in range(0, len(data), ELEMENT_BYTES)
    ]


def drawn(seed: bytes, *shape: int) -> Elements:
    """Return the elements that a seed's key stream gives. Each is within 2⁻¹²⁷ of uniform."""
    return from_bytes(key_stream(seed).update(bytes(ELEMENT_BYTES * math.prod(shape))), *shape)


def random(*shape: int) -> Elements:
    return drawn(secrets.token_bytes(SEED_BYTES), *shape)


def combination(*terms: tuple[int, Elements]) -> Elements:
    """Return the sum of the arrays, each times its factor, which is from 0 to 2³²."""
    limbs = reduce(np.add, (factor * elements.astype(np.int64) for factor, elements in terms))
    return _reduced(np.moveaxis(limbs, -1, 0).copy())


def total(elements: Elements) -> Elements:
    """Return their sum along the first axis."""
    return _reduced(np.moveaxis(elements.sum(axis=0, dtype=np.int64), -1, 0).copy())


def are_within(elements: Elements, limit: int) -> NDArray[np.bool_]:
    """Return whether each element is an integer from −`limit` to `limit`, which is below 2⁶³."""
    raised = combination((1, elements), (1, from_ints([limit], 1))).view("<u8")
    return np.asarray((raised[..., 0] <= 2 * limit) & (raised[..., 1] == 0))


def sums(choices: Iterable[bytes], matrices: Elements) -> Elements:
    """Return, for each row of each matrix, the sums of the elements that its `choices` pick.

    Those are SUMS rows of bits, highest first, with a bit for each element.
    """
    terms = matrices.shape[-2]
    if compiled.field and terms % 8 == 0 and terms <= _MOST_TERMS:
        out = np.empty((*matrices.shape[:-2], SUMS, _LIMBS), _LIMB)
        for each in zip(choices, np.ascontiguousarray(matrices), out, strict=True):
            compiled.field.sums(*each)
        return out
    bits = (np.unpackbits(np.frombuffer(each, np.uint8)).reshape(SUMS, -1) for each in choices)
    with _in_one_thread():
        pairs = zip(bits, matrices, strict=True)
        limbs = np.stack([own.astype(float) @ rows.astype(float) for own, rows in pairs])
    return _reduced(np.moveaxis(limbs, -1, 0).astype(np.int64, order="C"))


def matmul(left: Elements, right: Elements) -> Elements:
    """Return the product of two matrices, or of each pair in two stacks of them."""
    if compiled.field and left.size and right.size and left.shape[-2] <= _MOST_TERMS:
        return _compiled_product(left, right)
    with _in_one_thread():
        return _product(left, right)


def _compiled_product(left: Elements, right: Elements) -> Elements:
    *_, terms, columns, _ = right.shape
    stack = np.broadcast_shapes(left.shape[:-3], right.shape[:-3])
    left, right = (np.broadcast_to(each, (*stack, *each.shape[-3:])) for each in (left, right))
    out = np.empty((*left.shape[:-2], columns, _LIMBS), _LIMB)
    compiled.field.product(
        np.ascontiguousarray(left), np.ascontiguousarray(right), out, terms, columns
    )
    return out


def _product(left: Elements, right: Elements) -> Elements:
    if (terms := left.shape[-2]) > _MOST_TERMS:
        parts = (slice(start, start + _MOST_TERMS) for start in range(0, terms, _MOST_TERMS))
        return combination(*((1, _product(left[..., p, :], right[..., p, :, :])) for p in parts))
    rows, columns = left.shape[-3], right.shape[-2]
    if rows > 1 and rows * min(terms, columns) > _MOST_ENTRIES:
        halves = np.array_split(left, 2, axis=-3)
        return np.concatenate([_product(half, right) for half in halves], axis=-3)
    if terms < columns:  # then it is less work to place the left limbs before they are multiplied
        placed = np.tensordot(left, _PLACES, (-1, 1)).swapaxes(-3, -2)
        limbs = _as_matrix(placed, 2) @ _as_matrix(right.swapaxes(-1, -2), 1)
        limbs = np.moveaxis(limbs.reshape(*limbs.shape[:-2], rows, _LIMBS, columns), -2, 0)
    else:
        pairs = _as_matrix(left.swapaxes(-1, -2), 1) @ _as_matrix(right, 2, 1)
        pairs = pairs.reshape(*pairs.shape[:-2], rows, _LIMBS, columns, _LIMBS)
        limbs = np.tensordot(_PLACES, pairs, ((1, 2), (-3, -1)))
    return _reduced(limbs.astype(np.int64, order="C"))


def _as_matrix(limbs: NDArray[Any], across: int, down: int = 2) -> NDArray[np.float64]:
    """Return it with its last `across` axes joined, and likewise the `down` before them."""
    shape = limbs.shape
    joined = math.prod(shape[-across - down : -across]), math.prod(shape[-across:])
    return limbs.astype(float, order="C").reshape(*shape[: -across - down], *joined)


def _reduced(limbs: NDArray[np.int64]) -> Elements:
    """Return the elements whose limbs, on the first axis, have grown to anything below 2⁶²."""
    if compiled.field:
        compiled.field.reduce(limbs, out := np.empty((*limbs.shape[1:], _LIMBS), _LIMB))
        return out
    _carry(limbs)
    _fold(limbs)
    # What is left is below twice the prime, and adding one shows whether it reaches the prime.
    probe = limbs.copy()
    probe[0] += 1
    _carry(probe)
    limbs[0] += probe[-1] >> (_LIMB_BITS - 1)
    _carry(limbs)
    limbs[-1] &= 2 ** (_LIMB_BITS - 1) - 1
    return np.moveaxis(limbs, 0, -1).astype(_LIMB, order="C")


def _carry(limbs: NDArray[np.int64]) -> None:
    for place in range(_LIMBS - 1):
        limbs[place + 1] += limbs[place] >> _LIMB_BITS
    limbs[:-1] &= 2**_LIMB_BITS - 1


def _fold(limbs: NDArray[np.int64]) -> None:
    """Move all from bit 127 upwards down to bit 0, since 2¹²⁷ is 1."""
    limbs[0] += limbs[-1] >> (_LIMB_BITS - 1)
    limbs[-1] &= 2 ** (_LIMB_BITS - 1) - 1
