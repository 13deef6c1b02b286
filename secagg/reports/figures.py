"""The figures that a report and the terminal show, with their names and units."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from secagg.protocol.steps import ENROLMENT_STEPS
from secagg.reports.comparison import Group, StoredRun, task_differences
from secagg.reports.guarantees import trusted

# In the order in which they are shown. A run's headline score is the first that it has.
METRICS = {
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "auroc": "AUROC",
    "backdoor_success": "backdoor success",
    "auprc": "AUPRC",
    "brier": "Brier score",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "mae": "MAE",
    "r2": "R²",
    "loss": "loss",
    "train_loss": "training loss",
}
NAMES = METRICS | {
    "attackers_caught": "attackers caught",
    "honest_wronged": "honest sites wronged",
    "seconds_per_round": "time per round",
    "bytes_per_round": "bytes per round",
}
SHARES = {"accuracy", "backdoor_success", "sensitivity", "specificity"}
SHARES |= {"attackers_caught", "honest_wronged"}
NOTHING = "—"


def metrics_among(names: Collection[str]) -> list[str]:
    """Return the names that are metrics: a task's own first, as they are what it is about."""
    return own_metrics(names) + [name for name in METRICS if name in names]


def own_metrics(names: Collection[str]) -> list[str]:
    return [name for name in names if name not in NAMES and name != "scored_sites"]


def shown(name: str, value: float) -> str:
    if name in SHARES:
        # Rounding must not turn "a few" into "none", or "nearly all" into "all".
        return "<0.1%" if 0 < value < 0.001 else ">99.9%" if 0.999 < value < 1 else f"{value:.1%}"
    if name == "bytes_per_round":
        for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
            if value >= size:
                return f"{value / size:.1f} {unit}"
        return f"{value:.0f} B"
    if name == "seconds_per_round":
        return f"{value * 1000:.0f} ms" if value < 1 else f"{value:,.1f} s"
    if 100 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.01 <= abs(value) < 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Cell:
    value: str
    spread: str = ""

    @classmethod
    def of(cls, group: Group, name: str) -> Self:
        if (figure := group.figure(name)) is None:
            return cls(NOTHING)
        low, high = shown(name, figure.low), shown(name, figure.high)
        varies = len(group.runs) > 1 and bool(metrics_among([name]))
        return cls(shown(name, figure.mean), f"{low.rstrip('%')} to {high}" if varies else "")


@dataclass(frozen=True)
class Row:
    name: str
    unprotected: bool
    cells: list[Cell]
    trusted: str
    completed: str
    troubles: list[str]


@dataclass(frozen=True)
class ComparisonTable:
    """Groups of runs side by side, for a page or a terminal."""

    scores: list[str]
    columns: list[str]
    rows: list[Row]
    key: str
    warning: str | None

    @classmethod
    def of(cls, groups: Sequence[Group]) -> Self:
        runs = [run for group in groups for run in group.runs]
        scores = metrics_among(sorted({n for run in runs for n in metrics_among(run.figures)[:1]}))
        # A backdoor leaves the headline score as it was, so that alone would hide it.
        if any("backdoor_success" in run.figures for run in runs):
            scores = list(dict.fromkeys([*scores, "backdoor_success"]))
        names = [*scores, *(name for name in NAMES if name not in METRICS)]
        rows = [
            Row(
                group.name,
                bool(group.config and group.config.baseline),
                [Cell.of(group, name) for name in names],
                trusted(group.config) if group.config else NOTHING,
                f"{len(group.runs)} of {len(group.runs) + len(group.troubles)} completed",
                group.troubles,
            )
            for group in groups
        ]
        key = (
            "Means over completed runs, with the lowest and highest score. Caught and wronged are "
            "shares of the site-rounds in which a site was judged or in quarantine."
        )
        warning = None
        if keys := task_differences(groups):
            warning = (
                "These runs are of different tasks, so their scores are not comparable: "
                f"they differ in {', '.join(keys)}."
            )
        return cls(scores, [NAMES.get(name, name) for name in names], rows, key, warning)


@dataclass(frozen=True)
class StepCost:
    step: str
    seconds: float
    bytes: float


def step_costs(run: StoredRun) -> list[StepCost]:
    """Means over the rounds. Sites are asked at once, so a step takes as long as its slowest."""
    seconds: dict[str, float] = defaultdict(float)
    sent: Counter[str] = Counter()
    for link in run.links:
        waits: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for trip in link.trips:
            waits[trip.step][trip.site] += trip.seconds
            sent[_heading(trip.step)] += trip.request_bytes + trip.reply_bytes
        for step, by_site in waits.items():
            seconds[_heading(step)] += max(by_site.values())
    rounds = len(run.links)
    return [StepCost(step, seconds[step] / rounds, sent[step] / rounds) for step in seconds]


def _heading(step: str) -> str:
    step_alone = step.removeprefix("tally ")
    if step_alone in ENROLMENT_STEPS:
        return "enrolment"
    return step if step == step_alone else "tallies"
