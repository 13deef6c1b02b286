"""The coordinator's checks of seeds and shares, and how it comes by each seed that it needs."""

from collections.abc import Collection, Mapping

from secagg.crypto import shamir
from secagg.crypto.hashing import DIGEST_BYTES
from secagg.crypto.masks import Mask
from secagg.crypto.sealing import ENCRYPT_OVERHEAD
from secagg.errors import RoundAborted, VerificationError
from secagg.protocol import derivations
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.lock import Lock
from secagg.protocol.messages import Seeds, Shares, Upload
from secagg.protocol.steps import Step
from secagg.protocol.terms import Terms
from secagg.protocol.wire import Packet

SeedsBySite = Mapping[str, Mapping[str, bytes]]
_MOST_LOCKED = 64  # to open all locks takes time in the cube of the sites


def check_upload(terms: Terms, upload: Upload, packet: Packet, value_bytes: int) -> None:
    site, values = upload.sender, terms.size - (terms.relayed_words if packet.via else 0)
    if len(packet.bulk) != values * value_bytes:
        raise VerificationError(f"it has {len(packet.bulk)} bytes, not {values * value_bytes}")
    seeds = terms.seeds_of(site)
    if upload.commitments.keys() != set(seeds):
        raise VerificationError("it does not commit to each of its seeds")
    size = len(seeds) * shamir.SHARE_BYTES + ENCRYPT_OVERHEAD
    sizes = {holder: len(bundle.sealed) for holder, bundle in upload.shares.items()}
    if sizes != dict.fromkeys(terms.neighbours(site), size):
        raise VerificationError("it does not deal shares to each of its neighbours")


def disagreeing(uploads: Mapping[str, Upload]) -> list[tuple[str, str]]:
    """Return the pairs of sites whose commitments to the seed that they share differ."""
    return [
        (site, other)
        for site, said in uploads.items()
        for other, own in said.commitments.items()
        if site < other and other in uploads and uploads[other].commitments.get(site) != own
    ]


def check_seeds(terms: Terms, accepted: Collection[str], upload: Upload, reply: Seeds) -> None:
    if reply.seeds.keys() != set(terms.releasable(reply.sender, accepted)):
        raise VerificationError("it does not hold the seeds that were asked for")
    if not _as_committed(terms, upload, reply.seeds):
        raise VerificationError("it holds a seed other than the one committed to")


def check_shares(
    terms: Terms, accepted: Collection[str], vanished: Mapping[str, Upload], reply: Shares
) -> None:
    """Raise unless a holder's shares have the hashes that their dealers signed."""
    holder = reply.sender
    for dealer, entries in reply.shares.items():
        if dealer not in vanished or holder not in vanished[dealer].shares:
            raise VerificationError(f"it holds shares of {dealer}, which were not asked for")
        seeds, wanted = terms.seeds_of(dealer), terms.releasable(dealer, accepted)
        hashed = derivations.share_hashes(terms.upload_context, dealer, holder, entries)
        hashes = [
            share_hash if other in wanted else entry
            for other, entry, share_hash in zip(seeds, entries, hashed, strict=False)
        ]
        signed = vanished[dealer].shares[holder].digest
        whole = len(entries) == len(seeds) and all(len(each) == DIGEST_BYTES for each in hashes)
        if not whole or derivations.shares_digest(hashes) != signed:
            raise VerificationError(f"it altered the shares of {dealer}")


def seeds_lock(terms: Terms, transcript: bytes) -> Lock | None:
    """Return the lock on seeds that leave with a confirmation, if so few vote that it pays."""
    if len(terms.voters) > _MOST_LOCKED:
        return None
    return Lock(Step.UNMASK, transcript, terms.voters, terms.quorum)


def unlocked(ledger: Ledger) -> dict[str, Packet]:
    """Return the replies to `unmask` that came with the confirmations, as far as they open."""
    lock = seeds_lock(ledger.terms, ledger.transcript)
    opened = lock.open(ledger.locked_seeds()) if lock else {}
    return {site: Packet(Step.UNMASK, ledger.scope.round, own) for site, own in opened.items()}


def vanished_uploads(ledger: Ledger) -> dict[str, Upload]:
    """Return the uploads of the accepted sites that did not reveal their seeds."""
    silent = (site for site in ledger.accepted if not ledger.has_answered(Step.UNMASK, site))
    return {site: ledger.reply(Upload, site) for site in silent}


def all_seeds(ledger: Ledger) -> SeedsBySite:
    """Return the seeds that each accepted site revealed, or would have."""
    seeds = {site: reply.seeds for site, reply in ledger.replies(Seeds).items()}
    shares = ledger.replies(Shares)
    for site, upload in vanished_uploads(ledger).items():
        seeds[site] = recover_seeds(ledger, upload, shares)
    return seeds


def recover_seeds(
    ledger: Ledger, upload: Upload, replies: Mapping[str, Shares]
) -> dict[str, bytes]:
    """Rebuild a vanished site's seeds. If that fails, the round ends and the site may be blamed."""
    terms, dealer, needed = ledger.terms, upload.sender, ledger.party.plan.colluders + 1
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
        # With fewer answers it was an outage. With enough, the holders may still be at fault.
        if len(replies.keys() & upload.shares.keys()) >= needed:
            ledger.suspend(dealer, f"it {fault}")
        raise RoundAborted(f"{dealer} {fault}")
    chosen, wanted = sorted(held)[:needed], terms.releasable(dealer, ledger.accepted)
    seeds = {
        other: shamir.combine({number: held[number][index] for number in chosen})
        for index, other in enumerate(terms.seeds_of(dealer))
        if other in wanted
    }
    if not _as_committed(terms, upload, seeds):
        fault = "dealt shares that do not give its seeds"
        ledger.name_liar(dealer, f"it {fault}")
        raise RoundAborted(f"{dealer} {fault}")
    return seeds


def masks_of(seeds: SeedsBySite) -> list[Mask]:
    return [Mask(seed, other < site) for site in seeds for other, seed in seeds[site].items()]


def _as_committed(terms: Terms, upload: Upload, seeds: Mapping[str, bytes]) -> bool:
    return all(
        derivations.seed_commitment(terms.upload_context, upload.sender, other, seed)
        == upload.commitments[other]
        for other, seed in seeds.items()
    )
