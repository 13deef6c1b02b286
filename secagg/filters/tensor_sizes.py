"""The test of single tensors: no site may spend all of its allowance on one of them."""

import numpy as np
from numpy.typing import NDArray

from secagg.errors import printable
from secagg.filters.observation import Floats, Observation, TensorSizes, times
from secagg.filters.survey import Reasons, Survey

_FEW_VALUES = 4
_LONGEST = 6  # times the median length of that tensor's change; its largest value may be twice that
_LOPSIDED = 2.5  # honest sites reach 1.7 on a CNN, a ResNet and a transformer
_MANY_TENSORS = 8


def outsized_tensors(seen: Observation) -> dict[int, str]:
    """Return the sites that change some parameter tensor by far more than the median site does."""
    if (sizes := seen.tensors) is None:
        return {}
    return over_limits(sizes, room(seen)[:, None] * _LONGEST * chance(sizes))


def lopsided_tensors(survey: Survey) -> Reasons:
    """Return the sites that change one tensor by far more than they change their other tensors.

    An honest site whose data differ moves most of a deep model further, and not one tensor alone.
    """
    if (sizes := survey.seen.tensors) is None:
        return {}
    medians, roots = np.median(sizes.lengths, axis=0), np.sqrt(np.maximum(sizes.counts, 1))
    if np.count_nonzero(moved := medians > 0) < _MANY_TENSORS:
        return {}
    overall = np.median(sizes.lengths[:, moved] / medians[moved], axis=1).clip(1)
    multiples = moved * sizes.lengths / _usual(sizes.lengths, roots, floored=moved)
    # The whole allowance, since a factor that starts at zero grows with the square of the steps.
    limits = _LOPSIDED * overall * survey.seen.allowances
    # A site that was caught must come well back, or it would pass in every other round.
    limits *= 1 - 0.3 * survey.recall("lopsided")
    excess = multiples / np.outer(limits, chance(sizes))
    survey.remember("lopsided", 1.0 * (excess.max(axis=1) > 1))
    reason = "{} changes by {} the median length, and most other tensors by at most {}"
    return {
        site: reason.format(
            _name(sizes, worst), times(multiples[site, worst]), times(overall[site])
        )
        for site, worst in enumerate(excess.argmax(axis=1).tolist())
        if excess[site, worst] > 1
    }


def room(seen: Observation) -> Floats:
    """Return the factor by which each site's weight widens a limit on part of its update.

    It is less than the allowance, since these limits already lie far above an honest change, and a
    large site's change counts for more in the mean.
    """
    return np.asarray(np.maximum(np.sqrt(seen.allowances), seen.allowances / 2))


def over_limits(
    sizes: TensorSizes,
    limits: Floats,
    free_lengths: Floats | float = 0.0,
    free_peaks: Floats | float = 0.0,
) -> dict[int, str]:
    """Return the sites with a tensor whose length is over `limits` times the median.

    The limit on a tensor's largest value is twice as high. Sizes up to the free ones always pass.
    """
    if not sizes.lengths.any():
        return {}
    roots, found = np.sqrt(np.maximum(sizes.counts, 1)), {}
    for values, per_value, bars, free, words in (
        (sizes.peaks, roots**0, 2 * limits, free_peaks, "a value in {} changes by {} the median"),
        (sizes.lengths, roots, limits, free_lengths, "{} changes by {} the median length"),
    ):
        # The bias of two classes is in effect one number, and its median passes through zero.
        ratios = values / _usual(values, per_value, sizes.counts <= _FEW_VALUES)
        excess = np.where(values > free, ratios / bars, 0)
        for site in np.flatnonzero(excess.max(axis=1) > 1).tolist():
            worst = int(excess[site].argmax())
            found[site] = words.format(_name(sizes, worst), times(ratios[site, worst]))
    return found


def chance(sizes: TensorSizes) -> Floats:
    """Return how much each limit widens: a few values can be small at most sites by chance."""
    return np.asarray(np.exp(2.5 / np.sqrt(np.maximum(sizes.counts, 1))))


def _name(sizes: TensorSizes, index: int) -> str:
    return repr(printable(sizes.names[index][-200:]))


def _usual(values: Floats, per_value: Floats, floored: NDArray[np.bool_]) -> Floats:
    """Return each tensor's median. One that most sites leave alone may move as the others do."""
    medians = np.median(values, axis=0)
    moved = medians > 0
    typical = np.median((medians / per_value)[moved]) if moved.any() else np.inf
    # A bias before a batch norm moves only by rounding, and so by very uneven amounts.
    floors = typical * per_value * np.where(floored, 0.5, 0.01)
    return np.where(moved, np.maximum(medians, floors), typical * per_value)
