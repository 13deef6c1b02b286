"""The parts of a report that the live page shows, cut to a size that a long run cannot outgrow."""

from dataclasses import dataclass, replace
from typing import Self

from secagg.reports.charts import LineChart, SiteMap, Stretch, site_maps
from secagg.reports.comparison import StoredRun
from secagg.reports.pages import Tile, reasons_by_site, score_charts, score_tiles
from secagg.runs.results import RoundReport

_LATEST_ROUNDS = 60
_LATEST_REASONS = 5  # of each site
_LATEST_TROUBLES = 10
_SCORES = 3


@dataclass(frozen=True)
class History:
    """A run so far: its scores over all rounds, and who was left out of the latest ones."""

    run: StoredRun
    tiles: list[Tile]
    charts: list[LineChart]
    abreast: int
    maps: list[SiteMap]
    reasons: dict[str, list[Stretch]]
    voids: list[RoundReport]
    warnings: list[str]

    @classmethod
    def of(cls, run: StoredRun) -> Self:
        rounds = run.summary.rounds
        latest = run.summary.model_copy(update={"rounds": rounds[-_LATEST_ROUNDS:]})
        warnings = dict.fromkeys(warning for each in rounds for warning in each.warnings)
        return cls(
            run,
            score_tiles(run, _SCORES),
            *score_charts(run),
            site_maps(replace(run, summary=latest)),
            {site: said[-_LATEST_REASONS:] for site, said in reasons_by_site(run).items()},
            [each for each in rounds if each.status == "void"][-_LATEST_TROUBLES:],
            list(warnings)[-_LATEST_TROUBLES:],
        )
