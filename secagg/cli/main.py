"""The commands and their options."""

import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from secagg.cli.progress import RunDisplay
from secagg.errors import SecAggError
from secagg.experiments.runner import run_config
from secagg.training.config import find_config, load_config

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def secagg() -> None:
    """Federated learning with updates that are hidden, authenticated and filtered."""


@app.command()
def run(
    config: Annotated[
        str, typer.Argument(help="A TOML file, or a shipped config's name, such as quickstart.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where results go.", show_default="runs/NAME-TIME"),
    ] = None,
    engine: Annotated[
        str | None,
        typer.Option(metavar="simulation|inprocess", help="Overrides the config's engine."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Overrides a config key. May be repeated."),
    ] = None,
) -> None:
    """Train a model as a config describes."""
    path = find_config(config)
    settings = load_config(path, [*(overrides or []), *([f"engine={engine}"] if engine else [])])
    out = out or Path("runs", f"{path.stem}-{datetime.now():%Y%m%d-%H%M%S}")
    with RunDisplay(path.stem, settings) as display:
        summary = run_config(settings, out, display.show_round)
    display.show_end(summary, out)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        app()
    except (SecAggError, OSError) as error:
        sys.exit(f"error: {error}")
