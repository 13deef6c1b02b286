"""How one site's columns differ from the other sites'. The site works this out, and keeps it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secagg.data.census import Bins, Statistics
from secagg.data.quantiles import binned
from secagg.tensors.layout import Array

FAR = 0.6  # a wrong unit gives nearly 1, and hospitals with unlike patients less than 0.5
_FEWEST_VALUES = 10


@dataclass(frozen=True)
class Difference:
    """One column, here and elsewhere. `distance` is from 0, for alike, to 1, for no overlap."""

    column: str
    distance: float | None  # none if either side has too few values
    median_here: float | None
    median_of_all: float | None
    missing_here: float
    missing_elsewhere: float

    @property
    def warning(self) -> str | None:
        if self.distance is None or self.distance < FAR:
            return None
        far = f"the column {self.column!r} is far from the other sites'"
        if self.median_here is None or self.median_of_all is None:
            return f"{far}: check how its categories are coded"
        return (
            f"{far} (median {self.median_here:g} here, "
            f"{self.median_of_all:g} over all): check its unit, and how no value is written"
        )


def differences(
    names: Sequence[str], columns: Array, medians: Sequence[float | None], known: Statistics
) -> list[Difference]:
    """Compare a site's columns with the census. The first are numbers, and have `medians`."""
    found, places = [], binned(columns, known.bins, len(medians))
    for index, (name, bins) in enumerate(zip(names, known.bins, strict=True)):
        own, rest = _counts(places[index], bins, known.rows or 0)
        is_number, values = index < len(medians), columns[index][places[index] > 0]
        found.append(
            Difference(
                column=name,
                distance=_distance(own[1:], rest[1:], is_number),
                median_here=float(np.median(values)) if is_number and len(values) else None,
                median_of_all=medians[index] if is_number else None,
                missing_here=round(float(own[0] / own.sum()), 2),
                missing_elsewhere=round(float(rest[0] / max(rest.sum(), 1)), 2),
            )
        )
    return found


def _counts(places: Array, bins: Bins, rows: int) -> tuple[Array, Array]:
    """Return the rows in each bin, at this site and at the others."""
    own, whole = np.bincount(places, minlength=len(bins.shares)), np.array(bins.shares) * rows
    rest = whole - own
    return own, np.where(rest > 0.05 * whole, rest, 0)  # shares have two digits


def _distance(own: Array, rest: Array, in_order: bool) -> float | None:
    """For numbers it is Kolmogorov's distance, and for categories the total variation."""
    if min(own.sum(), rest.sum()) < _FEWEST_VALUES:
        return None
    gaps = own / own.sum() - rest / rest.sum()
    return round(float(abs(gaps.cumsum()).max() if in_order else abs(gaps).sum() / 2), 2)
