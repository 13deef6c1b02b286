"""Whether a few sites' announced sizes would round another's update away.

A sum without that update would show the sites that remain, though it counts as one of more.
"""

import math
import statistics
from collections.abc import Iterable

from secagg.protocol.scales import Segment
from secagg.protocol.terms import Terms

_MOST_INFLATION = 16


def coarseners(terms: Terms, sites: Iterable[str]) -> dict[str, str]:
    """Return who makes the step too coarse for the update of one of `sites`, with the reason."""
    if terms.plan.privacy:  # which fixes every size
        return {}
    floats, found = terms.tensors[: len(terms.layout.floats)], dict[str, str]()
    least = [each.fewest_steps / terms.scale(each) for each in floats]
    # A site counts as having at least the mean weight, so that a small weight alone is no ground.
    # Colluders could claim any weight, so theirs must not raise that mean.
    most = sorted(terms.weights.values(), reverse=True)[terms.plan.colluders]
    mean_weight = statistics.fmean(min(weight, most) for weight in terms.weights.values())
    for site in sites:
        weight, own = max(terms.weights[site], mean_weight), [each.bounds[site] for each in floats]
        usual = statistics.median_low([size for size in own if size] or [0.0])
        for segment, size, needed in zip(floats, own, least, strict=True):
            if 0 < weight * size < needed and (giant := _giant(terms, segment, usual)):
                found.setdefault(
                    giant,
                    f"announced a change to {segment.slot.name!r} so large that the change of "
                    f"{site} would be rounded away",
                )
    return found


def _giant(terms: Terms, segment: Segment, usual: float) -> str | None:
    """Return the site that takes most of the range, if the colluders alone could have taken it.

    A change like the victim's `usual` one to other tensors is no attack: a site may hardly move a
    head that only one other trains.
    """
    weights, bounds = terms.weights, segment.bounds
    cap = max(usual, sorted(bounds.values(), reverse=True)[terms.plan.colluders])
    fair = math.fsum(weights[site] * min(bound, cap) for site, bound in bounds.items())
    if segment.total(weights, bounds) < _MOST_INFLATION * fair:
        return None
    return max(bounds, key=lambda site: weights[site] * (bounds[site] - cap))
