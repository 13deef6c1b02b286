"""The commands that train a model."""

import glob
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from secagg.cli.progress import RunDisplay
from secagg.experiments.runner import run_config
from secagg.federation.folder import open_role
from secagg.protocol.plan import COORDINATOR
from secagg.training.config import Config
from secagg.training.config_file import find_config, load_config
from secagg.training.running import logging_to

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
_Resume = Annotated[
    bool, typer.Option("--resume", help="Go on with the run in --out, or with the latest one.")
]


def run(
    config: ConfigName,
    out: _Out = None,
    engine: Annotated[
        str | None,
        typer.Option(metavar="simulation|inprocess|local", help="Overrides the config's engine."),
    ] = None,
    overrides: Overrides = None,
    resume: _Resume = False,
) -> None:
    """Train a model on this machine, as a config describes."""
    path = find_config(config)
    settings = load_config(path, [*(overrides or []), *([f"engine={engine}"] if engine else [])])
    out = out or _default_out(path.stem, resume)
    with RunDisplay(path.stem, settings, f"engine {settings.engine}") as display:
        summary = run_config(settings, out, display.show_round, resume=resume)
    display.show_end(summary, out)


def submit(
    folder: Annotated[Path, typer.Argument(help="The folder of a coordinator that is running.")],
    out: _Out = None,
    referee: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The referee, if the plan has one.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for a site in each step.")
    ] = 600,
    resume: _Resume = False,
) -> None:
    """Train the plan's model with the sites, and stay until the run ends."""
    from secagg.deploy.submit import submit

    own, party, _ = open_role(folder, COORDINATOR)
    config = Config.of_party(party, own)
    config = config.changed(aggregation={**config.aggregation.model_dump(), "timeout": timeout})
    name = f"plan-{party.plan.federation[:8]}"
    out = out or _default_out(name, resume)
    with RunDisplay(name, config, "deployed") as display, logging_to(out):
        summary = submit(own, config, out, referee, display.show_round, display.note, resume=resume)
    display.show_end(summary, out)


def _default_out(name: str, resume: bool) -> Path:
    earlier = Path("runs").glob(f"{glob.escape(name)}-{'[0-9]' * 8}-*") if resume else []
    return max(earlier, default=Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}"))
