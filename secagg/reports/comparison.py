"""Runs read back from their folders: their figures, and which of them belong together."""

import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from secagg.config.schema import Config
from secagg.enrolment.planning import site_names
from secagg.errors import ConfigError, describe, printable
from secagg.protocol.plan import REFEREE
from secagg.runs.results import LINKS, SUMMARY, SWEEP, RoundReport, Summary
from secagg.storage.model_file import RESOLVED
from secagg.transports.links import LinkReport

Verdict = Literal["accepted", "excluded", "absent"]

_JUDGE_NOBODY = ("median", "trimmed-mean", "pooled", "alone")
_OF_THE_TASK = {"data", "task", "model", "sites"}


@dataclass(frozen=True)
class StoredRun:
    """A finished or stopped run, read back from its folder of results."""

    folder: Path
    config: Config
    summary: Summary
    links: list[LinkReport]

    @classmethod
    def read(cls, folder: Path, *, with_links: bool = True) -> Self:
        """Read a run's folder, without importing code or opening files that its config names."""
        if not folder.is_dir():
            raise ConfigError(f"{folder}: there is no such folder")
        path = folder / RESOLVED
        try:
            config = Config.model_validate(tomllib.loads(path.read_text("utf-8")))
            path = folder / SUMMARY
            summary = Summary.model_validate_json(path.read_bytes())
            path = folder / LINKS
            # What follows the last newline is a line that a crash cut short.
            lines = path.read_bytes().split(b"\n")[:-1] if with_links and path.exists() else []
            links = [LinkReport.model_validate_json(line) for line in lines]
        except FileNotFoundError:
            raise ConfigError(f"{folder} is not a run's folder: it has no {path.name}") from None
        except (OSError, ValueError) as error:
            raise _unreadable(path, error) from None
        return cls(folder, config, summary, links[: len(summary.rounds)])

    @cached_property
    def sites(self) -> list[str]:
        """In the plan's order. Of a deployment's sites, only those that the run ever named."""
        seen = {trip.site for link in self.links for trip in link.trips} - {REFEREE}
        for report in self.summary.rounds:
            seen.update(report.accepted, report.excluded)
        seen -= set(self.summary.relays)
        numbered = site_names(self.config.sites)
        return numbered if seen <= set(numbered) else sorted(seen)

    @property
    def simulated(self) -> bool:
        return not self.summary.deployed

    @cached_property
    def attackers(self) -> set[str]:
        count = self.config.attack.count
        return set(self.sites[-count:]) if count else set()

    def verdict(self, report: RoundReport, site: str) -> Verdict:
        if site in report.excluded:
            return "absent" if report.cause(site).is_absence else "excluded"
        return "accepted" if site in report.accepted else "absent"

    def verdicts(self, sites: Iterable[str]) -> Counter[Verdict]:
        return Counter(self.verdict(each, site) for site in sites for each in self.summary.rounds)

    def series(self, metric: str) -> dict[int, float]:
        return {r.round: r.metrics[metric] for r in self.summary.rounds if metric in r.metrics}

    @cached_property
    def figures(self) -> dict[str, float]:
        """Each metric as it was last measured, the verdicts' shares, and the cost."""
        figures = {k: v for report in self.summary.rounds for k, v in report.metrics.items()}
        if self.config.baseline not in _JUDGE_NOBODY:
            honest = set(self.sites) - self.attackers
            for name, sites in (("attackers_caught", self.attackers), ("honest_wronged", honest)):
                counts = self.verdicts(sites)
                if judged := counts["accepted"] + counts["excluded"]:
                    figures[name] = counts["excluded"] / judged
        if timed := [link.seconds for link in self.links if link.seconds]:
            figures["seconds_per_round"] = fmean(timed)
        trips = [trip for link in self.links for trip in link.trips]
        if sent := sum(trip.request_bytes + trip.reply_bytes for trip in trips):
            figures["bytes_per_round"] = sent / len(self.links)
        return figures

    @property
    def trouble(self) -> str | None:
        status, failure = self.summary.status, self.summary.failure
        if status == "completed":
            return None
        word = "unfinished" if status == "running" else status
        cause = f": {printable(failure)}" if failure else ""
        return f"{word} after {len(self.summary.rounds)} of {self.config.rounds} rounds{cause}"


@dataclass(frozen=True)
class Spread:
    """The mean, lowest and highest of one figure over several runs."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(fmean(values), min(values), max(values))


@dataclass
class Group:
    """Runs that differ only in their seed or engine."""

    name: str
    config: Config | None = None  # None if no run got far enough to write one
    runs: list[StoredRun] = field(
        default_factory=list
    )  # only the completed, so that like meets like
    troubles: list[str] = field(default_factory=list)  # of the others

    def figure(self, name: str) -> Spread | None:
        values = [run.figures[name] for run in self.runs if name in run.figures]
        return Spread.of(values) if values else None

    def series(self, metric: str) -> dict[int, Spread]:
        curves = [run.series(metric) for run in self.runs]
        rounds = sorted({number for curve in curves for number in curve})
        return {n: Spread.of([curve[n] for curve in curves if n in curve]) for n in rounds}


class _SweepRun(BaseModel):
    variant: str
    seed: int
    folder: str | None = None
    failure: str | None = None


class _Sweep(BaseModel):
    format: Literal[1]
    runs: list[_SweepRun]


def read_groups(folders: Sequence[Path]) -> list[Group]:
    """Read the folders of runs and sweeps, and return their runs in groups of like ones."""
    groups: list[Group] = []
    for folder in {folder.resolve(): folder for folder in folders}.values():
        if (folder / SWEEP).exists():
            found = _variants(folder)
        else:
            found = [Group(printable(folder.resolve().name))]
            _add(found[0], StoredRun.read(folder))
        # A sweep's own variants stay apart, even if two of them come to the same config.
        earlier = list(groups)
        for group in found:
            if twin := next((each for each in earlier if _alike(each, group)), None):
                counted = {run.folder.resolve() for run in twin.runs}
                twin.runs += [run for run in group.runs if run.folder.resolve() not in counted]
                twin.troubles += group.troubles
                continue
            if any(each.name == group.name for each in groups):
                group.name += f" ({printable(str(folder))})"
            groups.append(group)
    return groups


def task_differences(groups: Sequence[Group]) -> list[str]:
    """The keys that make these runs' scores answers to different questions."""
    tasks = [dict(_flat(g.config.model_dump(include=_OF_THE_TASK))) for g in groups if g.config]
    keys = {key for task in tasks for key in task}
    return sorted(key for key in keys if any(task.get(key) != tasks[0].get(key) for task in tasks))


def _variants(folder: Path) -> list[Group]:
    try:
        sweep = _Sweep.model_validate_json((folder / SWEEP).read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(folder / SWEEP, error) from None
    groups: dict[str, Group] = {}
    for entry in sweep.runs:
        group = groups.setdefault(entry.variant, Group(printable(entry.variant)))
        place = folder / entry.folder if entry.folder else None
        run = StoredRun.read(place) if place and (place / SUMMARY).exists() else None
        if run and not entry.failure:
            _add(group, run)
            continue
        group.config = run.config if run else group.config
        trouble = f"failed: {printable(entry.failure)}" if entry.failure else "has not run"
        group.troubles.append(f"seed {entry.seed} {trouble}")
    return list(groups.values())


def _add(group: Group, run: StoredRun) -> None:
    group.config = run.config
    if run.trouble:
        group.troubles.append(f"seed {run.config.seed} {run.trouble}")
    else:
        group.runs.append(run)


def _alike(one: Group, other: Group) -> bool:
    if one.config is None or other.config is None:
        return False
    free = {"seed", "engine"}
    return one.config.model_dump(exclude=free) == other.config.model_dump(exclude=free)


def _flat(tables: dict[str, object]) -> Iterator[tuple[str, object]]:
    for name, table in tables.items():
        if isinstance(table, dict):
            yield from ((f"{name}.{key}", value) for key, value in table.items())
        else:
            yield name, table


def _unreadable(path: Path, error: OSError | ValueError) -> ConfigError:
    if isinstance(error, OSError):
        return ConfigError(f"{path} cannot be read: {error.strerror}")
    cause = describe(error) if isinstance(error, ValidationError) else printable(str(error))
    return ConfigError(f"{path} is damaged: {cause}")
