"""The jury's arithmetic, held against Python's own integers."""

import itertools

import numpy as np
import pytest

from secagg.crypto import field
from secagg.crypto.field import PRIME
from secagg.crypto.shared_vectors import (
    PROBE_RANGE,
    PROBES,
    Sharing,
    blinded_products,
    decode,
    entries,
)
from secagg.tensors import sketch

EDGES = [0, 1, PRIME - 1, PRIME, PRIME + 1, 2**127 + 2**126, 2**128 - 2, 2**128 - 1, 2**64, 2**112]
CHALLENGE = bytes(32)

pytestmark = pytest.mark.usefixtures("either_kernel")


def raw(values, *shape):
    """Elements as a stranger may send them: not reduced."""
    return field.from_bytes(b"".join(value.to_bytes(16, "little") for value in values), *shape)


def test_sums_and_products_are_those_of_integers_and_are_reduced():
    rng = np.random.default_rng(0)
    values = EDGES + [int.from_bytes(rng.bytes(16)) for _ in range(20)]
    pairs = list(itertools.product(values, repeat=2))
    products = field.matmul(raw(values, -1, 1), raw(values, 1, -1))
    assert products.tobytes() == field.from_ints((a * b for a, b in pairs), -1).tobytes()
    left, right = (raw(each, -1) for each in zip(*pairs, strict=True))
    for factor in (1, 2**32):
        sums = field.combination((1, left), (factor, right))
        assert sums.tobytes() == field.from_ints((a + factor * b for a, b in pairs), -1).tobytes()


def test_a_total_and_a_test_of_range_are_those_of_integers():
    assert field.total(raw(EDGES, -1, 1)).tobytes() == field.from_ints([sum(EDGES)], 1).tobytes()
    near = [0, 7, 8, 2**64, 2**64 + 1, PRIME - 8, PRIME - 7, PRIME + 7, PRIME + 8, 2**128 - 1]
    within = [min(value % PRIME, -value % PRIME) <= 7 for value in near]
    assert field.are_within(raw(near, -1), 7).tolist() == within


def test_a_long_inner_product_of_the_largest_limbs_is_exact():
    count = 2**17 + 1
    ones = field.from_bytes(b"\xff" * 16 * count, 1, count)
    assert field.to_ints(field.matmul(ones, ones.swapaxes(0, 1))) == [count]  # 2¹²⁸ − 1 is 1


def dealt(sharing, vectors, holders):
    """Each holder's shares from every dealer, and each dealer's proof."""
    polynomials = [sharing.polynomials(each) for each in vectors]
    shares = np.stack([sharing.shares(each, holders) for each in polynomials], axis=1)
    return shares, np.stack([sharing.proof(each, CHALLENGE) for each in polynomials])


def answers(sharing, shares, public):
    found = {}
    for holder, own in enumerate(shares):
        values, blinds = sharing.parts(own)
        found[holder] = blinded_products(holder, values, field.from_ints(public, -1), blinds)
    return found


@pytest.mark.parametrize(("holders", "degree"), [(3, 1), (5, 1), (10, 2), (33, 8)])
def test_holders_compute_every_inner_product(holders, degree):
    vectors = np.random.default_rng(0).integers(-(2**40), 2**40, (4, 7)).astype(object)
    sharing = Sharing(degree, 7, 4)
    dealings = (dealt(sharing, vectors[:3], holders) for _ in range(100))
    shares, proofs = next(each for each in dealings if all(map(sharing.hides, each[1])))
    for holder in range(holders):
        assert sharing.fit(holder, shares[holder], proofs, [CHALLENGE] * 3) == [True] * 3
    decoded = decode(answers(sharing, shares, vectors[3]), 2 * degree, holders)
    assert decoded.values == (vectors[:3] @ vectors.T)[entries(3)].tolist()


def test_any_altered_part_of_a_share_does_not_fit_the_proof():
    sharing = Sharing(2, 3, 2)
    shares, proofs = dealt(sharing, [[1, 2, 3], [4, 5, 6]], 9)
    for place in range(sharing.share_size):
        altered = shares[4].copy()
        altered[1, place, 0] ^= 1
        assert sharing.fit(4, altered, proofs, [CHALLENGE] * 2) == [True, False]


@pytest.mark.parametrize("value", [2**58, -(2**64), 2**126, pow(3, -1, PRIME)])
def test_a_value_whose_products_could_wrap_does_not_fit(value):
    sharing = Sharing(1, 3, 1)
    shares, proofs = dealt(sharing, [[1, 2, 3], [4, value, -value]], 3)
    assert sharing.fit(0, shares[0], proofs, [CHALLENGE] * 2) == [True, False]
    assert (2 * PROBE_RANGE) ** 2 * len(sketch.COUNTED) < PRIME // 2


def test_a_dealer_cannot_publish_other_probes_than_those_of_its_shares(monkeypatch):
    sharing, factors, small = Sharing(1, 1, 1), Sharing._factors, field.from_ints([0] * PROBES, -1)
    monkeypatch.setattr(Sharing, "_factors", lambda self, seed, _: factors(self, seed, small[None]))
    shares, proofs = dealt(sharing, [[2**64]], 3)
    proofs[0, :PROBES] = small
    assert sharing.fit(0, shares[0], proofs, [CHALLENGE]) == [False]


def test_a_dealer_cannot_choose_its_probes_to_suit_their_factors():
    sharing = Sharing(1, 1, 1)
    probes = field.from_ints([0] * PROBES + [1] * PROBES, 2, -1)
    first, second = sharing._factors([CHALLENGE] * 2, probes)
    assert not (first[:PROBES] == second[:PROBES]).all(axis=-1).any()


def test_a_proof_is_blinded_and_a_probe_near_the_end_of_its_range_is_not_published():
    sharing = Sharing(1, 1, 1)
    first, second = (dealt(sharing, [[5]], 3)[1][0] for _ in range(2))
    assert not set(field.to_ints(first)) & set(field.to_ints(second))
    for probe, hides in [(PROBE_RANGE // 2, True), (5 - PROBE_RANGE, False)]:
        assert sharing.hides(field.from_ints([probe] * PROBES, -1)) == hides


def test_unblinded_products_would_give_a_value_away():
    """With f = s + a·x and g = r + b·x, the dealer of g reads a in the top term a·b of f·g."""
    sharing = Sharing(1, 1, 3)
    polynomials = [sharing.polynomials([value]) for value in (123_456, 7)]
    shares = np.stack([sharing.shares(each, 3) for each in polynomials], axis=1)

    def guess(shares):
        y = [field.to_ints(each)[1] for each in answers(sharing, shares, [0]).values()]
        top = (y[0] - 2 * y[1] + y[2]) * pow(2, -1, PRIME)
        own_slope, own_blind = (field.to_ints(each[1])[0] for each in polynomials[1])
        slope = (top - own_blind) * pow(own_slope, -1, PRIME)
        return (field.to_ints(shares[0, 0])[0] - slope) % PRIME

    assert guess(shares) != 123_456
    shares[:, 0, sharing.values + PROBES :] = 0
    assert guess(shares) == 123_456


@pytest.mark.parametrize(("holders", "degree"), [(4, 1), (5, 1), (7, 2), (10, 2), (33, 8)])
def test_wrong_shares_are_found_or_nothing_is_decoded(holders, degree):
    sharing, rng = Sharing(2 * degree, 3, 1), np.random.default_rng(holders)
    rows = sharing.parts(sharing.shares(sharing.polynomials([-1, 0, 2**100]), holders))[0]
    for count in range(degree + 1):
        given, wrong = dict(enumerate(rows.copy())), set(rng.permutation(holders)[:count].tolist())
        for holder in wrong:
            given[holder][rng.integers(3), 0] ^= 1
        decoded = decode(given, 2 * degree, 3 * degree + 1)
        if holders - count < 3 * degree + 1:
            assert decoded is None
        else:
            assert decoded.values == [-1, 0, 2**100]
            assert decoded.agreeing == given.keys() - wrong


@pytest.mark.parametrize("shape", [(7, 3, 5), (7, 5, 3)])
def test_a_large_product_is_worked_out_in_parts(monkeypatch, shape):
    monkeypatch.setattr(field, "_MOST_ENTRIES", 4)
    left, right = (np.arange(a * b).reshape(a, b) - 9 for a, b in itertools.pairwise(shape))
    product = field.matmul(*(field.from_ints(m.ravel().tolist(), *m.shape) for m in (left, right)))
    assert field.to_ints(product) == (left @ right).ravel().tolist()


@pytest.mark.parametrize("terms", [8, 12, 512, 2**16, 2**16 + 8])
def test_chosen_sums_are_those_of_integers(terms):
    rng = np.random.default_rng(0)
    choices = [b"\xff" * (terms // 8 + 1) + rng.bytes(16 * terms - terms // 8 - 1) for _ in "ab"]
    values = [[2**128 - 1] * terms, [EDGES[k % len(EDGES)] for k in range(terms)]]
    sums = field.sums(choices, raw(itertools.chain(*values), 2, 1, -1))
    for own, row, given in zip(choices, values, sums, strict=True):
        bits = np.unpackbits(np.frombuffer(own, np.uint8)).reshape(field.SUMS, -1)[[0, 1, -1]]
        wanted = (sum(itertools.compress(row, each)) for each in bits)
        assert given[0, [0, 1, -1]].tobytes() == field.from_ints(wanted, -1).tobytes()


@pytest.mark.parametrize("stacks", [(1, 2), (2, 1), (2, 2)])
def test_a_matrix_multiplies_each_of_a_stack(stacks):
    left = np.arange(6 * stacks[0]).reshape(-1, 2, 3) - 2
    right = np.arange(12 * stacks[1]).reshape(-1, 3, 4) - 9
    product = field.matmul(*(field.from_ints(m.ravel().tolist(), *m.shape) for m in (left, right)))
    assert field.to_ints(product) == (left @ right).ravel().tolist()
