"""An engine that starts processes, run in a worker that this process starts and watches."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from secagg.config.schema import Config
from secagg.engines.environment import quiet_child
from secagg.errors import SecAggError
from secagg.runs.lifecycle import Report
from secagg.runs.results import LOG, RoundReport

_WORKER = "secagg.engines.worker"


class Order(BaseModel):
    """What the worker is told to run."""

    config: Config
    scratch: Path
    out: Path


class Event(BaseModel):
    """A line from the worker: a round's report, an error, or neither when it has finished."""

    report: RoundReport | None = None
    error: str | None = None


def run(config: Config, scratch: Path, out: Path, report: Report) -> None:
    order = Order(config=config, scratch=scratch, out=out.absolute())
    with quiet_child([_WORKER, order.model_dump_json()], scratch, out, own_group=True) as worker:
        try:
            for line in worker.stdout or ():
                event = Event.model_validate_json(line)
                if event.error:
                    raise SecAggError(event.error)
                if event.report is None:
                    return
                report(event.report)
        finally:
            # The worker leads a process group of its own, and all that it starts is in it.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
    raise SecAggError(f"the {config.engine} engine stopped early: see {out / LOG}")
