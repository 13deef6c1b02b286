"""The traffic at the coordinator's port, with relays and without, on the `local` engine.

    .venv/bin/python benchmarks/relays.py [--sites 20] [--relays 2] [KEY=VALUE ...]

A proxy before the coordinator counts every byte in both directions: models and uploads, and also
statements, enrolment, the last model, and TLS.
"""

import argparse
import os
import socket
import tempfile
import threading
from contextlib import ExitStack, redirect_stderr, suppress
from pathlib import Path

from secagg.config.defaults import to_run
from secagg.config.loading import find_config, load_config
from secagg.engines.environment import quiet_environment
from secagg.runs.results import LOG

ON_DISK = "/var/tmp"  # /tmp may be in memory
SETTINGS = ("rounds=3", "model.hidden=[2048, 2048]", "training.learning_rate=0.05")
NO_FILTER, NO_ATTACK = 'filter.rule="none"', "attack.count=0"


class Counter:
    """A proxy that counts what it carries."""

    def __init__(self, stack):
        self.pieces = []
        self._port = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._target = None

    def route(self, address):
        if self._target is None:
            self._target = address.split(":")
            threading.Thread(target=self._accept, daemon=True).start()
        return f"127.0.0.1:{self._port.getsockname()[1]}"

    def _accept(self):
        with suppress(OSError):
            while near := self._port.accept()[0]:
                far = socket.create_connection(self._target)
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._carry, args=(source, sink), daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError), source:
            while piece := source.recv(2**18):
                self.pieces.append(len(piece))
                sink.sendall(piece)
            sink.shutdown(socket.SHUT_RDWR)


def run(*settings):
    """Return the megabytes at the coordinator's port, and each round's report."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=ON_DISK)))
        os.environ.update(quiet_environment(folder / "home"))
        from secagg.engines import local  # only now that Flower cannot call out
        from secagg.engines.apps import prepared_apps
        from secagg.runs.lifecycle import logging_to

        config = to_run(load_config(find_config("local"), [*SETTINGS, *settings]))
        out, reports, counter = folder / "out", [], Counter(stack)
        out.mkdir()
        stack.enter_context(redirect_stderr(stack.enter_context((out / LOG).open("w"))))
        stack.enter_context(logging_to(out))
        apps = stack.enter_context(prepared_apps(config, folder, out, reports.append))
        local.serve(apps, counter.route)
        return sum(counter.pieces) / 1e6, reports


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=20)
    parser.add_argument("--relays", type=int, default=2)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    common, relays = (f"sites={options.sites}", *options.settings), f"relays={options.relays}"
    rows = {
        "no relays, no filter": (NO_FILTER, NO_ATTACK),
        "relays, no filter": (relays, NO_FILTER, NO_ATTACK),
        "relays, `auto`": (relays, NO_ATTACK),
        "relays, `auto`, an attacker": (relays,),
    }
    print("| | MB | Fall | Left out in each round | Model's hash |\n|---|---|---|---|---|")
    direct = None
    for label, settings in rows.items():
        megabytes, reports = run(*common, *settings)
        direct = direct or megabytes
        left_out = "; ".join(", ".join(each.excluded) or "nobody" for each in reports)
        cells = f"{megabytes:,.0f}", f"{1 - megabytes / direct:.1%}", left_out
        print(f"| {label} | {' | '.join(cells)} | {reports[-1].model_sha256[:12]} |", flush=True)
        for warning in (each for report in reports for each in report.warnings if "relay" in each):
            print(warning)


if __name__ == "__main__":
    main()
