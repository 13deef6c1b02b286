"""Finding the values at given ranks from counts alone, with no range known beforehand.

A ruler is a sorted array of marks. Cell 2i + 1 holds the values that equal mark i, and cell 2i
those between it and the mark before. Marks are short decimals, so a value that people typed ends
up on a mark, and is then known exactly.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from secagg.data.census import MOST_PARTS, Span
from secagg.tensors.layout import Array

_POSITIVE = np.array(
    [float(f"{digit}e{power}") for power in range(-9, 16) for digit in range(1, 10)]
)
_FIRST = np.concatenate([-_POSITIVE[::-1], [0.0], _POSITIVE])
_FINEST = 1e-13  # of a value; a float cannot count finer steps up to it
_SMALLEST, _LARGEST = 1e-290, 1e290


def marks_of(spans: Sequence[Span]) -> Array:
    """Return the ruler for these spans. With none, it has each number of one significant digit."""
    if not spans:
        return _FIRST
    return np.unique(np.concatenate([_marks_in(*span) for span in spans]))


def round_step(least: float) -> tuple[int, int]:
    """Return the digit (1, 2, 5 or 10) and the power of ten of the first step that is no less."""
    power = math.floor(math.log10(least))
    return next(d for d in (1, 2, 5, 10) if d * 10.0**power >= least * 0.999), power


def multiples(low: float, high: float, digit: int, power: int) -> Array:
    """Return the step's multiples from `low` to `high`, each as its decimal would be read."""
    step = digit * 10.0**power
    whole = digit * np.arange(math.floor(low / step), math.ceil(high / step) + 1, dtype=np.float64)
    values = whole * 10.0**power if power >= 0 else whole / 10.0**-power
    return np.asarray(values[(low <= values) & (values <= high)])


def _marks_in(low: float, high: float, parts: int) -> Array:
    ends, size = np.array([low, high]), max(abs(low), abs(high))
    if parts == 1 or not _SMALLEST < size < _LARGEST or low >= high:
        return ends
    step = round_step(max((high - low) / parts, size * _FINEST))
    return np.concatenate([ends, multiples(low, high, *step)])


def count(marks: Array, values: Array) -> Array:
    """Return how many of the values each cell holds. NaN is in none."""
    known = values[~np.isnan(values)]
    cells = np.searchsorted(marks, known, "left") + np.searchsorted(marks, known, "right")
    return np.bincount(cells, minlength=2 * len(marks) + 1)


@dataclass(frozen=True)
class Measured:
    """One series of values, as the counts in a ruler's cells. Ranks begin at 0."""

    marks: Array
    counts: Array

    @cached_property
    def up_to(self) -> Array:
        return np.cumsum(self.counts)

    @property
    def total(self) -> int:
        return int(self.up_to[-1])

    def ends(self, cell: int) -> tuple[float, float]:
        """Return a cell's range. The outermost reach a thousand times as far as the ruler."""
        marks = self.marks
        if cell == 0:
            return max(marks[0] - MOST_PARTS * abs(marks[0]), -_LARGEST), marks[0]
        if cell == 2 * len(marks):
            return marks[-1], min(marks[-1] + MOST_PARTS * abs(marks[-1]), _LARGEST)
        return marks[(cell - 1) // 2], marks[cell // 2]

    def cells_at(self, shares: Array) -> Array:
        """Return the cells of the two values between which each quantile lies."""
        ranks = shares * (self.total - 1)
        return np.searchsorted(self.up_to, [np.floor(ranks), np.ceil(ranks)], "right").reshape(-1)

    def quantile(self, share: float) -> float:
        """Return the quantile as pandas defines it, with a cell's values taken as evenly spread."""
        below, part = divmod(share * (self.total - 1), 1)
        low, high = (self._value(min(rank, self.total - 1)) for rank in (below, below + 1))
        return float(f"{low + part * (high - low):.14g}")

    def closer(self, cells: Array, tolerance: float) -> list[Span]:
        """Return spans that cut up those of the cells that hold more than that share of values."""
        wanted = Counter(cells.tolist())
        coarse = {c for c in wanted if c % 2 == 0 and self.counts[c] > tolerance * self.total}
        asked, spans = sum(wanted[cell] for cell in coarse), []
        for cell, times in sorted(wanted.items()):
            low, high = self.ends(cell)
            parts = MOST_PARTS * times // asked if cell in coarse else 1
            spans.append((float(low), float(high), parts))
        return spans

    def even_cells(self, bins: int) -> Array:
        """Return the cell at which each of about that many bins of like size ends.

        A value that many rows share counts as one bin's worth, so the other values get the rest.
        """
        sizes = self.counts.astype(np.float64)
        for _ in range(8):
            sizes[1::2] = np.minimum(sizes[1::2], sizes.sum() / bins)
        return np.asarray(sizes.cumsum().searchsorted(np.arange(1, bins) * sizes.sum() / bins))

    def cuts(self, bins: int, least: int) -> tuple[list[float], list[int]]:
        """Return the marks at which all but the last bin end, and how many values each bin has.

        Unless there is only one bin, each has at least `least`.
        """
        cuts, up_to = [], [0]
        for mark in np.unique(self.even_cells(bins) // 2).clip(max=len(self.marks) - 1).tolist():
            below = int(self.up_to[2 * mark + 1])
            if min(below - up_to[-1], self.total - below) >= least:
                cuts.append(float(self.marks[mark]))
                up_to.append(below)
        return cuts, np.diff([*up_to, self.total]).tolist()

    def _value(self, rank: float) -> float:
        cell = int(np.searchsorted(self.up_to, rank, "right"))
        low, high = self.ends(cell)
        return low + (high - low) * float(1 - (self.up_to[cell] - rank - 0.5) / self.counts[cell])
