"""The commands that start a party's service, and that look at one."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.services.events import LogFormat, log_event, start_log
from secagg.storage.party_folder import read_policy, role_folder

if TYPE_CHECKING:
    from secagg.services.preflight import Check

Folder = Annotated[Path, typer.Argument(help="The party's own folder.")]
Listen = Annotated[
    str,
    typer.Option(
        metavar="HOST:PORT", help="0.0.0.0 lets in other machines. Port 0 takes a free one."
    ),
]
Metrics = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where Prometheus reads them.")]
Coordinator = Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the coordinator is.")]
_Joined = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT", help="Where the coordinator is.", show_default="where it joined"
    ),
]
Relay = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Get the model and send uploads through this relay."),
]
Page = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Where a browser finds the live page, which has no password.",
        show_default="127.0.0.1:9470, or a free port if that is taken",
    ),
]
SiteMetrics = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Serve the site's own Prometheus metrics there."),
]
LogFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Add the log to this file, and not to standard error."),
]
LogAs = Annotated[LogFormat, typer.Option(help="How each line of the log is written.")]


def start_coordinator(
    folder: Folder,
    listen: Listen = "127.0.0.1:9092",
    metrics: Metrics = "127.0.0.1:9464",
    page: Page = None,
    log: LogFile = None,
    log_format: LogAs = LogFormat.TEXT,
) -> None:
    """Let the plan's sites connect, and serve the live page and the metrics, until stopped."""
    from secagg.services.coordinator import serve_coordinator

    def ready(address: str, scraped: str, shown: str) -> None:
        print(f"metrics at http://{scraped}/metrics, coordinator listening on {address}")
        print(f"live page at http://{shown}/", flush=True)

    with _service(folder, COORDINATOR, log, log_format):
        serve_coordinator(folder, listen, metrics, page, ready)


def start_site(
    folder: Folder,
    coordinator: Coordinator,
    relay: Relay = None,
    metrics: SiteMetrics = None,
    log: LogFile = None,
    log_format: LogAs = LogFormat.TEXT,
) -> None:
    """Connect to the coordinator and take part in its runs, until stopped."""
    from secagg.services.site import serve_site

    with _service(folder, None, log, log_format):
        serve_site(folder, coordinator, metrics, relay)


def start_relay(
    folder: Folder,
    coordinator: Coordinator,
    listen: Listen = "127.0.0.1:9093",
    log: LogFile = None,
    log_format: LogAs = LogFormat.TEXT,
) -> None:
    """Cache the model for the sites nearby, and forward the sum of their uploads, until stopped."""
    from secagg.services.relay import serve_relay

    def ready(address: str) -> None:
        print(f"relay listening on {address}", flush=True)

    with _service(folder, None, log, log_format):
        serve_relay(folder, coordinator, listen, ready)


def serve_referee(
    folder: Folder,
    listen: Listen = "127.0.0.1:9460",
    log: LogFile = None,
    log_format: LogAs = LogFormat.TEXT,
) -> None:
    """Judge sketches and open CKKS sums for one plan's coordinator, until stopped."""
    from secagg.services.referee import serving

    with _service(folder, REFEREE, log, log_format), serving(folder, listen) as address:
        print(f"referee listening on {address}", flush=True)
        threading.Event().wait()


def serve_issuer(
    root: Annotated[Path, typer.Argument(metavar="ROOT", help="The organisation's folder.")],
    references: Annotated[
        Path, typer.Option(metavar="FILE", help="The reference values, in TOML.")
    ],
    listen: Listen = "127.0.0.1:9461",
) -> None:
    """Give short-lived tokens to members whose evidence is as expected, until stopped."""
    from secagg.services.issuer import serving

    with _service(), serving(root, references, listen) as address:
        print(f"issuer listening on {address}", flush=True)
        threading.Event().wait()


def check_site(folder: Folder, coordinator: _Joined = None, relay: Relay = None) -> None:
    """Check everything that a site needs, and say how to fix what is wrong."""
    from secagg.services.preflight import site_checks

    _show(site_checks(folder, coordinator, relay))


def check_relay(folder: Folder, coordinator: _Joined = None) -> None:
    """Check everything that a relay needs, and say how to fix what is wrong."""
    from secagg.services.preflight import relay_checks

    _show(relay_checks(folder, coordinator))


def _show(checks: Iterable["Check"]) -> None:
    passed = True
    for check in checks:
        print(f"{'ok' if check.passed else 'FAIL':5}{check.name:13}{check.finding}", flush=True)
        passed &= check.passed
    raise typer.Exit(not passed)


def status(folder: Annotated[Path, typer.Argument(help="A party's or a root's folder.")]) -> None:
    """Show what a folder holds, and on the coordinator the run and each site's distance."""
    from secagg.services.status import status

    print(*status(folder), sep="\n")


@contextmanager
def _service(
    folder: Path | None = None,
    role: str | None = None,
    log: Path | None = None,
    log_format: LogFormat = LogFormat.TEXT,
) -> Iterator[None]:
    from secagg.services.board.following import following
    from secagg.services.renewal import renewing

    start_log(log, log_format)
    own = role_folder(folder, role) if folder and role else folder
    with (
        suppress(KeyboardInterrupt),
        following(own) if own else nullcontext(),
        renewing(own) if own and read_policy(own).attestation else nullcontext(),
    ):
        yield
    log_event("stopped", "stopped, as asked")
