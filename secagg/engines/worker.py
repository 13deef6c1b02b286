"""The process that runs the `simulation` or `local` engine. It reports on its standard output."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

from secagg.engines.catalogue import serve_in_worker
from secagg.engines.supervised import Event, Order
from secagg.engines.switches import spare_the_collector
from secagg.errors import SecAggError
from secagg.runs.results import RoundReport


def main() -> None:
    spare_the_collector()
    order = Order.model_validate_json(sys.argv[1])
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1, encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever else prints goes to the log
    threading.Thread(target=_end_with_parent, args=(order.scratch,), daemon=True).start()

    def send(event: Event) -> None:
        print(event.model_dump_json(), file=events)

    def report(round_: RoundReport) -> None:
        send(Event(report=round_))

    # Imported only now, so that nothing it prints can be mistaken for an event.
    from secagg.engines.apps import prepared_apps

    try:
        with prepared_apps(order.config, order.scratch, order.out, report) as apps:
            serve_in_worker(apps)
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
