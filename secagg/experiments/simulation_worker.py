"""The process that runs Flower's simulation engine. It reports on its standard output."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

from secagg.errors import SecAggError
from secagg.experiments.simulation import Event, Order
from secagg.training.results import RoundReport

_BACKEND: dict[str, dict[str, Any]] = {
    "init_args": {"address": "local"},  # never a cluster that happens to be running
    "client_resources": {"num_cpus": 1, "num_gpus": 0},
}


def main() -> None:
    order = Order.model_validate_json(sys.argv[1])
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1, encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever else prints goes to the log
    threading.Thread(target=_end_with_parent, args=(order.scratch,), daemon=True).start()

    def send(event: Event) -> None:
        print(event.model_dump_json(), file=events)

    def report(round_: RoundReport) -> None:
        send(Event(report=round_))

    # Imported only now, so that nothing they print can be mistaken for an event.
    from flwr.simulation import run_simulation

    from secagg.experiments.apps import prepared_apps

    try:
        with prepared_apps(order.config, order.scratch, order.out, report) as apps:
            run_simulation(*apps, num_supernodes=order.config.sites, backend_config=_BACKEND)
    except SecAggError as error:
        send(Event(error=str(error)))
    else:
        send(Event())


def _end_with_parent(scratch: Path) -> None:
    # The parent never writes, so this returns only when it is gone, even if it was killed.
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
