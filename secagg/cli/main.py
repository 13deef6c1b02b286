"""The secagg command. Each subcommand imports its slow dependencies only when it runs."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from secagg import compiled
from secagg.cli import (
    checking,
    comparing,
    enrolling,
    hosting,
    jobs,
    keeping,
    running,
    serving,
    using,
)
from secagg.engines.switches import SWITCHES, spare_the_collector
from secagg.errors import SecAggError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        loops = "compiled kernels" if compiled.tensors and compiled.field else "NumPy alone"
        print(f"secagg {metadata.version('secagg')}, with {loops}")
        raise typer.Exit


@app.callback()
def secagg(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    until_stdin_closes: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Federated learning with updates that are hidden, authenticated and filtered."""
    if until_stdin_closes:  # as it does when an engine that started this process dies
        threading.Thread(target=lambda: os._exit(not os.read(0, 1)), daemon=True).start()


for each in (
    using.init,
    running.stats,
    running.run,
    using.predict,
    using.export,
    comparing.compare,
):
    app.command()(each)
for command in (
    hosting.host,
    hosting.join,
    hosting.invite,
    hosting.remove,
    serving.status,
    keeping.backup,
):
    app.command(rich_help_panel="Deployment")(command)
for by_hand in (enrolling.accept, running.submit):
    app.command(rich_help_panel="Deployment")(by_hand)


def _group(name: str, purpose: str, **commands: Callable[..., None]) -> None:
    group = typer.Typer(no_args_is_help=True, help=purpose)
    for verb, function in commands.items():
        group.command(verb)(function)
    app.add_typer(group, name=name, rich_help_panel="Deployment")


_group(
    "job",
    "Agree on what to train, and follow it.",
    propose=jobs.propose,
    approve=jobs.approve,
    list=jobs.list_jobs,
    show=jobs.show,
    cancel=jobs.cancel,
)
_group(
    "org",
    "Keep an organisation's root, and vouch for its members.",
    init=enrolling.init_organisation,
    enrol=enrolling.enrol,
    renew=enrolling.renew,
    revoke=enrolling.revoke,
)
_group(
    "plan",
    "Agree on a plan, with files that are carried by hand.",
    propose=enrolling.propose,
    sign=enrolling.sign,
    cancel=enrolling.cancel,
)
_group(
    "site",
    "Run a site, which holds data.",
    init=enrolling.init_site,
    check=serving.check_site,
    start=serving.start_site,
)
_group(
    "coordinator",
    "Run the coordinator, to which the sites connect.",
    init=enrolling.init_coordinator,
    start=serving.start_coordinator,
)
_group(
    "referee",
    "Run the referee, if the plan has one.",
    init=enrolling.init_referee,
    serve=serving.serve_referee,
)
_group(
    "relay",
    "Run a relay, which adds up the hidden uploads of the sites near it.",
    init=enrolling.init_relay,
    check=serving.check_relay,
    start=serving.start_relay,
)
_group(
    "issuer",
    "Run an organisation's issuer of tokens.",
    serve=serving.serve_issuer,
    check=checking.check_endorsement,
)
_group(
    "token",
    "Look at a token, or renew it.",
    inspect=checking.inspect_token,
    renew=checking.renew_token,
)
_group("audit", "Check a run's audit log.", verify=checking.verify_audit)


def main() -> None:
    os.environ.update(SWITCHES)
    spare_the_collector()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        app()
    except (SecAggError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
