"""Masks, shares, sketches, encodings and sealed messages give the released numbers."""

import hashlib
from itertools import combinations

import numpy as np
import pytest

from secagg import InMemoryFederation
from secagg.crypto import sealing, shamir
from secagg.crypto.checksum import Checksum
from secagg.crypto.masks import Mask, Masker
from secagg.errors import VerificationError
from secagg.protocol import graph
from secagg.tensors import fixed_point, sixteen_bits, sketch
from tests.vectors.reference import load

VECTORS = load("arithmetic")


def words(count):
    return np.frombuffer(hashlib.shake_256(b"words").digest(4 * count), "<i4").copy()


def test_masks():
    vector = VECTORS["masks"]
    masks = [Mask(vector["added"]), Mask(vector["subtracted"], subtract=True)]
    for start, masked in vector["from_word"].items():
        total = words(vector["count"])
        Masker(masks, int(start)).apply(total)
        assert total.tolist() == masked.tolist()


def test_the_neighbours_in_the_smallest_ring():
    vector = VECTORS["ring"]
    sites, colluders = vector["sites"], vector["colluders"]
    cohort = [f"site-{index}" for index in range(sites)]
    ring = graph.harary(vector["context"], cohort, graph.reach(sites, colluders))
    assert ring["site-0"] == set(vector["neighbours_of_site_0"].split())
    assert graph.reach(sites - 1, colluders) is None


def test_enough_shares_give_the_seed():
    vector = VECTORS["shamir"]
    fresh = shamir.split(vector["seed"], len(vector["shares"]), vector["threshold"])
    for shares in (vector["shares"], fresh):
        for held in combinations(enumerate(shares), vector["threshold"]):
            assert shamir.combine(dict(held)) == vector["seed"]
            assert shamir.combine(dict(held[1:])) != vector["seed"]


def test_the_checksum_of_ciphertexts(monkeypatch):
    vector = VECTORS["checksum"]
    monkeypatch.setattr("secrets.randbelow", lambda prime: vector["pad"])
    checksum = Checksum(vector["seed"], vector["slots"])
    assert list(map(checksum, checksum.blocks([words(vector["count"])]))) == vector["checksums"]


def test_sketches(either_kernel):
    for case in VECTORS["sketch"]["cases"]:
        chunks = sketch.chunks_of(words(case["count"]) >> case["shift"])
        found = sketch.sketch(VECTORS["sketch"]["seed"], chunks)
        assert sketch.to_bytes(found) == case["sketch"].tobytes()
        assert sketch.length(found) == pytest.approx(case["length"], rel=1e-12)


def test_fixed_point(either_kernel):
    vector = VECTORS["fixed_point"]
    (encoded,) = fixed_point.encode(vector["pieces"])
    assert encoded.tolist() == vector["words"].tolist()
    decoded = fixed_point.decode(encoded, vector["divisor"], "<f4")
    assert decoded.tolist() == vector["decoded"].tolist()
    for case in vector["scales"]:
        assert fixed_point.fit_scale(case["total"], case["room"]) == case["scale"]


def test_sixteen_bits():
    vector = VECTORS["sixteen_bits"]
    packed = np.concatenate(list(sixteen_bits.packed(vector["pieces"], vector["seed"])))
    assert packed.tolist() == vector["words"].tolist()
    values = vector["values"].tolist()
    assert sixteen_bits.unpacked(packed, len(values)).tolist() == values


@pytest.mark.parametrize("scheme", ["mask", "ckks", "mk-ckks"])
@pytest.mark.parametrize("rule", VECTORS["means"]["by_filter"])
def test_a_round_opens_the_released_mean_to_the_last_bit(scheme, rule):
    vector = VECTORS["means"]
    mean = InMemoryFederation(3, scheme, rule).aggregate(vector["updates"], vector["weights"]).mean
    np.testing.assert_equal(mean, vector["by_filter"][rule])


def test_a_sealed_message_opens_only_whole_and_with_its_binding():
    vector = VECTORS["sealed"]
    key, sealed, info = sealing.SealingKey(vector["private"]), vector["sealed"], vector["info"]
    assert key.public == vector["public"]
    assert key.unseal(sealed, info) == vector["plain"]
    for wrong in ((sealed, b"another binding"), (sealed[:-1], info)):
        with pytest.raises(VerificationError):
            key.unseal(*wrong)


def test_an_encrypted_message_opens_only_whole():
    vector = VECTORS["encrypted"]
    assert sealing.decrypt(vector["key"], vector["sealed"]) == vector["plain"]
    with pytest.raises(VerificationError):
        sealing.decrypt(vector["key"], vector["sealed"][:-1])
