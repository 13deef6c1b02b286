"""Blame, under masks with a filter: after a failed check, find a site whose own word is false."""

from collections.abc import Sequence

import numpy as np

from secagg.crypto.masks import WORD
from secagg.crypto.sealing import SEAL_OVERHEAD
from secagg.errors import VerificationError
from secagg.protocol import claims, derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.enrolment import signed_half
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.schemes import Masks, Next
from secagg.protocol.coordinator.unmasking import remove_masks
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.steps import Step
from secagg.tensors import sketch

BLAME_STEPS = (Step.BLAME, Step.ARBITRATE, Step.DISPUTE)


class Inquiry:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def begin(self) -> Next:
        ledger = self._ledger
        return Step.BLAME, [s for s in ledger.accepted if ledger.has_answered(Step.UNMASK, s)]

    def go_on(self, step: Step) -> Next | None:
        """The step after `step`, or None once the liars are named or the silent suspended."""
        ledger = self._ledger
        if step is Step.BLAME and ledger.party.plan.referee:
            return Step.ARBITRATE, [REFEREE]
        if step is Step.DISPUTE:
            self._settle_disputes()
        else:
            for site in self._inconsistent():
                ledger.name_liar(site, "its upload and its masks do not add up to its sketch")
            if disputants := self._conflicts():
                return Step.DISPUTE, list(disputants)
        if not ledger.state.liars:
            silent = set(ledger.accepted) - set(ledger.answered(Step.BLAME))
            for site in silent | self._conflicts().keys() - set(ledger.answered(Step.DISPUTE)):
                ledger.suspend(site, "it did not answer when a failed round was looked into")
        return None

    def arbitration(self) -> say.Arbitration:
        ledger = self._ledger
        sites = ledger.answered(Step.BLAME)
        return say.Arbitration.said(
            ledger.scope,
            COORDINATOR,
            claims=ledger.all_signed(Step.BLAME, sites),
            residuals=self._residuals(sites),
        )

    def disputes(self, sites: Sequence[str]) -> dict[str, say.Dispute]:
        ledger, conflicts = self._ledger, self._conflicts()
        return {
            site: say.Dispute.said(
                ledger.scope, COORDINATOR, claims=ledger.all_signed(Step.BLAME, conflicts[site])
            )
            for site in sites
        }

    def check_claims(self, said: say.Claims) -> None:
        ledger = self._ledger
        if said.transcript != ledger.transcript:
            raise VerificationError("it is about another verdict")
        others = claims.partners(ledger.terms, ledger.accepted, said.sender)
        size = len(others) * claims.CLAIM_BYTES + SEAL_OVERHEAD * bool(ledger.party.plan.referee)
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

    def _inconsistent(self) -> list[str]:
        ledger = self._ledger
        said = ledger.replies(say.Claims)
        if ledger.party.plan.referee:
            return [site for site in said if site in ledger.reply(say.Finding, REFEREE).liars]
        residuals = self._residuals(list(said))
        return [
            site
            for site, own in said.items()
            if not claims.adds_up(
                ledger.terms,
                ledger.accepted,
                own,
                own.claims,
                residuals[site],
                ledger.reply(say.SketchReport, site).sketch,
            )
        ]

    def _residuals(self, sites: Sequence[str]) -> dict[str, bytes]:
        ledger = self._ledger
        seeds, residuals = Masks(ledger).seeds(), {}
        for site in sites:
            words = np.frombuffer(ledger.hidden(site), WORD, ledger.terms.layout.float_size).copy()
            remove_masks(words, {site: seeds[site]})
            residuals[site] = claims.wrapped(
                sketch.sketch(ledger.sketch_seed, sketch.chunks_of(words))
            )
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
                seed = derivations.pair_seed(secret, ledger.terms.context)
                claim = claims.mask_claim(ledger.terms, ledger.sketch_seed, seed)
                for one, partner in ((site, other), (other, site)):
                    if said[one].hashes[partner] != derivations.claim_hash(
                        ledger.transcript, claim
                    ):
                        ledger.name_liar(
                            one, f"it misstated the mask that it shares with {partner}"
                        )
