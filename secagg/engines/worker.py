"""The process that runs the `simulation` or `local` engine. It reports on its standard output."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from secagg.engines.catalogue import serve_in_worker
from secagg.engines.supervised import ORDER, Event, Order
from secagg.engines.switches import THIS_MACHINE, spare_the_collector
from secagg.errors import SecAggError

Send = Callable[[Event], None]


def carry_out(work: Callable[[Order, Path, Send], None]) -> None:
    """Be a watched worker: give `work` the order, the scratch folder and a way to report."""
    spare_the_collector()
    scratch = Path(sys.argv[1])
    order = Order.model_validate_json((scratch / ORDER).read_bytes())
    events = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1, encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever else prints goes to the log
    threading.Thread(target=_end_with_parent, args=(scratch,), daemon=True).start()

    def send(event: Event) -> None:
        print(event.model_dump_json(), file=events)

    try:
        work(order, scratch, send)
    except SecAggError as error:
        send(Event(error=str(error)))
    else:
        send(Event())


def _run(order: Order, scratch: Path, send: Send) -> None:
    # Imported only now, so that nothing that they print can be mistaken for an event.
    (config,) = order.configs.values()
    if order.ray != THIS_MACHINE:  # first, so that a cluster that will not do leaves no run behind
        from secagg.engines.cluster import connect

        connect(order.ray, order.out, [config])
    from secagg.engines.apps import prepared_apps

    with prepared_apps(config, scratch, order.out, lambda each: send(Event(report=each))) as apps:
        serve_in_worker(apps)


def _end_with_parent(scratch: Path) -> None:
    # The parent never writes, so this returns only when it is gone, even if it was killed.
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    carry_out(_run)
