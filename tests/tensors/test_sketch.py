import numpy as np
import pytest

from secagg.crypto.hashing import digest
from secagg.crypto.masks import CHUNK, key_stream
from secagg.tensors.sketch import chunks_of, inner_products, length, sketch


def of(words, draw=0):
    return sketch(digest("draw", draw), chunks_of(np.asarray(words, np.int32)))


def as_documented(words, seed):
    """docs/protocol.md, one coordinate at a time, in unbounded integers."""
    stream, total = key_stream(seed), np.zeros((8, 64), object)
    for start in range(0, len(words), CHUNK):
        chunk = [int(word) for word in words[start : start + CHUNK]]
        chunk += [0] * (-len(chunk) % 64)
        for repetition in range(8):
            width = 8 if repetition < 6 else 4
            shifts = stream.update(bytes(len(chunk) // 64))
            drawn = stream.update(bytes(len(chunk) // width))
            for index in range(len(chunk)):
                block, bucket = divmod(index, 64)
                byte, place = drawn[index // width], index % width
                bit = byte >> (7 - place) & 1
                entry = 1 - 2 * bit if width == 8 else bit - (byte >> (3 - place) & 1)
                total[repetition, bucket] += (
                    entry * chunk[block * 64 + (bucket + shifts[block]) % 64]
                )
    return total.reshape(-1).tolist()


@pytest.mark.parametrize(("size", "limit"), [(0, 9), (1, 9), (200, 2**31), (CHUNK + 70, 2**20)])
def test_the_sketch_is_the_documented_map_exactly(size, limit):
    words = np.random.default_rng(size).integers(-limit, limit, size).astype(np.int32)
    assert of(words).tolist() == as_documented(words, digest("draw", 0))


def test_sketches_add_up():
    first, second = np.random.default_rng(0).integers(-(2**29), 2**29, (2, 5000))
    assert np.array_equal(of(first) + of(second), of(first + second))


def test_lengths_and_angles_are_estimated_without_bias():
    first, noise = np.random.default_rng(1).normal(0, 1000, (2, 3000)).round()
    second = first + noise
    grams = [inner_products(np.array([of(first, d), of(second, d)], float)) for d in range(100)]
    exact = np.array([first, second]) @ np.array([first, second]).T
    np.testing.assert_allclose(np.mean(grams, axis=0), exact, rtol=0.03)
    assert length(of(first)) == pytest.approx(np.linalg.norm(first), rel=0.15)


def test_an_error_of_half_the_modulus_on_two_coordinates_shows_modulo_the_modulus():
    words = np.zeros(256, np.int32)
    words[[3, 130]] = -(2**31)
    assert all((of(words, draw) % 2**32).any() for draw in range(200))
