"""An engine that starts processes, run in a worker that this process starts and watches."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from secagg.config.schema import Config
from secagg.engines.environment import quiet_child
from secagg.errors import SecAggError
from secagg.runs.lifecycle import Report
from secagg.runs.results import LOG, RoundReport
from secagg.storage.disk import write_private

ORDER = "order.json"
_WORKER = "secagg.engines.worker"


class Order(BaseModel):
    """What a worker is told to run, each config in its folder below `out`, and on which Ray."""

    configs: dict[str, Config]
    out: Path
    ray: str


class Event(BaseModel):
    """A line from a worker: a round's report, a run's ending, an error, or none when it is done."""

    report: RoundReport | None = None
    ended: tuple[str, str | None] | None = None  # a run's folder, and why it failed, if it did
    error: str | None = None


def run(config: Config, scratch: Path, out: Path, report: Report, ray: str) -> None:
    order = Order(configs={".": config}, out=out.absolute(), ray=ray)
    with watched(_WORKER, order, scratch, f"the {config.engine} engine") as events:
        for event in events:
            if event.report:
                report(event.report)


@contextmanager
def watched(module: str, order: Order, scratch: Path, name: str) -> Iterator[Iterator[Event]]:
    """Run a module that calls `carry_out`, and give its events. Its error is raised here."""

    def events() -> Iterator[Event]:
        for line in worker.stdout or ():
            event = Event.model_validate_json(line)
            if event.error:
                raise SecAggError(event.error)
            if event == Event():
                return
            yield event
        raise SecAggError(f"{name} stopped early: see {order.out / LOG}")

    write_private(scratch / ORDER, order.model_dump_json().encode())
    command = [module, str(scratch)]
    with quiet_child(command, scratch, order.out, own_group=True, ray=order.ray) as worker:
        try:
            yield events()
        finally:
            # The worker leads a process group of its own, and all that it starts is in it.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
