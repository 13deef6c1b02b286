"""The seeds of a site's masks: it commits to them, deals shares, and releases what is allowed."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from secagg.crypto import shamir
from secagg.crypto.masks import Mask, Masker
from secagg.crypto.sealing import decrypt, encrypt
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol.messages import SealedShares
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.session import Link
from secagg.protocol.terms import Terms
from secagg.tensors.layout import spans


@dataclass(frozen=True)
class Masking:
    """One site's seeds in one round: its self seed, and a pair seed for each neighbour."""

    terms: Terms
    site: str
    self_seed: bytes = field(repr=False)
    links: Mapping[str, Link] = field(repr=False)

    def seed(self, other: str) -> bytes:
        if other == self.site:
            return self.self_seed
        return derivations.pair_seed(self.links[other].secret, self.terms.context)

    def masker(self) -> Masker:
        others = self.terms.seeds_of(self.site)
        return Masker(Mask(self.seed(other), subtract=other < self.site) for other in others)

    def commitments(self) -> dict[str, bytes]:
        context = self.terms.context
        return {
            other: derivations.seed_commitment(context, self.site, other, self.seed(other))
            for other in self.terms.seeds_of(self.site)
        }

    def deal_shares(self) -> dict[str, SealedShares]:
        holders = self.terms.neighbours(self.site)
        threshold = self.terms.plan.colluders + 1
        by_seed = [
            shamir.split(self.seed(other), len(holders), threshold)
            for other in self.terms.seeds_of(self.site)
        ]
        return {
            holder: SealedShares(
                sealed=encrypt(self._shares_key(self.site, holder), b"".join(shares)),
                digest=derivations.shares_digest(self._hashes(self.site, holder, shares)),
            )
            for holder, shares in zip(holders, zip(*by_seed, strict=True), strict=True)
        }

    def release_seeds(self, accepted: Collection[str]) -> dict[str, bytes]:
        return {other: self.seed(other) for other in self.terms.releasable(self.site, accepted)}

    def release_shares(
        self, dealt: Mapping[str, SealedShares], accepted: Collection[str]
    ) -> dict[str, tuple[bytes, ...]]:
        released = {}
        for dealer, bundle in dealt.items():
            if dealer not in accepted or dealer not in self.terms.neighbours(self.site):
                raise PeerError(
                    COORDINATOR, f"asked for shares of {dealer}, who is not an accepted neighbour"
                )
            # Shares that do not open are the dealer's fault, and must not silence this holder.
            with suppress(VerificationError):
                released[dealer] = self._open(dealer, bundle, accepted)
        return released

    def _open(
        self, dealer: str, bundle: SealedShares, accepted: Collection[str]
    ) -> tuple[bytes, ...]:
        plain = decrypt(self._shares_key(dealer, self.site), bundle.sealed)
        shares = [plain[span] for span in spans(len(plain), shamir.SHARE_BYTES)]
        hashes = self._hashes(dealer, self.site, shares)
        seeds = self.terms.seeds_of(dealer)
        whole = len(plain) == len(seeds) * shamir.SHARE_BYTES
        if not whole or derivations.shares_digest(hashes) != bundle.digest:
            raise VerificationError("the shares are not those that their dealer signed")
        allowed = self.terms.releasable(dealer, accepted)
        return tuple(
            share if other in allowed else share_hash
            for other, share, share_hash in zip(seeds, shares, hashes, strict=True)
        )

    def _shares_key(self, dealer: str, holder: str) -> bytes:
        secret = self.links[holder if dealer == self.site else dealer].share_secret
        return derivations.shares_key(secret, self.terms.context, dealer, holder)

    def _hashes(self, dealer: str, holder: str, shares: Iterable[bytes]) -> list[bytes]:
        return derivations.share_hashes(self.terms.context, dealer, holder, shares)
