"""The commands and their options."""

import glob
import logging
import signal
import sys
import threading
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import typer

from secagg.cli.progress import RunDisplay
from secagg.errors import SecAggError
from secagg.experiments.runner import run_config
from secagg.training.config import find_config, load_config

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
referee_app = typer.Typer(no_args_is_help=True, help="Run a federation's referee.")
app.add_typer(referee_app, name="referee")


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
        typer.Option(metavar="simulation|inprocess|local", help="Overrides the config's engine."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Overrides a config key. May be repeated."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, or with the latest one.")
    ] = False,
) -> None:
    """Train a model as a config describes."""
    path = find_config(config)
    settings = load_config(path, [*(overrides or []), *([f"engine={engine}"] if engine else [])])
    if resume and out is None:
        out = max(Path("runs").glob(f"{glob.escape(path.stem)}-{'[0-9]' * 8}-*"), default=None)
    out = out or Path("runs", f"{path.stem}-{datetime.now():%Y%m%d-%H%M%S}")
    with RunDisplay(path.stem, settings) as display:
        summary = run_config(settings, out, display.show_round, resume=resume)
    display.show_end(summary, out)


@referee_app.command()
def serve(
    folder: Annotated[Path, typer.Argument(help="The referee's folder, as provision wrote it.")],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one.")
    ] = "127.0.0.1:9460",
    until_stdin_closes: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Judge sketches and open CKKS sums for one plan's coordinator, until stopped."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    with resolve_name("secagg_server.referee:serving")(folder, listen) as address:
        print(f"referee listening on {address}", flush=True)
        with suppress(KeyboardInterrupt):
            sys.stdin.read() if until_stdin_closes else threading.Event().wait()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        app()
    except (SecAggError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
