"""The result of `secagg stats` for people: two CSV files, and a page with plots."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from secagg.reports.pages import render
from secagg.storage.disk import write_public
from secagg.storage.model_file import MODEL
from secagg.storage.spreadsheet import write_csv
from secagg.training.stats.description import SHARES, Bin, Column, Description, Series

SUMMARIES, COUNTS, PAGE = "statistics.csv", "counts.csv", "statistics.html"
_FIGURES = ("count", "missing", "mean", "deviation")
_QUANTILES = [f"{share:.0%}" for share in SHARES]


@dataclass(frozen=True)
class Bar:
    """A histogram's bar. Its place and sizes are shares of the plot's."""

    left: float
    width: float
    height: float | None  # none if its count is hidden
    title: str


def write_statistics(folder: Path) -> Description:
    """Write the three files beside the model's, which holds the result. Return that result."""
    found = Description.read(folder / MODEL)
    each = [
        (column, group, series)
        for column in found.columns
        for group, series in zip(["", *found.classes], column.series, strict=False)
    ]
    summaries = (
        [column.name, group, *(getattr(series, name) for name in _FIGURES), *_quantiles(series)]
        for column, group, series in each
    )
    write_csv(folder / SUMMARIES, ["column", "class", *_FIGURES, *_QUANTILES], summaries)
    counts = (
        [column.name, group, *cell, count]
        for column, group, series in each
        for cell, count in zip(_cells(column), series.counts, strict=True)
    )
    write_csv(folder / COUNTS, ["column", "class", "category", "from", "below", "count"], counts)
    helpers = {"bars": _bars, "figure": _figure, "quantiles": _quantiles}
    write_public(folder / PAGE, render(PAGE, found=found, shares=_QUANTILES, **helpers))
    return found


def _quantiles(series: Series) -> list[float | None]:
    return [*series.quantiles] or [None] * len(SHARES)


def _cells(column: Column) -> Iterator[tuple[str | None, float | None, float | None]]:
    yield from ((category, None, None) for category in column.categories or ())
    yield from ((None, each.low, each.high) for each in column.bins)


def _bars(column: Column, series: Series) -> list[Bar]:
    """Return bars whose areas are as the counts, since some bins are wider than others."""
    pairs, steps = list(zip(column.bins, series.counts, strict=True)), 0
    whole = sum(each.steps for each in column.bins)
    tallest = max(((count or 0) / each.steps for each, count in pairs), default=0) or 1
    bars = []
    for each, count in pairs:
        height = None if count is None else count / each.steps / tallest
        title = f"{_range(each)}: {'hidden' if count is None else f'{count:,}'}"
        bars.append(Bar(steps / whole, each.steps / whole, height, title))
        steps += each.steps
    return bars


def _range(own: Bin) -> str:
    ends = (("from", own.low), ("below", own.high))
    return ", ".join(f"{word} {_figure(end)}" for word, end in ends if end is not None) or "all"


def _figure(value: float | None) -> str:
    if value is None:
        return "—"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
