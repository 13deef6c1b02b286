"""A lock on an answer, which opens only if enough members were asked the very same thing.

A member encrypts its answer under a fresh key, and shares that key among the other members. Each
share is encrypted under a pad that only the two of them can derive, and that depends on the step
and the transcript. With its answer, each member publishes the pads that it holds for the others,
for its own transcript only. So a quorum needs no trip of its own to confirm a request.
"""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from secagg.crypto import shamir
from secagg.crypto.hashing import SEED_BYTES
from secagg.crypto.sealing import decrypt, encrypt
from secagg.errors import Declined, VerificationError
from secagg.protocol import derivations
from secagg.protocol.messages import Locked
from secagg.protocol.session import Link


@dataclass(frozen=True)
class Lock:
    """An answer under this lock opens once `quorum` of `members`, its author included, have shut
    theirs in the same step on the same transcript. That must cover the members and the quorum."""

    step: str
    transcript: bytes
    members: Sequence[str]
    quorum: int

    def can_shut(self, links: Mapping[str, Link]) -> bool:
        return len(links.keys() & self.members) >= self.quorum - 1

    def shut(self, site: str, links: Mapping[str, Link], answer: bytes) -> Locked:
        key = secrets.token_bytes(SEED_BYTES)
        shares = shamir.split(key, len(self.members), self.quorum - 1)
        held = {
            peer: each for peer, each in zip(self.members, shares, strict=True) if peer in links
        }
        if not self.can_shut(links):
            raise Declined(
                f"it shares a secret with {len(held)} sites, and needs {self.quorum - 1}"
            )

        def pad(peer: str, author: str, holder: str) -> bytes:
            secret = links[peer].share_secret
            return derivations.lock_pad(secret, self.step, self.transcript, author, holder)

        return Locked(
            answer=encrypt(key, answer),
            shares={peer: encrypt(pad(peer, site, peer), share) for peer, share in held.items()},
            pads={peer: pad(peer, peer, site) for peer in held},
        )

    def open(self, locked: Mapping[str, Locked]) -> dict[str, bytes]:
        """Return each answer that the others' pads open. A false pad costs only its own share."""
        answers = {}
        for site, own in locked.items():
            shares: dict[int, bytes] = {}
            for number, peer in enumerate(self.members):
                pad = locked[peer].pads.get(site) if peer in locked else None
                if pad and peer in own.shares and len(shares) < self.quorum - 1:
                    with suppress(VerificationError):
                        shares[number] = decrypt(pad, own.shares[peer])
            with suppress(VerificationError):
                answers[site] = decrypt(shamir.combine(shares), own.answer)
        return answers
