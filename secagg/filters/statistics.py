"""The test of running statistics, which applies beside every rule.

Honest sites' statistics move the same way, and further at a site that takes more steps. So a site
is judged by how far it moves each layer, and by how far it strays from the others' line.
"""

import numpy as np

from secagg.filters.observation import Observation, cosines_to_others, times, typical
from secagg.filters.tensor_sizes import over_limits, room

_LONGEST = 6  # times the median length of the whole group
_LAYER = 3  # times the median length in one layer
# Where most sites hardly move a layer, honest ones differ by 20× and more. So a layer's root mean
# square may always move this far, and one of its channels `_CHANNEL` times as far.
_FREE_MEAN = 0.25  # standard deviations
_FREE_VARIANCE = 0.5  # of its value
_CHANNEL = 8
_FURTHEST = 4  # times the median distance from the others' line
_CLOSE = 0.1  # of the median length; where sites agree more closely, distances are noise


def odd_statistics(seen: Observation) -> dict[str, str]:
    """Return the sites whose statistics are unlike the others', the furthest from them first."""
    count, usual = len(seen.sites), typical(seen.lengths)
    if 2 * np.count_nonzero(seen.lengths) <= count:
        return {}
    cosines = cosines_to_others(seen).clip(0, 1)
    off_line = seen.lengths * np.median(np.sqrt(1 - cosines**2), axis=1)
    distances = off_line / max(float(np.median(off_line)), _CLOSE * usual)
    found = _odd_layers(seen)
    for site in np.flatnonzero(distances > _FURTHEST * room(seen)).tolist():
        found[site] = f"statistics {times(distances[site])} the median distance from the others'"
    for site in np.flatnonzero(seen.lengths > _LONGEST * usual * seen.allowances).tolist():
        found[site] = f"statistics {times(seen.lengths[site] / usual)} the median length"
    oddness = np.maximum(distances / room(seen), seen.lengths / usual / seen.allowances)
    return {seen.sites[site]: found[site] for site in sorted(found, key=lambda s: -oddness[s])}


def _odd_layers(seen: Observation) -> dict[int, str]:
    if (sizes := seen.tensors) is None:
        return {}
    free = np.array([_FREE_MEAN if n.endswith("mean") else _FREE_VARIANCE for n in sizes.names])
    free_peaks = _CHANNEL * free / np.sqrt(np.maximum(sizes.counts, 1))
    return over_limits(sizes, _LAYER * room(seen)[:, None], free, free_peaks)
