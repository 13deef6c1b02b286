"""The `local` engine: the commands of a deployment, all on this machine's loopback."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from secagg.engines.apps import Apps
from secagg.errors import SecAggError
from secagg.protocol.plan import COORDINATOR
from secagg.runs.results import LOG
from secagg.services.control import LOOPBACK, SECAGG, connections, coordinator_client
from secagg.services.submit import run_on_coordinator
from secagg.storage.party_folder import party_folder, update_policy

_START_SECONDS = 600


def serve(apps: Apps, route: Callable[[str], str] = str) -> None:
    """`route` is given the coordinator's address for each node, and may put a proxy before it."""
    job, log = apps.job, apps.job.out / LOG
    hub, anywhere = party_folder(job.federation, COORDINATOR), f"{LOOPBACK}:0"
    with ExitStack() as stack:
        options = (f"--listen={anywhere}", f"--metrics={anywhere}")
        coordinator = _start(stack, "coordinator", "start", str(hub), *options)
        hub_address = _address("the coordinator", coordinator, log)
        plan, nodes = job.config.plan(), {}
        for name in plan.relays:
            options = (f"--coordinator={route(hub_address)}", f"--listen={anywhere}")
            folder = party_folder(job.federation, name)
            nodes[name] = _start(stack, "relay", "start", str(folder), *options)
        relays = [f"--relay={_address(name, nodes[name], log)}" for name in plan.relays]
        for index, name in enumerate(plan.sites):
            folder, config = party_folder(job.federation, name), job.config
            # Whoever runs the config is every site's operator, and has chosen its code and data.
            data = {
                "data" if config.data.split == "own" else "shared_data": config.data.path_at(index)
            }
            own = {"code": config.site_imports, "init": config.model.init, "reproducible": True}
            update_policy(folder, **own, **data)
            address = f"--coordinator={route(hub_address)}"
            relay = [relays[index % len(relays)]] if relays else []
            nodes[name] = _start(stack, "site", "start", str(folder), address, *relay)
        client = stack.enter_context(coordinator_client(hub))
        deadline = time.monotonic() + _START_SECONDS
        while away := [site for site, each in connections(client).items() if not each.connected]:
            dead = [site for site in away if nodes[site].poll() is not None]
            if dead or time.monotonic() > deadline:
                raise SecAggError(f"{(dead or away)[0]} did not start: see {log}")
            time.sleep(0.2)
        run_on_coordinator(job, client, print)


def _address(name: str, service: "subprocess.Popen[str]", log: Path) -> str:
    if not (greeting := service.stdout.readline() if service.stdout else ""):
        raise SecAggError(f"{name} did not start: see {log}")
    return greeting.split()[-1]


def _start(stack: ExitStack, *arguments: str) -> "subprocess.Popen[str]":
    output = subprocess.PIPE if arguments[0] != "site" else sys.stderr
    command = [sys.executable, "-P", "-m", *SECAGG, *arguments]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=output, stderr=sys.stderr, encoding="utf-8"
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process
