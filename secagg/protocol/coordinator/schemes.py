"""The two ways to get from hidden uploads to their sum, behind one interface."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from secagg.crypto import ckks
from secagg.crypto.checksum import CHECKSUM_BYTES
from secagg.crypto.masks import WORD, Words
from secagg.crypto.sealing import SEAL_OVERHEAD
from secagg.errors import RoundAborted, VerificationError
from secagg.protocol import messages as say
from secagg.protocol.coordinator import unmasking
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.plan import REFEREE
from secagg.protocol.steps import Step
from secagg.protocol.wire import Packet, Statement

Next = tuple[Step, Sequence[str]]


class CheckFailed(RoundAborted):
    """The sum is not what the accepted sites said it would be, so one of them spoiled it."""


class Scheme(Protocol):
    def check_upload(self, upload: say.Upload, packet: Packet) -> None: ...

    def require_enough(self, step: Step, answered: Sequence[str]) -> None:
        """End the round as soon as too few sites are left to open a sum."""

    def begin_opening(self, present: Sequence[str]) -> Next:
        """The first step after the verdict."""

    def go_on(self, step: Step, answered: Sequence[str]) -> Next | None:
        """The step after `step`, or None when the sum can be had."""

    def total(self) -> Words: ...


class Masks:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def check_upload(self, upload: say.Upload, packet: Packet) -> None:
        unmasking.check_upload(self._ledger.terms, upload, packet.bulk)

    def require_enough(self, step: Step, answered: Sequence[str]) -> None:
        cohort = len(self._ledger.terms.cohort)
        if len(answered) < (needed := self._ledger.party.plan.quorum(cohort)):
            raise RoundAborted(
                f"too few sites are left: {len(answered)} of {cohort} answered {step}, "
                f"and it takes {needed} to confirm a verdict"
            )

    def begin_opening(self, present: Sequence[str]) -> Next:
        return Step.CONFIRM, present

    def go_on(self, step: Step, answered: Sequence[str]) -> Next | None:
        if step is Step.CONFIRM:
            self.require_enough(step, answered)
            return Step.UNMASK, answered
        if step is Step.UNMASK and not set(self._ledger.accepted) <= set(answered):
            return Step.RECOVER, answered
        return None

    def total(self) -> Words:
        ledger = self._ledger
        return unmasking.open_sum(ledger.terms, map(ledger.hidden, ledger.accepted), self.seeds())

    def seeds(self) -> unmasking.SeedsBySite:
        """What each accepted site revealed, or would have."""
        ledger = self._ledger
        seeds = {site: reply.seeds for site, reply in ledger.replies(say.Seeds).items()}
        shares = ledger.replies(say.Shares)
        for site, upload in ledger.vanished_uploads().items():
            seeds[site] = unmasking.recover_seeds(ledger.terms, ledger.accepted, upload, shares)
        return seeds


class Ciphertexts:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def check_upload(self, upload: say.Upload, packet: Packet) -> None:
        count = self._ledger.terms.ciphertexts
        ckks.check_ciphertexts(packet.bulk, count)
        if len(upload.checksums) != count * CHECKSUM_BYTES + SEAL_OVERHEAD:
            raise VerificationError("it does not hold one checksum for each ciphertext")
        # It goes on to the referee, who allows no room for shares.
        if len(packet.message) > Statement.max_bytes(0) + len(upload.checksums):
            raise VerificationError("it holds more than its checksums")

    def require_enough(self, step: Step, answered: Sequence[str]) -> None:
        self._ledger.require_minimum(answered, f"answered {step}")

    def begin_opening(self, present: Sequence[str]) -> Next:
        ledger = self._ledger
        size = ledger.terms.ciphertexts * ckks.ciphertext_bytes()
        try:
            ledger.keep_encrypted_sum(ckks.add(map(ledger.hidden, ledger.accepted)), size)
        except VerificationError as error:
            raise CheckFailed(str(error)) from None
        return Step.OPEN, [REFEREE]

    def go_on(self, step: Step, answered: Sequence[str]) -> Next | None:
        return None

    def total(self) -> Words:
        if self._ledger.reply(say.Opened, REFEREE).sum is None:
            raise CheckFailed(
                "the referee found that the sum does not match the sites' checksums: a site sent a "
                "ciphertext under another key, or a wrong checksum"
            )
        return np.frombuffer(self._ledger.hidden(REFEREE), WORD)


def scheme_of(ledger: Ledger) -> Scheme:
    return Ciphertexts(ledger) if ledger.party.plan.encrypted else Masks(ledger)
