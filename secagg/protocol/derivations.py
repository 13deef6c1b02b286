"""Every value that two parties must derive alike. docs/protocol.md lists them in this order."""

from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives.hashes import Hash

from secagg.crypto.hashing import Bytes, derive, digest, frame, hasher
from secagg.protocol.wire import Scope
from secagg.tensors.layout import Tensors, raw


def _flat(values: Mapping[str, bytes]) -> list[str | bytes]:
    return [part for name in sorted(values) for part in (name, values[name])]


def pair_keys(run: bytes, public_keys: Mapping[str, bytes]) -> bytes:
    return digest("pair keys", run, *_flat(public_keys))


def half_binding(keys: bytes, sender: str, recipient: str) -> bytes:
    return frame("half", keys, sender, recipient)


def half_commitment(keys: bytes, sender: str, half: bytes) -> bytes:
    return digest("half commitment", keys, sender, half)


def pair_secret(keys: bytes, halves: Mapping[str, bytes]) -> bytes:
    return derive(b"".join(halves[site] for site in sorted(halves)), "pair secret", keys)


def nonce_commitment(scope: Scope, nonce: bytes) -> bytes:
    return digest("nonce commitment", scope.run, scope.round, nonce)


def model_digest(model: Tensors) -> bytes:
    """Return the hash of the tensors' names, types, shapes and values, whatever their file."""
    parts = (
        part
        for name, values in sorted(model.items())
        for part in (name, values.dtype.str, str(values.shape), raw(np.ravel(values)))
    )
    return digest("model", *parts)


def instructions(model: bytes, settings: bytes) -> bytes:
    return digest("instructions", model, settings)


def context(plan: bytes, train: bytes, key: bytes, announcements: Mapping[str, bytes]) -> bytes:
    """`train` is the digest of the request that names the run, round, roster, cohort and model."""
    return digest("context", plan, train, key, *_flat(announcements))


def early_context(plan: bytes, train: bytes) -> bytes:
    return digest("early context", plan, train)


def settled_context(context: bytes) -> bytes:
    """Return what stands for the context after early uploads, so that no verdict serves both."""
    return digest("settled context", context)


def ring_place(context: bytes, site: str) -> bytes:
    return digest("ring place", context, site)


def pair_seed(secret: bytes, context: bytes) -> bytes:
    return derive(secret, "pair seed", context)


def seed_commitment(context: bytes, dealer: str, other: str, seed: bytes) -> bytes:
    return digest("seed commitment", context, *sorted((dealer, other)), seed)


def shares_key(secret: bytes, context: bytes, dealer: str, holder: str) -> bytes:
    return derive(secret, "shares key", context, dealer, holder)


def share_hashes(context: bytes, dealer: str, holder: str, shares: Iterable[bytes]) -> list[bytes]:
    prefix, hashes = hasher("share", context, dealer, holder), []
    for share in shares:
        state = prefix.copy()
        state.update(share)
        hashes.append(state.finalize())
    return hashes


def shares_digest(hashes: Iterable[bytes]) -> bytes:
    return digest("shares", b"".join(hashes))


def bulk_hasher(context: bytes, sender: str) -> Hash:
    return hasher("bulk", context, sender)


def bulk_digest(context: bytes, sender: str, bulk: Bytes) -> bytes:
    state = bulk_hasher(context, sender)
    state.update(bulk)
    return state.finalize()


def rest_digest(context: bytes, sender: str, rest: Bytes) -> bytes:
    return digest("rest", context, sender, rest)


def checksum_seed(context: bytes) -> bytes:
    return digest("checksum seed", context)


def ring_seed(context: bytes) -> bytes:
    """Return the seed of the polynomials that all sites share under multi-key CKKS."""
    return digest("ring seed", context)


def tag_seed(nonce: bytes) -> bytes:
    return derive(nonce, "tag seed")


def tag_commitment(seed: bytes) -> bytes:
    return digest("tag commitment", seed)


def referee_binding(what: str, context: bytes, site: str) -> bytes:
    return frame("for the referee", what, context, site)


def sketch_seed(context: bytes, nonce: bytes, uploads: Mapping[str, bytes]) -> bytes:
    return digest("sketch seed", context, nonce, *_flat(uploads))


def jury_place(sketch_seed: bytes, site: str) -> bytes:
    return digest("jury place", sketch_seed, site)


def case(packed: bytes) -> bytes:
    return digest("case", packed)


def sketch_share(case: bytes, dealer: str, juror: str, salted_share: Bytes) -> bytes:
    return digest("sketch share", case, dealer, juror, salted_share)


def dealing_challenge(case: bytes, dealer: str, commitments: bytes) -> bytes:
    return digest("dealing challenge", case, dealer, commitments)


def juror_binding(case: bytes, dealer: str, juror: str) -> bytes:
    return frame("for a juror", case, dealer, juror)


def envelope_key(seed: bytes, binding: bytes) -> bytes:
    return derive(seed, "envelope key", binding)


def jury_request(case: bytes, request: bytes) -> bytes:
    return digest("jury request", case, request)


def lock_pad(secret: bytes, step: str, transcript: bytes, author: str, holder: str) -> bytes:
    return derive(secret, "lock pad", step, transcript, author, holder)


def statement_mac(secret: bytes, sender: str, recipient: str, label: str, digest_: bytes) -> bytes:
    return derive(secret, "statement mac", sender, recipient, label, digest_)


def sketch_sum(context: bytes, sketch: bytes) -> bytes:
    """Return the hash that stands for the summed sketches, so that the audit log holds none."""
    return digest("sketch sum", context, sketch)


def transcript(context: bytes, verdict: bytes) -> bytes:
    return digest("transcript", context, verdict)


def claim_hash(transcript: bytes, claim: bytes) -> bytes:
    return digest("claim", transcript, claim)
