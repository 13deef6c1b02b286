"""The test of running statistics, which applies beside every rule.

Honest sites' statistics move the same way, and further at a site that takes more steps. So a site
is judged by how far it moves each layer, and by how far it strays from the others' line.
"""

import numpy as np

from secagg.filters.observation import Observation, cosines_to_others, times, typical
from secagg.filters.tensor_sizes import chance, over_limits, room
from secagg.tensors.running_statistics import log_name, variance_beside

_LONGEST = 6  # times the median length of the whole group
_LAYER = 3  # times the median length in one layer
# Where most sites hardly move a layer, honest ones differ by 20× and more. So a layer's root mean
# square may always move this far, and one of its channels `_CHANNEL` times as far.
_FREE_MEAN = 0.25  # standard deviations
_FREE_VARIANCE = 0.5  # of its value
_FREE_LOG = 0.75  # so that a variance may halve, as under a scanner with less contrast
_CHANNEL = 8
_OTHER = 6  # times the median length, for a tensor that is neither a mean nor a variance
_FEW_VALUES = 6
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
    if not _has_few_values(seen):
        for site in np.flatnonzero(distances > _FURTHEST * room(seen)).tolist():
            far = times(distances[site])
            found[site] = f"statistics {far} the median distance from the others'"
        for site in np.flatnonzero(seen.lengths > _LONGEST * usual * seen.allowances).tolist():
            found[site] = f"statistics {times(seen.lengths[site] / usual)} the median length"
    oddness = np.maximum(distances / room(seen), seen.lengths / usual / seen.allowances)
    return {seen.sites[site]: found[site] for site in sorted(found, key=lambda s: -oddness[s])}


def _odd_layers(seen: Observation) -> dict[int, str]:
    if (sizes := seen.tensors) is None:
        return {}
    names, roots = set(sizes.names), np.sqrt(np.maximum(sizes.counts, 1))
    variances = np.array([log_name(name) in names for name in sizes.names])
    logs = np.isin(sizes.names, [log_name(name) for name in sizes.names])
    means = np.array([variance_beside(name) in names for name in sizes.names])
    free = np.where(variances | logs, _FREE_VARIANCE, _FREE_MEAN)
    free_lengths = np.where(logs, _FREE_LOG, free)
    # Nothing is known of how other statistics move, so they get a parameter's wide limits.
    limits = np.where(variances | logs | means, _LAYER, _OTHER * chance(sizes))
    return over_limits(sizes, limits * room(seen)[:, None], free_lengths, _CHANNEL * free / roots)


def _has_few_values(seen: Observation) -> bool:
    """Return whether a usual change lies in so few values that it is long or askew by chance."""
    if (sizes := seen.tensors) is None:
        return False
    medians = np.median(sizes.lengths, axis=0)
    parts = (medians / medians.max()) ** 2 if medians.any() else medians
    return bool(parts.sum() ** 2 < _FEW_VALUES * (parts**2 / np.maximum(sizes.counts, 1)).sum())
