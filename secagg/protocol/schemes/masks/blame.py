"""Blame, under masks with a filter: after a failed check, find a site whose own word is false."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from secagg.crypto.masks import WORD, Masker
from secagg.errors import VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.enrolment import signed_half
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.schemes.masks import claims
from secagg.protocol.schemes.masks.unmasking import all_seeds, masks_of
from secagg.protocol.steps import Step
from secagg.protocol.wire import Statement

BLAME_STEPS = (Step.BLAME, Step.ARBITRATE, Step.DISPUTE)


class Investigation:
    """The coordinator's search for a liar, from the sites' claims about their masks."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._judge = JUDGES[ledger.party.plan.judge]
        self._coordinate = ledger.state.jury.coordinate

    def whom_to_ask(self, step: Step) -> Sequence[str] | None:
        ledger = self._ledger
        if step is Step.ARBITRATE:
            return self._judge.asked
        if step is Step.DISPUTE:
            return list(self._conflicts()) or None
        unmasked = [site for site in ledger.accepted if ledger.has_answered(Step.UNMASK, site)]
        return unmasked if ledger.state.failure else None

    def requests(self, step: Step, parties: Sequence[str]) -> dict[str, Statement]:
        ledger = self._ledger
        if step is Step.BLAME:
            return dict.fromkeys(parties, ledger.say(say.Blame, coordinate=self._coordinate))
        if step is Step.DISPUTE:
            conflicts = self._conflicts()
            return {
                site: ledger.say(say.Dispute, claims=ledger.all_signed(Step.BLAME, conflicts[site]))
                for site in parties
            }
        said = ledger.all_signed(Step.BLAME, ledger.answered(Step.BLAME))
        request = ledger.say(say.Arbitration, claims=said, residuals=self._residuals)
        return dict.fromkeys(parties, request)

    def end(self, step: Step) -> None:
        """Name the liars that a step has shown. If blame ends with none, suspend the silent."""
        ledger = self._ledger
        if step is Step.ARBITRATE:
            for site in self._judge.liars(ledger, self._adds_up):
                ledger.name_liar(site, "its upload and its masks do not add up to its sketch")
        elif step is Step.DISPUTE:
            self._settle_disputes()
        is_over = step is Step.DISPUTE or (step is Step.ARBITRATE and not self._conflicts())
        if is_over and not ledger.state.liars:
            silent = set(ledger.accepted) - set(ledger.answered(Step.BLAME))
            for site in silent | self._conflicts().keys() - set(ledger.answered(Step.DISPUTE)):
                ledger.suspend(site, "it did not answer when a failed round was looked into")

    def check_claims(self, said: say.Claims) -> None:
        ledger = self._ledger
        if (said.transcript, said.coordinate) != (ledger.transcript, self._coordinate):
            raise VerificationError("it is about another verdict or number")
        others = claims.partners(ledger.terms, ledger.accepted, said.sender)
        size = (
            len(others) * claims.claim_bytes(ledger.terms, self._coordinate) + self._judge.overhead
        )
        if said.hashes.keys() != set(others) or len(said.claims) != size:
            raise VerificationError("it does not hold one claim for each accepted neighbour")

    def check_disclosure(self, said: say.Disclosure) -> None:
        site = said.sender
        if said.halves.keys() != set(self._conflicts()[site]):
            raise VerificationError("it does not open the pair secrets that are in dispute")
        for other, (own, theirs) in said.halves.items():
            for dealer, recipient, half in ((site, other, own), (other, site, theirs)):
                dealt = say.Half.unpack(signed_half(self._ledger.store, dealer, recipient).body)
                if derivations.half_commitment(dealt.keys, dealer, half) != dealt.commitment:
                    raise VerificationError(
                        f"it holds a half other than the one that {dealer} dealt"
                    )

    def _adds_up(self, said: say.Claims, reported: bytes) -> bool:
        ledger, residual = self._ledger, self._residuals[said.sender]
        return claims.adds_up(ledger.terms, ledger.accepted, said, said.claims, residual, reported)

    @cached_property
    def _residuals(self) -> dict[str, bytes]:
        """The sketch of each upload, less the masks whose seeds were revealed."""
        ledger = self._ledger
        seeds, residuals = all_seeds(ledger), {}
        for site in ledger.answered(Step.BLAME):
            words = np.frombuffer(ledger.hidden(site), WORD, ledger.terms.layout.float_size).copy()
            Masker(-mask for mask in masks_of({site: seeds[site]})).apply(words)
            whole = ledger.terms.sketch_of(ledger.sketch_seed, words)
            residuals[site] = claims.wrapped(whole, self._coordinate)
        return residuals

    def _conflicts(self) -> dict[str, list[str]]:
        """For each site, the neighbours that claim another sketch for the mask that they share."""
        said = self._ledger.replies(say.Claims)
        unnamed = {
            site: own.hashes for site, own in said.items() if site not in self._ledger.state.liars
        }
        conflicts = {
            site: [
                other for other in own if other in unnamed and unnamed[other][site] != own[other]
            ]
            for site, own in unnamed.items()
        }
        return {site: others for site, others in conflicts.items() if others}

    def _settle_disputes(self) -> None:
        ledger = self._ledger
        said = ledger.replies(say.Claims)
        for site, disclosure in ledger.replies(say.Disclosure).items():
            for other, (own, theirs) in disclosure.halves.items():
                keys = say.Half.unpack(signed_half(ledger.store, site, other).body).keys
                secret = derivations.pair_secret(keys, {site: own, other: theirs})
                seed = derivations.pair_seed(secret, ledger.terms.upload_context)
                claim = claims.mask_claim(ledger.terms, ledger.sketch_seed, seed, self._coordinate)
                for one, partner in ((site, other), (other, site)):
                    if said[one].hashes[partner] != derivations.claim_hash(
                        ledger.transcript, claim
                    ):
                        ledger.name_liar(
                            one, f"it misstated the mask that it shares with {partner}"
                        )
