"""The test of single tensors: no site may spend all of its allowance on one of them."""

import numpy as np

from secagg.errors import printable
from secagg.filters.observation import Floats, Observation, times


def outsized_tensors(seen: Observation, length_limit: float, peak_limit: float) -> dict[int, str]:
    """Return the sites that change some tensor by far more than the median site does."""
    if (sizes := seen.tensors) is None or not sizes.lengths.any():
        return {}
    counts = np.maximum(sizes.counts, 1)
    chance = np.exp(2.5 / np.sqrt(counts))  # a few values can be small at most sites by chance
    found = {}
    for values, per_value, limit, words in (
        (sizes.peaks, np.ones(len(counts)), peak_limit, "a value in {} changes by {} the median"),
        (sizes.lengths, np.sqrt(counts), length_limit, "{} changes by {} the median length"),
    ):
        ratios = values / _usual(values, per_value)
        excess = ratios / (limit * chance * seen.allowances[:, None])
        for site in np.flatnonzero(excess.max(axis=1) > 1).tolist():
            worst = int(excess[site].argmax())
            name = repr(printable(sizes.names[worst][-200:]))
            found[site] = words.format(name, times(ratios[site, worst]))
    return found


def _usual(values: Floats, per_value: Floats) -> Floats:
    """Return each tensor's median. One that most sites leave alone may move as the others do."""
    medians = np.median(values, axis=0)
    moved = medians > 0
    typical = np.median((medians / per_value)[moved]) if moved.any() else np.inf
    return np.where(moved, medians, typical * per_value)
