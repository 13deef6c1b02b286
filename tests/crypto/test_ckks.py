import numpy as np
import pytest
from tenseal import sealapi as seal

from secagg.crypto import ckks
from secagg.crypto.checksum import PRIME, Checksum
from secagg.errors import VerificationError
from secagg.protocol.wire import MAX_SITES

SECRET, PUBLIC = ckks.generate_keys()


def encrypted(values):
    return b"".join(ckks.encrypt(PUBLIC, [np.resize(np.asarray(values, np.int64), ckks.SLOTS)]))


def test_the_parameters_are_within_seals_table_for_128_bits():
    assert seal.CoeffModulus.MaxBitCount(ckks.DEGREE, seal.SEC_LEVEL_TYPE.TC128) >= ckks.PRIME_BITS


@pytest.mark.parametrize("value", [2**31 - 1, -(2**31) + 1])
def test_a_full_sum_of_the_most_sites_is_exact(value):
    share = int(value / MAX_SITES)
    parts = [encrypted(share) for _ in range(MAX_SITES - 1)]
    parts.append(encrypted(value - share * len(parts)))
    ((block, on_grid),) = ckks.decrypt(SECRET, b"".join(ckks.add(parts)))
    assert on_grid
    assert (block == value).all()


def test_a_value_beyond_32_bits_or_under_another_key_is_off_the_grid():
    assert not next(ckks.decrypt(SECRET, encrypted([2**31, 0, 0, 0])))[1]
    assert not next(ckks.decrypt(ckks.generate_keys()[0], encrypted(1)))[1]


def test_a_value_between_two_integers_is_off_the_grid():
    (half,) = ckks.encrypt(PUBLIC, [np.full(ckks.SLOTS, 0.4)])
    assert not next(ckks.decrypt(SECRET, half))[1]


def test_ciphertexts_that_cancel_do_not_raise_from_inside_seal():
    one = encrypted(1)
    coefficients = np.frombuffer(one[-65536:], "<u8")
    prime = seal.CoeffModulus.Create(ckks.DEGREE, [ckks.PRIME_BITS])[0].value()
    negated = one[:-65536] + ((prime - coefficients) % prime).tobytes()
    with pytest.raises(VerificationError, match="cancel"):
        list(ckks.add([one, negated]))


def test_a_public_key_is_checked_before_seal_loads_it():
    with pytest.raises(VerificationError, match="public key has other CKKS parameters"):
        ckks.encrypt(PUBLIC[:-1], [])


def test_checksums_add_up_and_a_pad_makes_each_one_fresh():
    checksum = Checksum(bytes(32), ckks.SLOTS)
    words = np.random.default_rng(0).integers(-(2**30), 2**30, 100, dtype=np.int32)
    (first,), (second,) = checksum.blocks([words]), checksum.blocks([words])
    assert checksum(first) != checksum(second)
    assert checksum(first + second) == (checksum(first) + checksum(second)) % PRIME
    before = checksum(first)
    first[[7, 8]] += [1, -1]
    assert checksum(first) != before
