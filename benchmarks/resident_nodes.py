"""The `local` engine's coordinator and SuperNodes, made to carry any Flower app over slow links."""

import logging
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

from flwr.app import Context, RecordDict
from flwr.superlink.grid import http_grid
from slow_link import slow_link

import secagg
from secagg.enrolment import tls
from secagg.enrolment.invitation import coordinator_context
from secagg.services.control import SECAGG, connections, coordinator_client
from secagg.services.flower_runtime import supernode
from secagg.services.flower_runtime.server_run import new_run
from secagg.transports.flower import strategy
from secagg.transports.flower.coordinator import GridCoordinator
from secagg.transports.flower.courier import Courier
from secagg.transports.streams.shelf import Allowance, Shelf

_POLL_SECONDS = 0.1


@contextmanager
def resident_nodes(folder, sites, handler):
    """Give a Grid and a Context. Each node answers with the function that `handler` names."""
    # Flower's strategies would wait 3 s between polls here, and 0.1 s in a simulation.
    http_grid.time = SimpleNamespace(time=time.time, sleep=lambda _: time.sleep(_POLL_SECONDS))
    hub = secagg.provision(folder, sites) / "coordinator"
    shelf = Shelf(hub)
    for_peers = Allowance(inside={f"site-{site}": 2**32 for site in range(sites)})
    shelf.allow(for_peers)  # which send everything through Flower

    class Streaming(GridCoordinator):
        """Carries models and uploads as a deployment does."""

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options, shelf=shelf)

        def __exit__(self, *error):
            super().__exit__(*error)
            shelf.allow(for_peers)

    strategy.GridCoordinator = Streaming
    with ExitStack() as stack:

        def start(*arguments, **pipes):
            process = subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        options = ("--listen=127.0.0.1:0", "--metrics=127.0.0.1:0")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        coordinator = start("-m", *SECAGG, "coordinator", "start", hub, *options, **pipes)
        address = coordinator.stdout.readline().split()[-1]
        nodes = [
            start(__file__, folder, site, stack.enter_context(slow_link(address)), handler)
            for site in range(sites)
        ]
        client = stack.enter_context(coordinator_client(hub))
        while not all(each.connected for each in connections(client).values()):
            if any(node.poll() is not None for node in nodes):
                sys.exit("a node did not start")
            time.sleep(0.5)
        with new_run(client) as grid:
            yield grid, Context(grid.run.run_id, 0, {}, RecordDict(), {})


def serve_node(federation, site, address, handler):
    folder, handle = Path(federation, "sites", f"site-{site}"), resolve_name(handler)
    context = Context(0, 0, {"partition-id": int(site)}, RecordDict(), {})
    logging.getLogger("flwr").setLevel(logging.ERROR)
    trust, key = partial(coordinator_context, folder), tls.read_key(folder / tls.NODE_KEY)
    carry = partial(Courier(folder, address).carry, handle=partial(handle, context=context))
    supernode._LONG_PART_BYTES = 2**32  # or the peers would send their tensors one by one
    supernode.run_supernode(address, trust, key, lambda message, _: carry(message), lambda *_: None)


if __name__ == "__main__":
    serve_node(*sys.argv[1:])
