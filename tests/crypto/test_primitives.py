import itertools
import secrets

import numpy as np
import pytest
import shamirs
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from secagg.crypto import sealing, shamir
from secagg.crypto.hashing import derive, digest
from secagg.crypto.masks import CHUNK, Mask, Masker
from secagg.crypto.signing import SigningKey, VerifyingKey
from secagg.errors import VerificationError

SEED = bytes(range(32))


def test_labels_and_the_borders_between_parts_change_a_digest():
    digests = {digest("a", b"bc"), digest("a", b"b", b"c"), digest("ab", b"c"), digest("b", b"bc")}
    assert len(digests) == 4
    assert derive(SEED, "a", "b") != derive(SEED, "b", "b")


@pytest.mark.parametrize("half", [slice(0, 64), slice(64, None)], ids=["Ed25519", "ML-DSA"])
def test_a_signature_needs_both_halves(half):
    key = SigningKey.generate()
    signature = bytearray(key.sign("label", b"text"))
    key.public.verify(bytes(signature), "label", b"text")
    signature[half] = SigningKey.generate().sign("label", b"text")[half]
    with pytest.raises(VerificationError):
        key.public.verify(bytes(signature), "label", b"text")


def test_a_signature_does_not_carry_over_to_another_label():
    key = SigningKey.generate()
    with pytest.raises(VerificationError):
        key.public.verify(key.sign("one", b"text"), "two", b"text")


@pytest.mark.parametrize("kind", [SigningKey, VerifyingKey])
def test_a_key_of_the_wrong_size_is_refused(kind):
    with pytest.raises(VerificationError, match="has 3 bytes"):
        kind(b"key")


def test_a_sealed_value_opens_only_with_its_key_and_binding():
    key = sealing.SealingKey.generate()
    sealed = sealing.seal(key.public, SEED, b"here")
    assert key.unseal(sealed, b"here") == SEED
    for opener, binding in [(key, b"there"), (sealing.SealingKey.generate(), b"here")]:
        with pytest.raises(VerificationError):
            opener.unseal(sealed, binding)


def test_a_mask_is_the_aes_ctr_stream_however_the_vector_is_cut():
    size = 2 * CHUNK + 5
    stream = Cipher(algorithms.AES(SEED), modes.CTR(bytes(16))).encryptor().update(bytes(4 * size))
    words = np.zeros(size, np.int32)
    masker = Masker([Mask(SEED)])
    for piece in np.split(words, [3, 70_001]):
        masker.apply(piece)
    assert words.tobytes() == stream
    Masker([-Mask(SEED)]).apply(words[:CHUNK])
    Masker([-Mask(SEED)], start=CHUNK).apply(words[CHUNK:])
    assert not words.any()


@pytest.mark.parametrize("seed", [bytes(32), b"\xff" * 32, SEED])
def test_any_threshold_of_shares_gives_the_seed_and_fewer_do_not(seed):
    shares = list(enumerate(shamir.split(seed, holders=5, threshold=3)))
    assert all(shamir.combine(dict(some)) == seed for some in itertools.combinations(shares, 3))
    assert all(shamir.combine(dict(some)) != seed for some in itertools.combinations(shares, 2))


def test_shares_agree_with_an_independent_library():
    seed = secrets.token_bytes(32)
    ours = [
        shamirs.share(holder + 1, int.from_bytes(share), shamir.PRIME)
        for holder, share in enumerate(shamir.split(seed, 6, 4))
    ]
    assert shamirs.interpolate(ours[1:5]) == int.from_bytes(seed)
    theirs = shamirs.shares(int.from_bytes(seed), quantity=6, modulus=shamir.PRIME, threshold=4)
    assert shamir.combine({s.index - 1: s.value.to_bytes(33) for s in theirs[2:]}) == seed
