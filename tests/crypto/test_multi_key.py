"""CKKS under many keys is exact at its limits, and is real encryption."""

import numpy as np
from tenseal import sealapi as seal

from secagg.crypto import multi_key
from secagg.crypto.hashing import digest
from secagg.crypto.masks import Mask
from secagg.crypto.multi_key import DEGREE, PRIME, SCALE, add_up, encrypt, key_of, open_sum
from secagg.protocol.wire import MAX_SITES

PUBLIC = digest("public")


def key(*numbers):
    return key_of(Mask(digest("seed", abs(number)), number < 0) for number in numbers)


def encrypted(own, values, public=PUBLIC):
    return b"".join(encrypt(own, public, np.array_split(np.asarray(values, np.int32), 3)))


def residues(data):
    return np.array([int.from_bytes(data[at : at + 6], "little") for at in range(0, len(data), 6)])


def centred(values):
    return (values + PRIME // 2) % PRIME - PRIME // 2


def test_the_parameters_follow_from_the_largest_sum_with_a_wide_margin():
    assert (DEGREE, PRIME, multi_key.MOST_TERMS) == (8192, 0xFFFFFFFFC001, MAX_SITES)
    assert seal.CoeffModulus.MaxBitCount(DEGREE, seal.SEC_LEVEL_TYPE.TC128) > 4 * 48
    noise = 21 * MAX_SITES
    assert noise < SCALE // 2 and 2**31 * SCALE + noise < PRIME // 2


def test_the_sum_of_the_most_sites_is_exact_to_the_ends_of_its_range():
    values = [2**21 - 1, -(2**21), 0, 1, -1]
    # Each site's key has its own seed, and one shared with each of its two neighbours.
    keys = [key(5000 + n, n + 1, -((n + 1) % MAX_SITES + 1)) for n in range(MAX_SITES)]
    uploads = [encrypted(own, values) for own in keys]
    opened = open_sum(key(*range(5000, 5000 + MAX_SITES)), PUBLIC, add_up(uploads, 5))
    assert opened.tolist() == [MAX_SITES * each for each in values]


def test_a_long_vector_comes_back_whole_and_only_under_its_key():
    values = np.random.default_rng(0).integers(-(2**31), 2**31, 5 * DEGREE + 7)
    upload = encrypted(key(1), values)
    assert len(upload) == 6 * len(values)
    assert (open_sum(key(1), PUBLIC, add_up([upload], len(values))) == values).all()
    for wrong, public in ((key(2), PUBLIC), (key(1), digest("another"))):
        assert not (open_sum(wrong, public, add_up([upload], len(values))) == values).any()


def test_each_coefficient_has_fresh_noise_of_the_usual_size():
    one, other = (residues(encrypted(key(1), np.zeros(4 * DEGREE))) for _ in range(2))
    noise = centred(one - other).reshape(4, -1)
    assert abs(noise).max() <= 2 * 21 and (abs(noise.std(axis=1) / 2**0.5 - 3.2) < 0.2).all()
    assert abs(np.corrcoef(noise) - np.eye(4)).max() < 0.06


def test_no_public_polynomial_serves_twice():
    hidden = residues(encrypted(key(1), np.zeros(4 * DEGREE))).reshape(4, -1)
    assert all(np.median(abs(centred(hidden[0] - other))) > PRIME / 5 for other in hidden[1:])


def test_a_number_above_the_prime_is_drawn_again(monkeypatch):
    monkeypatch.setattr(multi_key, "PRIME", 2**47)
    drawn = next(multi_key._uniform(PUBLIC, 1000))
    assert len(drawn) == 1000 and 2**46 < drawn.max() < 2**47
