"""The commands that train a model."""

import glob
import itertools
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from secagg.cli.comparing import show_comparison
from secagg.cli.progress import RunDisplay, statistics_written
from secagg.config.loading import find_config, load_config, read_tables
from secagg.config.schema import Config
from secagg.engines.switches import THIS_MACHINE
from secagg.enrolment.succession import next_plan, take_next
from secagg.enrolment.trust import held_plan
from secagg.errors import ConfigError, SecAggError, printable
from secagg.experiments.runner import exporting, run_config
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.runs.checkpoint import STATE, has_begun
from secagg.runs.lifecycle import logging_to
from secagg.runs.results import SUMMARY, SWEEP
from secagg.storage.model_file import MODEL
from secagg.storage.party_folder import open_role, parse_plan, role_folder
from secagg.transports.addresses import host_and_port

_OF_A_RUN = (SUMMARY, STATE, SWEEP)

ConfigName = Annotated[
    str, typer.Argument(help="A TOML file, or a shipped config's name, such as quickstart.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Overrides a config key. May be repeated."),
]
_Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where results go.", show_default="runs/NAME-TIME"),
]
_Engine = Annotated[
    str | None,
    typer.Option(metavar="simulation|inprocess|local", help="Overrides the config's engine."),
]
AsStats = Annotated[
    bool, typer.Option("--stats", help="Describe the config's table, and train nothing.")
]
AS_STATS = "model.kind=stats"
_Resume = Annotated[
    bool, typer.Option("--resume", help="Go on with the run in --out, or with the latest one.")
]


def run(
    config: ConfigName,
    out: _Out = None,
    engine: _Engine = None,
    overrides: Overrides = None,
    resume: _Resume = False,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT|local",
            help="A Ray cluster for the sites, or for a sweep's runs side by side.",
        ),
    ] = None,
) -> None:
    """Train a model with simulated sites, as a config describes."""
    path, overrides = find_config(config), overrides or []
    is_sweep = "sweep" in read_tables(path, overrides)
    if ray is not None:
        engine = _engine_on(ray, engine, is_sweep)
    overrides = [*overrides, *([f"engine={engine}"] if engine else [])]
    if is_sweep:
        _run_sweep(path, overrides, out or _default_out(path.stem, resume), resume, ray)
    else:
        _run_once(path.stem, load_config(path, overrides), out, resume, ray or THIS_MACHINE)


def stats(
    config: Annotated[
        str, typer.Argument(help="A config with a table, or the folder of a finished job's result.")
    ],
    out: _Out = None,
    engine: _Engine = "inprocess",
    overrides: Overrides = None,
    resume: _Resume = False,
) -> None:
    """Describe a table's columns over all simulated sites, from secure sums."""
    from secagg.reports.statistics import write_statistics

    if (Path(config) / MODEL).exists():
        write_statistics(Path(config))
        print(statistics_written(Path(config)))
        return
    path = find_config(config)
    settings = load_config(path, [*(overrides or ()), AS_STATS, f"engine={engine}"])
    _run_once(f"{path.stem}-stats", settings, out, resume, THIS_MACHINE)


def _run_once(name: str, config: Config, out: Path | None, resume: bool, ray: str) -> None:
    out = out or _default_out(name, resume)
    with RunDisplay(name, config, f"engine {config.engine}") as display:
        summary = run_config(config, out, display.show_round, resume=resume, ray=ray)
    display.show_end(summary, out)


def submit(
    folder: Annotated[Path, typer.Argument(help="The folder of a coordinator that is running.")],
    out: _Out = None,
    referee: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The referee, if the plan has one.")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="How long to wait for the sites to connect, and for each reply."
        ),
    ] = 600,
    resume: _Resume = False,
) -> None:
    """Train the plan's model with the sites, and stay until the run ends."""
    from secagg.services.submit import submit

    _take_next_plan(role_folder(folder, COORDINATOR), out, resume)
    own, party, _ = open_role(folder, COORDINATOR)
    config = Config.of_party(party, own)
    config = config.changed(aggregation={**config.aggregation.model_dump(), "timeout": timeout})
    name = _run_name(party.plan)
    out = out or _default_out(name, resume)
    with RunDisplay(name, config, "deployed") as display, logging_to(out), exporting(out):
        summary = submit(own, config, out, referee, display.show_round, display.note, resume=resume)
    display.show_end(summary, out)


def _take_next_plan(own: Path, out: Path | None, resume: bool) -> None:
    """A plan that was accepted during a run holds from the next run that begins."""
    from secagg.services.control import sole_run

    if next_plan(own):
        name = _run_name(parse_plan(own, held_plan(own)))
        if not (resume and has_begun((out or _default_out(name, resume)) / STATE)):
            with sole_run(own):
                take_next(own)


def _run_name(plan: Plan) -> str:
    return f"plan-{plan.federation[:8]}"


def _engine_on(ray: str, asked: str | None, is_sweep: bool) -> str:
    if ray != THIS_MACHINE:
        host_and_port("--ray", ray)
    engine = "inprocess" if is_sweep else "simulation"
    if asked not in (None, engine):
        raise ConfigError(f"--ray runs this on the engine {engine}: leave out --engine {asked}")
    return engine


def _run_sweep(path: Path, overrides: list[str], out: Path, resume: bool, ray: str | None) -> None:
    from secagg.experiments.sweep import RESULTS, Trial, load_sweep, run_sweep

    trials = load_sweep(path, overrides)
    numbers = itertools.count(1)

    def show(trial: Trial, failure: str | None) -> None:
        ending = f"failed: {failure}" if failure else "done"
        name = f"{trial.variant}, seed {trial.config.seed}"
        print(printable(f"run {next(numbers)}/{len(trials)}  {name}: {ending}"), flush=True)

    failed = run_sweep(trials, out, show, resume=resume, ray=ray)
    show_comparison([out])
    print(f"wrote {RESULTS} and report.html to {out}")
    if failed:
        raise SecAggError(f"{failed} of {len(trials)} runs failed; --resume tries them again")


def _default_out(name: str, resume: bool) -> Path:
    earlier = Path("runs").glob(f"{glob.escape(name)}-{'[0-9]' * 8}-*") if resume else []
    # A command that failed on a typo may have left a later folder, with no run in it.
    begun = [out for out in earlier if any((out / name).exists() for name in _OF_A_RUN)]
    return max(begun, default=Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}"))
