"""Blame's arithmetic: a site's upload, less all its masks, must have the sketch that it reported.

Masks are uniform, so all of this is modulo 2³². With a `coordinate`, as under a jury, it is done
on that one number of the sketches.
"""

from collections.abc import Collection, Iterator

import numpy as np

from secagg.crypto.hashing import SEED_BYTES, derive
from secagg.crypto.masks import CHUNK, WORD, Mask, Masker, Words
from secagg.protocol import derivations
from secagg.protocol.messages import Claims
from secagg.protocol.terms import Terms
from secagg.tensors import sketch
from secagg.tensors.layout import Group, spans


def claim_bytes(terms: Terms, coordinate: int | None) -> int:
    """Return the size of one claim: a word for each number in the sketches, and a salt."""
    numbers = sketch.SIZE * len(terms.layout.groups) if coordinate is None else 1
    return numbers * WORD.itemsize + SEED_BYTES


def partners(terms: Terms, accepted: Collection[str], site: str) -> tuple[str, ...]:
    """The neighbours whose masks were not revealed, in the order of the site's claims."""
    return tuple(other for other in terms.neighbours(site) if other in accepted)


def wrapped(values: sketch.Sketch, coordinate: int | None = None) -> bytes:
    return (values if coordinate is None else values[[coordinate]]).astype(WORD).tobytes()


def mask_claim(
    terms: Terms, sketch_seed: bytes, pair_seed: bytes, coordinate: int | None = None
) -> bytes:
    masker = Masker([Mask(pair_seed)])  # which runs on from one group into the next

    def chunks(group: Group) -> Iterator[Words]:
        for span in spans(group.size, CHUNK):
            chunk = np.zeros(span.stop - span.start, WORD)
            masker.apply(chunk)
            yield chunk

    # Unsalted, a claim's public hash would let the coordinator test guesses of the site's update.
    salt = derive(pair_seed, "claim salt")
    return wrapped(terms.sketch_groups(sketch_seed, chunks), coordinate) + salt


def adds_up(
    terms: Terms,
    accepted: Collection[str],
    said: Claims,
    claims: bytes,
    residual: bytes,
    reported: bytes,
) -> bool:
    """Return whether a site's reported sketch and its claims sum to its residual.

    The residual is the sketch of its upload, less the masks whose seeds were revealed.
    """
    site, others = said.sender, partners(terms, accepted, said.sender)
    size = claim_bytes(terms, said.coordinate)
    if len(claims) != len(others) * size:
        return False
    total = sketch.from_bytes(reported).copy()
    for other, span in zip(others, spans(len(claims), size), strict=True):
        if derivations.claim_hash(said.transcript, claims[span]) != said.hashes.get(other):
            return False
        total += np.frombuffer(claims[span], WORD, len(total)) * np.int64(-1 if other < site else 1)
    return wrapped(total) == residual
