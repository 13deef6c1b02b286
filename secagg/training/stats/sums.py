"""What a site adds to the last sum of statistics: counts, and the sums for means and deviations.

All are whole numbers in one tensor. So the total is exact, however far apart the columns' units
are, and the size that a site announces says nothing of any one column.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secagg.data import ruler
from secagg.tensors.layout import Array

_BINS = 14  # at most, from the first quantile to the last
_DIGIT_BITS, _DIGITS, _FRACTION_BITS = 16, 32, 256
_FURTHEST = 1e30
MOMENTS = 2 * _DIGITS  # how many values follow a number column's counts


@dataclass(frozen=True)
class Grid:
    """A histogram's bins. Each holds its lower edge, and the two outermost have no end."""

    edges: Array
    step: float

    @classmethod
    def around(cls, quantiles: Sequence[float]) -> "Grid":
        low, high = min(quantiles, default=0.0), max(quantiles, default=0.0)
        size = max(abs(low), abs(high))
        if not (1e-100 < size < 1e100 or (quantiles and not size)):
            return cls(np.zeros(0), 1.0)
        span = max(high - low, size * 1e-9) if high > low else size or 1.0
        whole = all(each.is_integer() for each in quantiles)
        digit, power = ruler.round_step(max(span / _BINS, float(whole)))
        step = digit * 10.0**power
        reach = max(span / 2, step)
        return cls(ruler.multiples(low - reach, high + reach, digit, power), step)

    def __len__(self) -> int:
        return len(self.edges) + 1


def of_numbers(values: Array, grid: Grid, centre: float) -> Array:
    """Return the bins' counts, and then the sums of distances from `centre` and of squares."""
    known = values[~np.isnan(values)]
    counts = np.bincount(np.searchsorted(grid.edges, known, "right"), minlength=len(grid))
    with np.errstate(over="ignore"):
        # To refuse instead would tell a coordinator that chose the centre how many values it has.
        distances = (known - centre).clip(-_FURTHEST, _FURTHEST)
    sums = [float(each.sum()) for each in (distances, np.square(distances))]
    return np.concatenate([counts, *map(_digits, sums)])


def mean_and_deviation(moments: Array, count: int, centre: float) -> tuple[float, float]:
    """Return them from the sites' sums. The deviation is the sample's, as pandas has it."""
    first, second = map(_number, moments.reshape(2, _DIGITS))
    variance = max(second - first**2 / count, 0) / max(count - 1, 1)
    return centre + first / count, math.sqrt(variance)


def _digits(value: float) -> list[int]:
    whole = abs(round(math.ldexp(value, _FRACTION_BITS)))
    places = range(0, _DIGITS * _DIGIT_BITS, _DIGIT_BITS)
    return [(whole >> place) % 2**_DIGIT_BITS * (-1 if value < 0 else 1) for place in places]


def _number(digits: Array) -> float:
    whole: int = sum(int(each) << (_DIGIT_BITS * place) for place, each in enumerate(digits))
    return whole / (1 << _FRACTION_BITS)
