"""A run's or a comparison's report: one page, with no script, that asks the network for nothing."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from secagg.errors import ConfigError
from secagg.reports.charts import (
    PAGE,
    LineChart,
    Stretch,
    calibration_chart,
    line_chart,
    site_maps,
    stretches,
)
from secagg.reports.comparison import Group, StoredRun, read_groups
from secagg.reports.figures import (
    NAMES,
    ComparisonTable,
    metrics_among,
    shown,
    step_costs,
)
from secagg.reports.guarantees import guarantees, protection
from secagg.reports.importance import importance
from secagg.runs.results import REPORT
from secagg.storage.disk import write_public

_MOST_TILES = 6


@dataclass(frozen=True)
class Tile:
    name: str
    value: str
    note: str


def write_run_report(folder: Path) -> Path:
    run = StoredRun.read(folder)
    charts, abreast = score_charts(run)
    warnings = [warning for report in run.summary.rounds for warning in report.warnings]
    calibrated = next((each for each in reversed(run.summary.rounds) if each.calibration), None)
    return _write(
        "run.html",
        folder / REPORT,
        name=folder.resolve().name,
        run=run,
        tiles=_tiles(run),
        charts=charts,
        abreast=abreast,
        calibrated=calibrated,
        calibration=calibrated and calibration_chart(calibrated.calibration, (PAGE - 24) // 2),
        importance=importance(folder, run.config.data) if run.config.trees else {},
        maps=site_maps(run),
        reasons=reasons_by_site(run),
        voids=[report for report in run.summary.rounds if report.status == "void"],
        warnings=list(dict.fromkeys(warnings)),
        steps=step_costs(run),
        guarantees=guarantees(run),
    )


def write_comparison_report(folders: Sequence[Path], out: Path) -> Path:
    if out.is_dir():
        raise ConfigError(f"{out} is a folder: give --out a file's name")
    groups = read_groups(folders)
    table = ComparisonTable.of(groups)
    runs = [run for group in groups for run in group.runs]
    charts = [
        line_chart(score, [(group.name, group.series(score)) for group in groups], PAGE, 320)
        for score in table.scores
    ]
    dearest = {
        name: max((cost.mean for group in groups if (cost := group.figure(name))), default=0)
        for name in ("seconds_per_round", "bytes_per_round")
    }
    return _write(
        "comparison.html",
        out,
        groups=groups,
        table=table,
        charts=charts,
        dearest=dearest,
        completed=len(runs),
        simulated=sum(run.simulated for run in runs),
    )


def score_charts(run: StoredRun) -> tuple[list[LineChart], int]:
    """Return a chart of each metric over the rounds, and how many of them stand abreast."""
    alone, metrics = Group("", run.config, [run]), metrics_among(run.figures)
    abreast = 2 if len(metrics) in (1, 2, 4) else 3
    width = (PAGE - 24 * (abreast - 1)) // abreast
    return [line_chart(name, [("", alone.series(name))], width, 190) for name in metrics], abreast


def score_tiles(run: StoredRun, most: int) -> list[Tile]:
    names = metrics_among(run.figures)[:most]
    return [_tile(run, name, f"after round {max(run.series(name))}") for name in names]


def _tile(run: StoredRun, name: str, note: str) -> Tile:
    return Tile(NAMES.get(name, name), shown(name, run.figures[name]), note)


def _tiles(run: StoredRun) -> list[Tile]:
    notes = {}
    honest = set(run.sites) - run.attackers
    for name, sites in (("attackers_caught", run.attackers), ("honest_wronged", honest)):
        counts = run.verdicts(sites)
        judged = counts["excluded"] + counts["accepted"]
        notes[name] = f"{counts['excluded']:,} of {judged:,} site-rounds"
    notes |= {"seconds_per_round": "on average", "bytes_per_round": "all parties, both ways"}
    others = [_tile(run, name, note) for name, note in notes.items() if name in run.figures]
    return score_tiles(run, _MOST_TILES - len(others)) + others


def reasons_by_site(run: StoredRun) -> dict[str, list[Stretch]]:
    """By site, everything that was said of it. Not being sampled needs no explaining."""
    said = {(report.round, site) for report in run.summary.rounds for site in report.excluded}
    reasons = defaultdict(list)
    for site in run.sites:
        for stretch in stretches(run, site, run.summary.rounds):
            if stretch.kind == "flagged" or (stretch.first, site) in said:
                reasons[site].append(stretch)
    return reasons


def render(template: str, **values: object) -> bytes:
    """Return a page in which every value is escaped, and so stays text."""
    return _templates().get_template(template).render(values).encode(errors="replace")


@cache
def source_hash(name: str) -> str:
    """A page's policy names its style sheet or script so, and no other can be slipped in."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(render(name)).digest()).decode()}'"


def _write(template: str, out: Path, **values: object) -> Path:
    write_public(out, render(template, **values))
    return out


@cache
def _templates() -> Environment:
    pages = Environment(
        loader=PackageLoader("secagg.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals.update(shown=shown, protection=protection, source_hash=source_hash, PAGE=PAGE)
    return pages
