"""A config made ready to run: its data loaded, its federation provisioned, its two apps built."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from pkgutil import resolve_name

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from secagg.experiments.referee_process import referee_process
from secagg.federation.provisioning import write_federation
from secagg.training.config import Config
from secagg.training.loop import Job
from secagg.training.results import RoundReport
from secagg.training.task import load_task


@contextmanager
def prepared_apps(
    config: Config, scratch: Path, out: Path, report: Callable[[RoundReport], None]
) -> Iterator[tuple[ServerApp, ClientApp]]:
    federation = scratch / "federation"
    client_app = resolve_name("secagg_clients.app:build")(config, federation)
    task = load_task(config)
    plan = config.plan(task.weights)
    write_federation(federation, plan)
    with referee_process(federation, scratch, out) if plan.referee else nullcontext() as referee:
        job = Job(config, task, federation, referee, out, report)
        yield resolve_name("secagg_server.app:build")(job), client_app
