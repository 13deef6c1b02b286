"""Shamir shares of vectors, on which holders compute inner products without talking to each other.

A dealer hides each value as the constant term of a random polynomial of degree t, and holder number
k gets its value at k + 1. The product of two shares lies on a polynomial of degree 2t, whose
constant term is the product of the values (Ben-Or, Goldwasser and Wigderson, 1988). Its other terms
would give the values away. So dealers also share blinds: random polynomials of degree 2t − 1, which
a holder multiplies by its own point and adds. Whatever a blind is, it cannot shift the result.

Huge values could have products that wrap round to small ones. So a dealer opens probes: sums of
random halves of its values, each plus a mask. If any value is huge, so is about every other probe.
"""

import math
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from secagg.crypto import field
from secagg.crypto.field import PRIME, Elements
from secagg.crypto.hashing import digest
from secagg.crypto.masks import key_stream

PROBES = field.SUMS  # each halves a cheat's chance
# The range of a mask and of a probe. A value is then at most 2⁵⁷, and 2¹¹ products cannot wrap.
PROBE_RANGE = 2**56
_LARGEST_SUM = 2**43  # of an honest dealer's values


@dataclass(frozen=True)
class Sharing:
    """The shape of what each dealer shares: that many values of degree t, and that many blinds.

    A share holds the values, a mask for each probe, the blinds, and one more blind that hides the
    others in the proof. The proof is the probes, and one random combination of the probes'
    polynomials and one of the blinds'.
    """

    degree: int
    values: int
    blinds: int

    @property
    def share_size(self) -> int:
        return self._low + self.blinds + 1

    @property
    def proof_size(self) -> int:
        return PROBES + 3 * self.degree + 1

    @property
    def _low(self) -> int:
        return self.values + PROBES

    def polynomials(self, values: Sequence[int]) -> tuple[Elements, Elements]:
        """Return a dealer's fresh polynomials of each degree, one in each column."""
        low = field.random(self.degree + 1, self._low).copy()
        drawn = np.frombuffer(secrets.token_bytes(8 * PROBES), "<u8").tolist()
        masks = (each % (2 * PROBE_RANGE) - PROBE_RANGE for each in drawn)
        low[0] = field.from_ints([*values, *masks], self._low)
        return low, field.random(2 * self.degree, self.blinds + 1)

    def shares(self, polynomials: Sequence[Elements], holders: int) -> Elements:
        """Return a row for each holder."""
        rows = [field.matmul(_powers(range(1, holders + 1), len(p)), p) for p in polynomials]
        return np.concatenate(rows, axis=1)

    def proof(self, polynomials: Sequence[Elements], challenge: bytes) -> Elements:
        """`challenge` must be a hash of commitments to all the shares."""
        probes = self._probes(polynomials[0][None], [challenge])[0]
        factors = np.split(self._factors([challenge], probes[:1])[0], [PROBES])
        combined = map(field.matmul, (probes, polynomials[1]), factors)
        return np.concatenate([probes[0], *(each[:, 0] for each in combined)])

    def hides(self, proof: Elements) -> bool:
        """Return whether any honest values were as likely to give this proof. If not, deal anew."""
        return field.are_within(proof[:PROBES], PROBE_RANGE - _LARGEST_SUM - 1).all().item()

    def fit(
        self, holder: int, shares: Elements, proofs: Elements, challenges: Sequence[bytes]
    ) -> list[bool]:
        """Return whether a holder's share from each dealer lies on what that dealer published."""
        opened, low, high = np.split(proofs, [PROBES, PROBES + self.degree + 1], axis=1)
        of_probes, of_blinds = np.split(self._factors(challenges, opened), [PROBES], axis=1)
        probes = self._probes(shares[:, None], challenges)[:, 0]
        equations = (
            (opened, of_probes, low, 0),
            (probes, of_probes, low, holder + 1),
            (shares[:, self._low :], of_blinds, high, holder + 1),
        )
        same = [
            field.matmul(own[:, None], by)
            == field.matmul(_powers([point], proof.shape[1])[None], proof[:, :, None])
            for own, by, proof, point in equations
        ]
        are_small = field.are_within(opened, PROBE_RANGE).all(axis=1)
        return list(map(bool, np.all(same, axis=(0, 2, 3, 4)) & are_small))

    def parts(self, shares: Elements) -> tuple[Elements, Elements]:
        """Return the values and the blinds, from a holder's share from each dealer."""
        return shares[:, : self.values], shares[:, self._low : -1]

    def _probes(self, dealt: Elements, challenges: Sequence[bytes]) -> Elements:
        """Return the probes of each dealer's rows, under that dealer's challenge."""
        values, masks, _ = np.split(dealt, [self.values, self._low], axis=-2)
        return field.combination((1, field.sums(map(self._halves, challenges), values)), (1, masks))

    def _halves(self, challenge: bytes) -> bytes:
        return key_stream(challenge).update(bytes(PROBES * self.values // 8))

    def _factors(self, challenges: Sequence[bytes], probes: Elements) -> Elements:
        """Return a column for each dealer."""
        pairs, count = zip(challenges, probes, strict=True), PROBES + self.blinds + 1
        seeds = (digest("proof factors", challenge, own.tobytes()) for challenge, own in pairs)
        factors = np.stack([field.drawn(seed, count, 1) for seed in seeds])
        factors[:, -1] = field.from_ints([1], 1)
        return factors


def blinded_products(
    holder: int, vectors: Elements, public: Elements, blinds: Elements
) -> Elements:
    """Return a holder's shares of the inner products of shared vectors, and with a public one.

    Row i of `blinds` has dealer i's blind for each vector, and last for the public one. The result
    has the entries that `entries` lists. Each gets the blinds of both its dealers, so that either
    one alone hides it.
    """
    count = len(vectors)
    products = field.matmul(vectors, np.concatenate([vectors, public[None]]).swapaxes(0, 1))
    rows, columns = entries(count)
    mirrored = np.concatenate([blinds[:, :count].swapaxes(0, 1), blinds[:, count:]], axis=1)
    terms = (1, products), (holder + 1, blinds), (holder + 1, mirrored)
    return field.combination(*((factor, each[rows, columns]) for factor, each in terms))


@lru_cache(maxsize=8)
def entries(vectors: int) -> tuple[np.ndarray, ...]:
    """Return the rows and columns of the distinct products. The public vector's column is last."""
    return np.triu_indices(vectors, m=vectors + 1)


@dataclass(frozen=True)
class Decoded:
    """The constant terms of shared polynomials, and the holders whose shares all lie on them."""

    values: list[int]
    agreeing: frozenset[int]


def decode(shares: Mapping[int, Elements], degree: int, needed: int) -> Decoded | None:
    """Return what the holders' rows of shares hide, if at least `needed` agree on all of it."""
    if len(shares) < max(needed, degree + 1):
        return None
    # One random combination of a row is wrong if any share in it is, and is quick to correct.
    rows = np.stack(list(shares.values()))
    mixed = field.to_ints(field.matmul(rows, field.random(rows.shape[1], 1)))
    points = dict(zip((holder + 1 for holder in shares), mixed, strict=True))
    locator = _shortest_recurrence(_syndromes(points, degree))
    good = {x: y for x, y in points.items() if _value_at(locator, x)}
    if len(good) < max(needed, degree + 1) or any(_syndromes(good, degree)):
        return None
    chosen = list(good)[: degree + 1]
    weights = (_weight(x, chosen) * math.prod(-z for z in chosen if z != x) for x in chosen)
    values = field.matmul(
        field.from_ints(weights, 1, -1), np.stack([shares[x - 1] for x in chosen])
    )
    return Decoded(field.to_ints(values), frozenset(x - 1 for x in good))


def _powers(points: Collection[int], count: int) -> Elements:
    powers = (pow(point, power, PRIME) for point in points for power in range(count))
    return field.from_ints(powers, len(points), count)


def _weight(point: int, points: Collection[int]) -> int:
    return pow(math.prod(point - other for other in points if other != point), -1, PRIME)


def _syndromes(points: Mapping[int, int], degree: int) -> list[int]:
    """Return sums that are all zero just if the points lie on one polynomial of that degree."""
    terms = {x: y * _weight(x, points) for x, y in points.items()}
    powers = range(len(points) - degree - 1)
    return [sum(term * x**power for x, term in terms.items()) % PRIME for power in powers]


def _shortest_recurrence(values: Sequence[int]) -> list[int]:
    """Berlekamp and Massey's method. Of syndromes, its roots are the points that are wrong."""
    current, former = [1] + [0] * len(values), [1] + [0] * len(values)
    length, former_miss = 0, 1
    for index in range(len(values)):
        former = [0, *former[:-1]]
        if miss := sum(current[k] * values[index - k] for k in range(length + 1)) % PRIME:
            ratio = miss * pow(former_miss, -1, PRIME)
            mended = [(own - ratio * old) % PRIME for own, old in zip(current, former, strict=True)]
            if 2 * length <= index:
                former, former_miss, length = current, miss, index + 1 - length
            current = mended
    return current[: length + 1]


def _value_at(highest_first: Sequence[int], point: int) -> int:
    return sum(each * point**power for power, each in enumerate(reversed(highest_first))) % PRIME
