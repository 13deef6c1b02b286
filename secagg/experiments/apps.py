"""A config made ready to run: its data loaded, its federation provisioned, its two apps built."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from filelock import FileLock, Timeout
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from secagg.errors import ConfigError
from secagg.experiments.referee_process import referee_process
from secagg.federation.disk_store import PRIVATE_FILE, make_private_folder
from secagg.federation.provisioning import write_federation
from secagg.training.checkpoint import (
    STATE,
    federation_in,
    has_begun,
    mark_begun,
    require_no_results,
)
from secagg.training.config import Config
from secagg.training.loop import Job
from secagg.training.results import RoundReport
from secagg.training.task import load_task

_LOCK_SECONDS = 5  # a run that was just killed may take a moment to let go


@dataclass(frozen=True)
class Apps:
    server: ServerApp
    client: ClientApp
    job: Job
    scratch: Path


@contextmanager
def prepared_apps(
    config: Config, scratch: Path, out: Path, report: Callable[[RoundReport], None]
) -> Iterator[Apps]:
    state = out.absolute() / STATE
    federation = federation_in(state)
    client_app = resolve_name("secagg_clients.app:build")(config, federation)
    task = load_task(config)
    plan = config.plan(task.weights)
    with ExitStack() as stack:
        stack.enter_context(_alone_in(state))
        if not has_begun(state):
            require_no_results(out)  # again, since another run may have finished meanwhile
            shutil.rmtree(federation, ignore_errors=True)  # what a crash left of an earlier start
            write_federation(federation, plan)
            mark_begun(state, config)
        referee = (
            stack.enter_context(referee_process(federation, scratch, out)) if plan.referee else None
        )
        job = Job(config, task, federation, referee, out, report)
        yield Apps(resolve_name("secagg_server.app:build")(job), client_app, job, scratch)


def _alone_in(state: Path) -> AbstractContextManager[object]:
    make_private_folder(state)
    try:
        return FileLock(state / ".lock", mode=PRIVATE_FILE).acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise ConfigError(f"another run is using {state.parent}") from None
