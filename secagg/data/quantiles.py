"""The census of trees and of statistics: quantiles and bins, from secure sums of counts.

Each pass counts every column afresh, on a ruler that is finer where the last pass found a quantile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from secagg.data import ruler
from secagg.data.census import MOST_PARTS, Bins, Census, Span, Statistics
from secagg.data.ruler import Measured
from secagg.errors import PeerError
from secagg.protocol.plan import COORDINATOR
from secagg.tensors.layout import Array, Tensors

LARGEST = 2.0**126  # a number beyond it counts as this one
_COUNTS = "counts"  # one tensor for all, or its announced sizes would tell of each column
_TOLERANCE = 0.004  # the share of a series that may lie in one cell with a quantile
_MOST_SPANS = 300


@dataclass(frozen=True)
class Quantiles(Census):
    """Finds bins for every column, and quantiles for every series.

    The columns are the numbers and then the categories, with NaN for no value. A series is a
    number column over all rows or, after that, over the rows of one class.
    """

    numbers: int
    categories: Sequence[int]  # how many each has
    classes: int  # that have series of their own
    shares: Sequence[float]  # at which the quantiles are
    bins: int
    least: int  # rows in a bin, or in a series that has quantiles
    most_passes: int

    @property
    def passes(self) -> tuple[str, ...]:
        return tuple(f"quantiles {number + 1}" for number in range(self.most_passes))

    def part(self, columns: Array, labels: Array, known: Statistics) -> Tensors:
        """Return one site's counts. `columns` has a row for each column."""
        groups = [slice(None), *(labels == label for label in range(self.classes))]
        series = (column[rows] for column in columns[: self.numbers] for rows in groups)
        counts = [np.array([columns.shape[1]]), *map(ruler.count, self._rulers(known), series)]
        return {_COUNTS: np.concatenate([*counts, *self.of_categories(columns)], dtype=np.float64)}

    def of_categories(self, columns: Array) -> Iterator[Array]:
        """Yield how many rows have each category, column by column."""
        for column, size in zip(columns[self.numbers :], self.categories, strict=True):
            yield np.bincount(column[~np.isnan(column)].astype(int), minlength=size)

    def blank(self, what: str, known: Statistics) -> Tensors:
        return self.part(np.zeros((self.numbers + len(self.categories), 0)), np.zeros(0), known)

    def fault(self, what: str, total: Tensors, known: Statistics, most_rows: float) -> str | None:
        rows, parts = self._split(total, known)
        if rows > most_rows:
            return f"the sites counted {rows:,} rows, and the plan declares {most_rows:,.0f}"
        if rows < 1 or any(part.min() < 0 or part.sum() > rows for part in parts):
            return "a site gave counts that no table has"
        return None

    def after(self, what: str, total: Tensors, known: Statistics) -> Statistics:
        rows, parts = self._split(total, known)
        series = list(map(Measured, self._rulers(known), parts))
        stride = 1 + self.classes
        spans = [self._closer(each, place % stride == 0) for place, each in enumerate(series)]
        finished = known.passes + 1 == self.most_passes or all(
            parts == 1 for own in spans for _, _, parts in own
        )
        if not finished:
            return Statistics(passes=known.passes + 1, spans=spans)
        bins = [self._bins(each, rows) for each in series[::stride]]
        bins += [Bins(shares=self._shown(counts.tolist(), rows)) for counts in parts[len(series) :]]
        quantiles = [
            [each.quantile(share) for share in self.shares] if each.total >= self.least else []
            for each in series
        ]
        return Statistics(passes=self.most_passes, rows=rows, bins=bins, quantiles=quantiles)

    def medians(self, known: Statistics) -> list[float | None]:
        """Return each number column's, if it has enough values."""
        place = list(self.shares).index(0.5)
        return [own[place] if own else None for own in known.quantiles[:: 1 + self.classes]]

    def require_bins(self, known: Statistics) -> None:
        """A site checks what the coordinator says that the census found."""
        sizes = [len(own.cuts) + 1 for own in known.bins[: self.numbers]] + list(self.categories)
        if (
            [len(own.shares) - 1 for own in known.bins] != sizes
            or len(sizes) != self.numbers + len(self.categories)
            or any(size > self.bins for size in sizes[: self.numbers])
            or any(own.cuts != sorted(own.cuts) for own in known.bins)
            or len(known.quantiles) != self.numbers * (1 + self.classes)
            or any(len(own) not in (0, len(self.shares)) for own in known.quantiles)
        ):
            raise PeerError(COORDINATOR, "sent bins that do not fit the plan")

    def _rulers(self, known: Statistics) -> Iterator[Array]:
        spans = known.spans or [[]] * (self.numbers * (1 + self.classes))
        if len(spans) != self.numbers * (1 + self.classes) or any(
            len(own) > _MOST_SPANS or sum(span[2] for span in own) > 2 * MOST_PARTS for own in spans
        ):
            raise PeerError(COORDINATOR, "asked for counts that do not fit the plan")
        return map(ruler.marks_of, spans)

    def _split(self, total: Tensors, known: Statistics) -> tuple[int, list[Array]]:
        sizes = [1, *(2 * len(marks) + 1 for marks in self._rulers(known)), *self.categories]
        rows, *parts = np.split(np.rint(total[_COUNTS]), np.cumsum(sizes)[:-1])
        return int(rows[0]), parts

    def _closer(self, series: Measured, has_bins: bool) -> list[Span]:
        # Sites see the spans, which would close in on the single values of a small series.
        if series.total < self.least:
            return [(0.0, 0.0, 1)]
        cells = [series.cells_at(np.array(self.shares))]
        cells += [series.even_cells(self.bins)] * has_bins
        return series.closer(np.concatenate(cells), _TOLERANCE)

    def _bins(self, series: Measured, rows: int) -> Bins:
        if not series.total:
            return Bins(shares=self._shown([0], rows))
        cuts, counts = series.cuts(self.bins, self.least)
        return Bins(cuts=cuts, shares=self._shown(counts, rows))

    def _shown(self, counts: list[int], rows: int) -> list[float]:
        """Return each bin's share, to two digits. Sites see these, so a small count is left out."""
        return [
            float(f"{count / rows:.2g}") if count >= self.least else 0.0
            for count in (rows - sum(counts), *counts)
        ]


def binned(columns: Array, bins: Sequence[Bins], numbers: int) -> Array:
    """Return the bin of each value. Like `columns`, it has a row for each column."""
    found = np.empty(columns.shape, np.int16)
    for place, (values, own) in enumerate(zip(columns, bins, strict=True)):
        index = np.searchsorted(narrowed(own.cuts), narrowed(values)) if place < numbers else values
        found[place] = np.where(np.isnan(values), 0, index + 1)
    return found


def narrowed(values: Array | Sequence[float]) -> Array:
    """Return numbers as 32-bit floats, which is how XGBoost compares them in an exported model."""
    return np.clip(values, -LARGEST, LARGEST).astype(np.float32)
