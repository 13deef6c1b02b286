"""Where the marks of a report's charts go. The templates write the SVG, and escape every word."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from secagg.reports.comparison import Spread, StoredRun
from secagg.reports.figures import NAMES, SHARES
from secagg.runs.results import RoundReport
from secagg.training.scores import CalibrationPoint

PAGE = 880  # the width of the page's column, in the units of every chart
_ROUNDS_IN_A_MAP = 100
_LONGEST_LABEL = 24


@dataclass(frozen=True)
class Tick:
    at: float
    label: str


@dataclass(frozen=True)
class Curve:
    style: int
    name: str
    line: str
    band: str
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class LineChart:
    """Curves over the rounds or another `axis`, placed for the template to draw."""

    title: str
    width: int
    height: int
    left: int
    right: int
    across: list[Tick]
    up: list[Tick]
    curves: list[Curve]
    axis: str = "round"


def line_chart(
    metric: str, series: Sequence[tuple[str, Mapping[int, Spread]]], width: int, height: int
) -> LineChart:
    """At least one series has a point. An empty one keeps its place in the order of styles."""
    left, right, top, bottom = 46, width - 14, 10, height - 36
    spreads = [spread for _, points in series for spread in points.values()]
    levels = _levels(min(s.low for s in spreads), max(s.high for s in spreads), metric in SHARES)
    last = max(number for _, points in series for number in points)

    def x(number: int) -> float:
        return round(left + (right - left) * ((number - 1) / (last - 1) if last > 1 else 0.5), 1)

    def y(value: float) -> float:
        return round(bottom - (bottom - top) * ((value - levels[0]) / (levels[-1] - levels[0])), 1)

    curves = []
    for style, (name, points) in enumerate(series):
        if points:
            line = [(x(number), y(spread.mean)) for number, spread in points.items()]
            band = [(x(number), y(spread.high)) for number, spread in points.items()]
            band += [(x(number), y(spread.low)) for number, spread in points.items()][::-1]
            curves.append(Curve(style, name, _points(line), _points(band), line[-1:]))
    across = [Tick(x(number), str(number)) for number in _round_marks(1, last, width // 70)]
    up = [Tick(y(v), f"{v * 100:.4g}%" if metric in SHARES else f"{v:.5g}") for v in levels]
    return LineChart(NAMES.get(metric, metric), width, height, left, right, across, up, curves)


def calibration_chart(points: Sequence[CalibrationPoint], side: int) -> LineChart:
    """Return how often predictions came true by their probability, beside the ideal diagonal."""
    left, right, top, bottom = 46, side - 18, 10, side - 36
    levels = _levels(0, max(0.01, *(max(p.predicted, p.observed) for p in points)), share=True)

    def place(predicted: float, observed: float) -> tuple[float, float]:
        x, y = predicted / levels[-1], observed / levels[-1]
        return round(left + (right - left) * x, 1), round(bottom - (bottom - top) * y, 1)

    dots = [place(point.predicted, point.observed) for point in points]
    ideal = _points([place(0, 0), place(levels[-1], levels[-1])])
    curves = [Curve(1, "ideal", ideal, "", []), Curve(0, "this model", _points(dots), "", dots)]
    across, up = ([Tick(place(v, v)[n], f"{v * 100:.4g}%") for v in levels] for n in (0, 1))
    title, axis = "share that came true", "predicted probability"
    return LineChart(title, side, side, left, right, across, up, curves, axis)


@dataclass(frozen=True)
class Stretch:
    """Rounds in a row in which one site fared the same, for the same reason."""

    site: str
    first: int
    last: int
    kind: str  # a verdict, or "flagged"
    reason: str

    @property
    def rounds(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first} to {self.last}"


def stretches(run: StoredRun, site: str, reports: Sequence[RoundReport]) -> list[Stretch]:
    def fate(report: RoundReport) -> tuple[str, str]:
        verdict = run.verdict(report, site)
        if site in report.excluded:
            return verdict, report.excluded[site]
        if verdict == "absent":
            return verdict, "the round was void" if report.status == "void" else "not sampled"
        return ("flagged", report.flagged[site]) if site in report.flagged else (verdict, "")

    found = []
    for (kind, reason), alike in groupby(reports, fate):
        numbers = [report.round for report in alike]
        found.append(Stretch(site, numbers[0], numbers[-1], kind, reason))
    return found


@dataclass(frozen=True)
class MapRow:
    site: str
    label: str
    attacker: bool
    stretches: list[Stretch]


@dataclass(frozen=True)
class SiteMap:
    """A grid of sites by rounds, which shows how each site fared."""

    first: int
    last: int
    left: float
    cell_width: float
    cell_height: int
    across: list[int]
    rows: list[MapRow]

    def x(self, number: float) -> float:
        return round(self.left + (number - self.first) * self.cell_width, 1)

    def marks(self, stretch: Stretch) -> str:
        """A shape in each cell, so that the map can be read without its colours."""
        r = round(min(self.cell_width, self.cell_height, 14) * 0.27, 1)
        d = 2 * r
        shape = {
            "excluded": f"m-{r} -{r}l{d} {d}m0 -{d}l-{d} {d}",
            "flagged": f"m-{r} {r}h{d}l-{r} -{d}z",
            "absent": f"m-{r} 0h{d}",
        }[stretch.kind]
        numbers = range(stretch.first, stretch.last + 1)
        return "".join(f"M{self.x(n + 0.5)} {self.cell_height / 2}{shape}" for n in numbers)


def site_maps(run: StoredRun) -> list[SiteMap]:
    """A long run gets several, since a narrower cell could not hold its shape."""
    rounds, maps = run.summary.rounds, []
    labels = {
        site: site if len(site) <= _LONGEST_LABEL else f"{site[: _LONGEST_LABEL - 1]}…"
        for site in run.sites
    }
    height = 22 if len(labels) <= 20 else 15 if len(labels) <= 50 else 11
    left = 18 + 7 * max(map(len, labels.values())) + 10 * bool(run.attackers)
    for start in range(0, len(rounds), _ROUNDS_IN_A_MAP):
        part = rounds[start : start + _ROUNDS_IN_A_MAP]
        width = min((PAGE - left - 8) / min(len(rounds), _ROUNDS_IN_A_MAP), 60)
        first, last = part[0].round, part[-1].round
        rows = [
            MapRow(site, label, site in run.attackers, stretches(run, site, part))
            for site, label in labels.items()
        ]
        maps.append(SiteMap(first, last, left, width, height, _round_marks(first, last, 20), rows))
    return maps


def _points(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in points)


def _step(least: float) -> float:
    """The smallest of 1, 2 and 5 times a power of ten that is no less."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * 0.999)


def _levels(low: float, high: float, share: bool) -> list[float]:
    if high - low <= 1e-4 * max(abs(high), 1e-9):
        margin = abs(high) / 20 or 0.1
        low, high = low - margin, high + margin
        if share and 0 <= low + margin <= 1:
            low, high = max(low, 0), min(high, 1)
    step = _step((high - low) / 5)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def _round_marks(first: int, last: int, most: int) -> list[int]:
    step = round(_step(max((last - first + 1) / most, 1)))
    return [first, *(n for n in range(first + max(step // 2, 1), last + 1) if n % step == 0)]
