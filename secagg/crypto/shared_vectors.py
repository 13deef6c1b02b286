"""Shamir shares of vectors, on which holders compute inner products without talking to each other.

A dealer hides each value as the constant term of a random polynomial of degree t, and holder number
k gets its value at k + 1. The product of two shares lies on a polynomial of degree 2t, whose
constant term is the product of the values (Ben-Or, Goldwasser and Wigderson, 1988). Its other terms
would give the values away. So dealers also share blinds: random polynomials of degree 2t − 1, which
a holder multiplies by its own point and adds. Whatever a blind is, it cannot shift the result.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secagg.crypto import field
from secagg.crypto.field import PRIME, Elements


@dataclass(frozen=True)
class Sharing:
    """The shape of what each dealer shares: that many values of degree t, and that many blinds.

    A share holds the values and then the blinds, each followed by a random one. Those two hide the
    rest in the dealer's proof, which is one random combination of its polynomials of each degree.
    """

    degree: int
    values: int
    blinds: int

    @property
    def share_size(self) -> int:
        return self.values + self.blinds + 2

    @property
    def proof_size(self) -> int:
        return 3 * self.degree + 1

    def polynomials(self, values: Sequence[int]) -> tuple[Elements, Elements]:
        """Return a dealer's fresh polynomials of each degree, one in each column."""
        low = field.random(self.degree + 1, self.values + 1).copy()
        low[0, :-1] = field.from_ints(values, self.values)
        return low, field.random(2 * self.degree, self.blinds + 1)

    def shares(self, polynomials: Sequence[Elements], holders: int) -> Elements:
        """Return a row for each holder."""
        rows = [field.matmul(_powers(range(holders), len(each)), each) for each in polynomials]
        return np.concatenate(rows, axis=1)

    def proof(self, polynomials: Sequence[Elements], challenge: bytes) -> Elements:
        """`challenge` must be a hash of commitments to all the shares."""
        factors = np.split(self._factors(challenge)[:, None], [self.values + 1])
        return np.concatenate(list(map(field.matmul, polynomials, factors)))[:, 0]

    def fit(
        self, holder: int, shares: Elements, proofs: Elements, challenges: Sequence[bytes]
    ) -> list[bool]:
        """Return whether a holder's share from each dealer lies on what that dealer published."""
        factors = np.stack([self._factors(each) for each in challenges])[:, :, None]
        powers = _powers([holder], 2 * self.degree)
        parts = zip(
            np.split(shares[:, None], [self.values + 1], axis=2),
            np.split(factors, [self.values + 1], axis=1),
            np.split(proofs[:, :, None], [self.degree + 1], axis=1),
            strict=True,
        )
        same = [
            field.matmul(own, by) == field.matmul(powers[None, :, : proof.shape[1]], proof)
            for own, by, proof in parts
        ]
        return [bool(each) for each in np.all(same, axis=(0, 2, 3, 4))]

    def parts(self, shares: Elements) -> tuple[Elements, Elements]:
        """Return the values and the blinds, from a holder's share from each dealer."""
        return shares[:, : self.values], shares[:, self.values + 1 : -1]

    def _factors(self, challenge: bytes) -> Elements:
        factors = field.drawn(challenge, self.share_size).copy()
        factors[[self.values, -1]] = field.from_ints([1], 1)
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


def _powers(holders: Collection[int], count: int) -> Elements:
    powers = (pow(holder + 1, power, PRIME) for holder in holders for power in range(count))
    return field.from_ints(powers, len(holders), count)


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
