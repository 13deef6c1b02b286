"""A config's [sweep]: its variants over its seeds, checked whole and then run."""

import itertools
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from secagg.config.defaults import to_run
from secagg.config.loading import config_from, read_tables
from secagg.config.schema import Config
from secagg.engines.supervised import Order, watched
from secagg.errors import ConfigError, SecAggError
from secagg.experiments.runner import checked, failure_of_run
from secagg.reports.comparison import StoredRun
from secagg.reports.pages import write_comparison_report
from secagg.runs.checkpoint import require_no_results, require_same_settings
from secagg.runs.results import REPORT, SUMMARY, SWEEP
from secagg.storage.disk import write_public
from secagg.storage.model_file import RESOLVED
from secagg.storage.spreadsheet import write_csv
from secagg.validation import StrictModel, as_config_error

RESULTS = "results.csv"

_MOST_RUNS = 10_000
_ON_RAY = "secagg.experiments.side_by_side"


class Sweep(StrictModel):
    """The config's [sweep]: the seeds and settings to try."""

    seeds: Annotated[list[int], Field(min_length=1)] | None = None
    values: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    variant: str
    settings: Mapping[str, Any]  # what it changes, by dotted key
    folder: str
    config: Config


def load_sweep(path: Path, overrides: Sequence[str]) -> list[Trial]:
    """Return the sweep's runs. Raises if any one of them could not start."""
    tables = read_tables(path, overrides)
    with as_config_error(f"{path.name}: in [sweep], "):
        sweep = Sweep.model_validate(tables.pop("sweep"))
    seeds = sweep.seeds or [tables.get("seed", 0)]
    if len(set(seeds)) < len(seeds):
        raise ConfigError("sweep.seeds: one is listed twice")
    trials: dict[str, Trial] = {}
    for (variant, settings), seed in itertools.product(_variants(sweep), seeds):
        folder = f"{_slug(variant)}/seed-{seed}"
        if folder in trials:
            raise ConfigError(f"sweep: {variant!r} and {trials[folder].variant!r} are too alike")
        if len(trials) >= _MOST_RUNS:
            raise ConfigError(f"sweep: it has more than {_MOST_RUNS:,} runs")
        try:
            config = config_from(path, tables, {**settings, "seed": seed})
            # Checking reads the data, and the seeds of a variant differ in nothing that can fail.
            first = trials.get(f"{_slug(variant)}/seed-{seeds[0]}")
            config = first.config.changed(seed=config.seed) if first else checked(config)
        except SecAggError as error:
            raise ConfigError(f"in the sweep's {variant!r}: {error}") from None
        trials[folder] = Trial(variant, settings, folder, config)
    return list(trials.values())


def run_sweep(
    trials: Sequence[Trial],
    out: Path,
    show: Callable[[Trial, str | None], None],
    *,
    resume: bool,
    ray: str | None = None,
) -> int:
    """Run each trial, tell `show` of it and of any failure, and return how many failed.

    They run one by one, unless `ray` says where they run side by side.
    """
    if ray and (odd := [each for each in trials if each.config.engine != "inprocess"]):
        raise ConfigError(f"--ray: each run gets one core, so {odd[0].variant!r} can set no engine")
    _claim(trials, out, resume)
    failures: dict[str, str | None] = {}
    by_folder = {trial.folder: trial for trial in trials}
    _write_index(trials, failures, out)
    with _endings({trial.folder: trial.config for trial in trials}, out, ray) as endings:
        for folder, failure in endings:
            failures[folder] = failure
            _write_index(trials, failures, out)
            show(by_folder[folder], failure)
    _write_results(trials, failures, out)
    write_comparison_report([out], out / REPORT)
    return sum(failure is not None for failure in failures.values())


@contextmanager
def _endings(
    configs: dict[str, Config], out: Path, ray: str | None
) -> Iterator[Iterator[tuple[str, str | None]]]:
    """Run the configs, and give each one's folder and any failure as it ends."""
    if ray is None:
        yield ((folder, failure_of_run(each, out / folder)) for folder, each in configs.items())
        return
    order = Order(configs=configs, out=out.absolute(), ray=ray)
    with (
        tempfile.TemporaryDirectory(prefix="secagg-") as scratch,
        watched(_ON_RAY, order, Path(scratch), "the sweep") as events,
    ):
        yield (event.ended for event in events if event.ended)


def _variants(sweep: Sweep) -> Iterator[tuple[str, dict[str, Any]]]:
    values = _dotted(sweep.values)
    if odd := [key for key, each in values.items() if not (isinstance(each, list) and each)]:
        raise ConfigError(f"sweep.values.{odd[0]}: give a list of values")
    named = {name: _dotted(settings) for name, settings in sweep.variants.items()} or {"": {}}
    for name, settings in named.items():
        if "seed" in settings or "seed" in values:
            raise ConfigError("sweep: list the seeds in sweep.seeds")
        for choice in itertools.product(*values.values()):
            chosen = dict(zip(values, choice, strict=True))
            words = [name] * bool(name) + [f"{key}={value}" for key, value in chosen.items()]
            yield ", ".join(words) or "all", settings | chosen


def _dotted(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        nested = isinstance(value, dict) and value
        flat |= _dotted(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _slug(variant: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", variant.lower()).strip(".-")[:200] or "variant"


def _claim(trials: Sequence[Trial], out: Path, resume: bool) -> None:
    if not (out / SWEEP).exists():
        require_no_results(out, RESULTS)
    elif not resume:
        raise ConfigError(f"{out} holds a sweep: add --resume, or choose another --out")
    for trial in trials:
        if all((out / trial.folder / name).exists() for name in (RESOLVED, SUMMARY)):
            first = StoredRun.read(out / trial.folder).config
            require_same_settings(first, to_run(trial.config, first))
    out.mkdir(parents=True, exist_ok=True)


def _write_index(trials: Sequence[Trial], failures: Mapping[str, str | None], out: Path) -> None:
    runs = [
        {
            "variant": each.variant,
            "seed": each.config.seed,
            "folder": each.folder,
            "failure": failures.get(each.folder),
        }
        for each in trials
    ]
    write_public(out / SWEEP, f"{json.dumps({'format': 1, 'runs': runs}, indent=2)}\n".encode())


def _write_results(trials: Sequence[Trial], failures: Mapping[str, str | None], out: Path) -> None:
    rows = []
    for trial in trials:
        failure = failures[trial.folder]
        row = {"variant": trial.variant, "seed": trial.config.seed, "folder": trial.folder}
        row |= {"status": "failed" if failure else "completed", "failure": failure}
        row |= {"protected": trial.config.baseline is None, **trial.settings}
        rows.append(row | ({} if failure else StoredRun.read(out / trial.folder).figures))
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(out / RESULTS, header, ([row.get(name) for name in header] for row in rows))
