"""A share on its way to a juror, which opens with the seed that the juror has for that dealer.

The juror's public key follows from that seed, so whoever is shown the seed can tell that it is the
true one. A dealer that was given the seed encrypts under it. One that was not seals to the key,
which is slower and longer.
"""

from secagg.crypto import sealing
from secagg.crypto.sealing import ENCRYPT_OVERHEAD, SEAL_OVERHEAD, SealingKey
from secagg.errors import VerificationError
from secagg.protocol import derivations


def overhead(*, is_sealed: bool) -> int:
    return SEAL_OVERHEAD if is_sealed else ENCRYPT_OVERHEAD


def enclose(public: bytes, seed: bytes | None, share: bytes, binding: bytes) -> bytes:
    """`seed` must be the one that gives `public`, or its juror could call a good share bad."""
    if seed:
        return sealing.encrypt(derivations.envelope_key(seed, binding), share)
    try:
        return sealing.seal(public, share, binding)
    except VerificationError:  # no seed gives such a key, so its juror cannot complain
        return bytes(len(share) + SEAL_OVERHEAD)


def opened(seed: bytes, envelope: bytes, binding: bytes, *, is_sealed: bool) -> bytes:
    if is_sealed:
        return SealingKey.from_seed(seed).unseal(envelope, binding)
    return sealing.decrypt(derivations.envelope_key(seed, binding), envelope)
