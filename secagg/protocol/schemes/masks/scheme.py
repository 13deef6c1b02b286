"""The scheme of masks, put together from each party's part. The referee's is only in blame."""

from typing import ClassVar

from secagg.crypto.hashing import Bytes
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.protocol.referee.state import BlameInputs, RefereeRound, Unsealed
from secagg.protocol.schemes.interface import CoordinatorPart, Logged, RefereePart, Scheme, SitePart
from secagg.protocol.schemes.masks import claims
from secagg.protocol.schemes.masks.coordinator import MasksAtCoordinator
from secagg.protocol.schemes.masks.cover import Cover, KeyStreams
from secagg.protocol.schemes.masks.site import MasksAtSite
from secagg.protocol.site.round import SiteRound
from secagg.protocol.steps import Step
from secagg.protocol.terms import RoundSetup, Terms
from secagg.protocol.wire import Statement


class MasksAtReferee(RefereePart):
    """Keeps the accepted sketches, since it alone could check the sites' claims against them."""

    def allow(self, setup: RoundSetup, terms: Terms, verdict: say.Verdict, plain: Unsealed) -> None:
        if terms.plan.filtered:
            transcript = derivations.transcript(terms.context, verdict.digest)
            sketches = {site: plain["sketch", site] for site in verdict.accepted}
            self.round.change(
                blame=BlameInputs(setup=setup, transcript=transcript, sketches=sketches)
            )

    def answer(self, step: Step, request: Statement, digest: bytes, bulk: Bytes) -> Statement:
        if not isinstance(request, say.Arbitration):
            return super().answer(step, request, digest, bulk)
        round_, party, liars = self.round, self.round.party, []
        if (kept := round_.state.blame) is None:
            raise PeerError(COORDINATOR, "asked for blame in a round with no sketches to check")
        terms = Terms(party.plan, party.plan_digest, kept.setup)
        for site, signed in request.claims.items():
            said = round_.verify_peer(say.Claims, signed, site)
            known = kept.sketches.keys() & request.residuals.keys()
            if said.transcript != kept.transcript or site not in known:
                raise PeerError(
                    COORDINATOR, f"forwarded claims of {site} that are not part of this case"
                )
            plain = round_.unseal("claims", terms.context, site, said.claims)
            if plain is None or not claims.adds_up(
                terms, kept.sketches, said, plain, request.residuals[site], kept.sketches[site]
            ):
                liars.append(site)
        return round_.say(say.Finding, liars=tuple(liars))


class Masks(Scheme):
    """A self mask and pairwise masks, whose seeds are released once a quorum has confirmed."""

    cover: ClassVar[Cover] = KeyStreams()
    method, participle = "masks", "masked"
    promise = "Updates are masked, and only their sum is opened."

    def site(self, round_: SiteRound) -> SitePart:
        return MasksAtSite(round_, self.cover)

    def coordinator(self, ledger: Ledger) -> CoordinatorPart:
        return MasksAtCoordinator(ledger, self.cover)

    def referee(self, round_: RefereeRound) -> RefereePart:
        return MasksAtReferee(round_)

    def upload_bytes(self, terms: Terms) -> int:
        return terms.size * self.cover.value_bytes

    def must_remain(self, plan: Plan, cohort: int) -> int:
        return plan.quorum(cohort)

    def require_proof(self, terms: Terms, transcript: bytes, logged: Logged) -> None:
        confirmations = logged(say.Confirmation)
        for site, said in confirmations.items():
            if site not in terms.voters or said.transcript != transcript:
                raise VerificationError(f"{site} did not confirm its verdict")
        given, needed = len(confirmations), terms.quorum
        if given < needed:
            raise VerificationError(f"it has {given} of the {needed} confirmations that it needs")
