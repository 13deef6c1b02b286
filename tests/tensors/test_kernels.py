"""The compiled kernels give what NumPy gives, and stay inside their buffers."""

from pathlib import Path

import numpy as np
import pytest

import secagg
from secagg import compiled
from secagg.crypto.masks import CHUNK
from secagg.enrolment import code_pins
from secagg.identity.evidence import hash_sources, software_evidence
from secagg.tensors.fixed_point import encode
from secagg.tensors.sketch import chunks_of, sketch

pytestmark = pytest.mark.skipif(not compiled.tensors, reason="no C compiler built the kernels")

RNG = np.random.default_rng(0)
TIES = np.arange(-9, 9) / 2


def both(compute, monkeypatch):
    fast = compute()
    monkeypatch.setattr(compiled, "tensors", None)
    return fast.tolist(), compute().tolist()


def unaligned(values):
    return np.frombuffer(b"." + values.tobytes(), values.dtype, offset=1)


@pytest.mark.parametrize(
    "words",
    [
        RNG.integers(-(2**31), 2**31, 2 * CHUNK + 65, np.int32),
        RNG.integers(-99, 99, CHUNK + 1, np.int32),
        np.full(CHUNK, -(2**31), np.int32),
        np.arange(1000, dtype=np.int32)[::-3],
        np.arange(640, dtype=np.int32)[::2],
        unaligned(np.arange(128, dtype=np.int32)),
    ],
)
def test_sketches_are_equal(words, monkeypatch):
    fast, plain = both(lambda: sketch(bytes(32), chunks_of(words)), monkeypatch)
    assert fast == plain
    assert any(fast)


@pytest.mark.parametrize("value", [-(2**31), 2**31 - 1, 2**16 - 1, -1])
@pytest.mark.parametrize(("byte", "sign", "ternary"), [(0xFF, -1, 0), (0x0F, 1, -1), (0xF0, -1, 1)])
def test_the_largest_buckets_are_exact(value, byte, sign, ternary):
    blocks, sums = 2**14, np.empty((8, 64))
    compiled.tensors.sketch(
        np.full(64 * blocks, value, np.int32), bytes([byte]) * 88 * blocks, sums
    )
    assert sums[:, 0].tolist() == [blocks * value * entry for entry in [sign] * 6 + [ternary] * 2]


@pytest.mark.parametrize(
    ("values", "factor"),
    [
        (RNG.standard_normal(CHUNK + 3, np.float32), 2**28 / 3),
        (RNG.standard_normal(CHUNK + 3), 2**28 / 3),
        (TIES, 1.0),
        (TIES.astype(np.float32), 1.0),
        (np.arange(1, 9999) / 10, 5.0),  # ties, unless the product is fused with the rounding
        (np.array([2**31 - 1, -(2**31), -0.0]), 1.0),
        (np.array([1e-45, 3e-39], np.float32), 2.0**150),
        (np.array([1e100, -3e100]), 1e-97),
        (TIES[::-2], 3.0),
        (unaligned(TIES), 3.0),
        (TIES.astype(">f4"), 3.0),
        (np.arange(9), 0.5),
    ],
)
def test_encodings_are_equal(values, factor, monkeypatch):
    def encoded():
        return np.concatenate([chunk.copy() for chunk in encode([(values, factor)] * 2)])

    fast, plain = both(encoded, monkeypatch)
    assert fast == plain == [round(float(value) * factor) for value in values] * 2


@pytest.mark.parametrize(
    ("words", "drawn", "out"),
    [(260, 88, 4096), (256, 87, 4096), (256, 88, 4088), (256 * 16385, 88 * 16385, 4096)],
)
def test_the_sketch_refuses_buffers_that_do_not_fit(words, drawn, out):
    with pytest.raises(ValueError, match="do not fit"):
        compiled.tensors.sketch(bytes(words), bytes(drawn), bytearray(out))


@pytest.mark.parametrize(("values", "out"), [(4, 8), (12, 8), (24, 8), (6, 6)])
def test_scaling_refuses_buffers_that_do_not_fit(values, out):
    with pytest.raises(ValueError, match="do not fit"):
        compiled.tensors.scale(bytes(values), 1.0, bytearray(out))


def test_a_pin_covers_the_build_and_a_token_does_not():
    built = [Path(each.__file__) for each in (compiled.tensors, compiled.field)]
    library = Path(secagg.__file__).parent
    assert software_evidence().measurement == hash_sources([library], without=built)
    assert code_pins._package_hash("secagg") != software_evidence().measurement


@pytest.mark.parametrize(
    ("left", "right", "out", "terms", "columns"),
    [
        (33, 96, 48, 2, 3),
        (32, 80, 48, 2, 3),
        (32, 96, 32, 2, 3),
        (32, 0, 48, 2, 3),
        (96, 192, 144, 2, 3),
        (32, 96, 48, 0, 3),
        (32, 96, 48, 2, -3),
        (32, 96, 48, 2**62, 3),
        (32, 96, 48, 2, 2**62),
    ],
)
def test_a_product_refuses_buffers_that_do_not_fit(left, right, out, terms, columns):
    compiled.field.product(bytes(32), bytes(96), bytearray(48), 2, 3)
    with pytest.raises(ValueError, match="do not fit"):
        compiled.field.product(bytes(left), bytes(right), bytearray(out), terms, columns)


@pytest.mark.parametrize(
    ("choices", "elements", "out"),
    [(127, 128, 2048), (0, 128, 2048), (128, 112, 2048), (128, 256, 2048), (128, 128, 2032)],
)
def test_sums_refuse_buffers_that_do_not_fit(choices, elements, out):
    compiled.field.sums(bytes(128), bytes(128), bytearray(2048))
    with pytest.raises(ValueError, match="do not fit"):
        compiled.field.sums(bytes(choices), bytes(elements), bytearray(out))


@pytest.mark.parametrize(("limbs", "out"), [(63, 16), (63, 15), (128, 16), (64, 32)])
def test_reducing_refuses_buffers_that_do_not_fit(limbs, out):
    with pytest.raises(ValueError, match="do not fit"):
        compiled.field.reduce(bytes(limbs), bytearray(out))
