"""The coordinator's side of masks: it checks what sites hand in, and unmasks the sum."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

import numpy as np

from secagg.crypto import shamir
from secagg.crypto.hashing import DIGEST_BYTES, Bytes
from secagg.crypto.masks import WORD, Mask, Masker, Words
from secagg.crypto.sealing import ENCRYPT_OVERHEAD
from secagg.errors import RoundAborted, VerificationError
from secagg.protocol import derivations
from secagg.protocol.messages import Seeds, Shares, Upload
from secagg.protocol.terms import Terms
from secagg.tensors.parallel import in_parts

SeedsBySite = Mapping[str, Mapping[str, bytes]]


class BadDealer(RoundAborted):
    """An accepted site's seeds could not be recovered, though enough holders answered."""

    def __init__(self, site: str, fault: str, *, proven: bool) -> None:
        super().__init__(f"{site} {fault}")
        self.site = site
        self.fault = fault
        self.proven = proven  # by its own signature; otherwise the holders may be at fault


def check_upload(terms: Terms, upload: Upload, hidden: Bytes) -> None:
    site = upload.sender
    if len(hidden) != terms.size * WORD.itemsize:
        raise VerificationError(f"it has {len(hidden)} bytes, not {terms.size * WORD.itemsize}")
    seeds = terms.seeds_of(site)
    if upload.commitments.keys() != set(seeds):
        raise VerificationError("it does not commit to each of its seeds")
    size = len(seeds) * shamir.SHARE_BYTES + ENCRYPT_OVERHEAD
    sizes = {holder: len(bundle.sealed) for holder, bundle in upload.shares.items()}
    if sizes != dict.fromkeys(terms.neighbours(site), size):
        raise VerificationError("it does not deal shares to each of its neighbours")


def check_seeds(terms: Terms, accepted: Collection[str], upload: Upload, reply: Seeds) -> None:
    if reply.seeds.keys() != set(terms.releasable(reply.sender, accepted)):
        raise VerificationError("it does not hold the seeds that were asked for")
    if not _as_committed(terms, upload, reply.seeds):
        raise VerificationError("it holds a seed other than the one committed to")


def check_shares(
    terms: Terms, accepted: Collection[str], vanished: Mapping[str, Upload], reply: Shares
) -> None:
    """Dealers signed the hashes of their shares, so a share that fails here is the holder's lie."""
    holder = reply.sender
    for dealer, entries in reply.shares.items():
        if dealer not in vanished or holder not in vanished[dealer].shares:
            raise VerificationError(f"it holds shares of {dealer}, which were not asked for")
        seeds, wanted = terms.seeds_of(dealer), terms.releasable(dealer, accepted)
        hashed = derivations.share_hashes(terms.context, dealer, holder, entries)
        hashes = [
            share_hash if other in wanted else entry
            for other, entry, share_hash in zip(seeds, entries, hashed, strict=False)
        ]
        signed = vanished[dealer].shares[holder].digest
        whole = len(entries) == len(seeds) and all(len(each) == DIGEST_BYTES for each in hashes)
        if not whole or derivations.shares_digest(hashes) != signed:
            raise VerificationError(f"it altered the shares of {dealer}")


def recover_seeds(
    terms: Terms, accepted: Collection[str], upload: Upload, replies: Mapping[str, Shares]
) -> dict[str, bytes]:
    dealer, needed = upload.sender, terms.plan.colluders + 1
    held = {
        number: replies[holder].shares[dealer]
        for number, holder in enumerate(terms.neighbours(dealer))
        if holder in replies and dealer in replies[holder].shares
    }
    if len(held) < needed:
        fault = (
            f"vanished after it was accepted, and {len(held)} of the {needed} shares needed to "
            "recover its seeds came in"
        )
        if len(replies.keys() & upload.shares.keys()) < needed:  # an outage, and nobody's fault
            raise RoundAborted(f"{dealer} {fault}")
        raise BadDealer(dealer, fault, proven=False)
    chosen, wanted = sorted(held)[:needed], terms.releasable(dealer, accepted)
    seeds = {
        other: shamir.combine({number: held[number][index] for number in chosen})
        for index, other in enumerate(terms.seeds_of(dealer))
        if other in wanted
    }
    if not _as_committed(terms, upload, seeds):
        raise BadDealer(dealer, "dealt shares that do not give its seeds", proven=True)
    return seeds


def open_sum(terms: Terms, uploads: Iterable[Bytes], seeds: SeedsBySite) -> Words:
    """Every site waits for this, so it uses every core."""
    total = np.zeros(terms.size, WORD)
    for hidden in uploads:
        in_parts(terms.size, partial(_add, total, np.frombuffer(hidden, WORD)))
        del hidden  # before the next one is read
    in_parts(terms.size, lambda part: remove_masks(total[part], seeds, part.start))
    return total


def remove_masks(words: Words, seeds: SeedsBySite, start: int = 0) -> None:
    masks = (Mask(seed, other < site) for site in seeds for other, seed in seeds[site].items())
    Masker((-mask for mask in masks), start).apply(words)


def _add(total: Words, hidden: Words, part: slice) -> None:
    total[part] += hidden[part]


def _as_committed(terms: Terms, upload: Upload, seeds: Mapping[str, bytes]) -> bool:
    return all(
        derivations.seed_commitment(terms.context, upload.sender, other, seed)
        == upload.commitments[other]
        for other, seed in seeds.items()
    )
