"""A config made ready to run: its data loaded, its federation provisioned, its two apps built."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from secagg.federation.provisioning import write_federation
from secagg.training.config import Config
from secagg.training.loop import Job
from secagg.training.results import RoundReport
from secagg.training.task import load_task


def build_apps(
    config: Config, scratch: Path, out: Path, report: Callable[[RoundReport], None]
) -> tuple[ServerApp, ClientApp]:
    federation = scratch / "federation"
    client_app = resolve_name("secagg_clients.app:build")(config, federation)
    task = load_task(config)
    write_federation(federation, config.plan(task.weights))
    server_app = resolve_name("secagg_server.app:build")(Job(config, task, federation, out, report))
    return server_app, client_app
