"""A site's part in blame: it vouches for its masks, and opens a pair secret that is in dispute."""

from collections.abc import Collection, Mapping

from secagg.errors import PeerError
from secagg.protocol import claims
from secagg.protocol.messages import Claims
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.site.masking import Masking


def mask_claims(
    masking: Masking, accepted: Collection[str], sketch_seed: bytes
) -> dict[str, bytes]:
    if not masking.terms.plan.filtered or masking.site not in accepted:
        raise PeerError(COORDINATOR, "asked for blame from a site with no accepted sketch")
    return {
        other: claims.mask_claim(masking.terms, sketch_seed, masking.seed(other))
        for other in claims.partners(masking.terms, accepted, masking.site)
    }


def require_conflicts(
    site: str, transcript: bytes, own: Mapping[str, bytes], theirs: Mapping[str, Claims]
) -> None:
    """Two honest sites claim the same for their mask, so a conflict proves the other hostile."""
    for other, said in theirs.items():
        ours, its = own.get(other), said.hashes.get(site)
        if said.transcript != transcript or ours is None or its is None or ours == its:
            raise PeerError(
                COORDINATOR, f"asked for the secret shared with {other}, with no conflict"
            )
