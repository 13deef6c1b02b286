"""The scheme of masks, put together from each party's part."""

from secagg.errors import VerificationError
from secagg.protocol import messages as say
from secagg.protocol.plan import Plan
from secagg.protocol.schemes.interface import Logged, Scheme
from secagg.protocol.schemes.masks.coordinator import MasksAtCoordinator
from secagg.protocol.schemes.masks.referee import MasksAtReferee
from secagg.protocol.schemes.masks.site import MasksAtSite
from secagg.protocol.terms import Terms


class Masks(Scheme):
    """A self mask and pairwise masks, whose seeds are released once a quorum has confirmed."""

    site, coordinator, referee = MasksAtSite, MasksAtCoordinator, MasksAtReferee
    method, participle = "masks", "masked"
    promise = "Updates are masked, and only their sum is opened."

    def must_remain(self, plan: Plan, cohort: int) -> int:
        return plan.quorum(cohort)

    def require_proof(self, terms: Terms, transcript: bytes, logged: Logged) -> None:
        confirmations = logged(say.Confirmation)
        for site, said in confirmations.items():
            if site not in terms.cohort or said.transcript != transcript:
                raise VerificationError(f"{site} did not confirm its verdict")
        given, needed = len(confirmations), terms.plan.quorum(len(terms.cohort))
        if given < needed:
            raise VerificationError(f"it has {given} of the {needed} confirmations that it needs")
