"""A secure, filtered round on the `local` engine, beside plain FedAvg on Flower as shipped.

    .venv/bin/python benchmarks/deployment.py [--slow]

Both train the same task at four sites, each a process of its own on loopback.
"""

import argparse
import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr
from pathlib import Path

from slow_link import DESCRIPTION, slow_link

from secagg.config.defaults import to_run
from secagg.config.loading import find_config, load_config
from secagg.engines.environment import quiet_environment
from secagg.runs.results import LOG

SITES = 4
ROUNDS = 7  # the first two are not timed
ON_DISK = "/var/tmp"  # /tmp may be in memory
BIN = Path(sys.executable).parent

PROJECT = """
[project]
name = "plain"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
components = { serverapp = "plain:server", clientapp = "plain:client" }
"""

APP = """
import time
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from secagg.config.loading import find_config
from secagg.config.loading import load_config
from secagg.training.catalogue import load_trainer

task = load_trainer(load_config(find_config("local"), ["attack.count=0"]))
client = ClientApp()
server = ServerApp()

def record(model):
    return ArrayRecord({name: Array(values) for name, values in model.items()})

def tensors(arrays):
    return {name: array.numpy() for name, array in arrays.items()}

@client.train()
def train(message, context):
    site, round_ = context.node_config["partition-id"], message.content["config"]["server-round"]
    model, _ = task.train(tensors(message.content["arrays"]), site, round_)
    weight = MetricRecord({"num-examples": task.weights[site]})
    return Message(RecordDict({"arrays": record(model), "metrics": weight}), reply_to=message)

@server.main()
def main(grid, context):
    def evaluate(round_, arrays):
        scores = task.evaluate(tensors(arrays))
        with open(TIMES, "a") as times:
            print(time.monotonic(), file=times)
        return MetricRecord(scores)

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=SITES, min_available_nodes=SITES)
    strategy.start(grid, record(task.initial_model()), ROUNDS, evaluate_fn=evaluate)
"""


def secure(folder: Path, route) -> list[float]:
    """When each round ended."""
    os.environ.update(quiet_environment(folder / "home"))
    from secagg.engines import local  # only now that Flower cannot call out
    from secagg.engines.apps import prepared_apps
    from secagg.runs.lifecycle import logging_to

    config = to_run(load_config(find_config("local"), ["attack.count=0", f"rounds={ROUNDS}"]))
    out, ends = folder / "out", []

    def report(round_) -> None:
        if len(round_.accepted) == SITES:
            ends.append(time.monotonic())

    out.mkdir()
    with (
        (out / LOG).open("w") as log,
        redirect_stderr(log),
        logging_to(out),
        prepared_apps(config, folder, out, report) as apps,
    ):
        local.serve(apps, route)
    return ends


def plain(folder: Path, route) -> list[float]:
    app, times = folder / "app", folder / "times"
    app.mkdir()
    (app / "pyproject.toml").write_text(PROJECT)
    (app / "plain.py").write_text(f"TIMES, SITES, ROUNDS = {str(times)!r}, {SITES}, {ROUNDS}{APP}")
    environment = quiet_environment(folder / "home")
    environment["PATH"] = f"{BIN}:{environment['PATH']}"
    link, *nodes = free_ports(1 + SITES)
    address = f"127.0.0.1:{link}"
    settings = Path(environment["FLWR_HOME"], "config.toml")
    settings.parent.mkdir()
    settings.write_text(f'[superlink.here]\naddress = "{address}"\ninsecure = true\n')
    with ExitStack() as stack:
        log = stack.enter_context((folder / "flower.log").open("w"))

        def start(*command: str) -> None:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.terminate)

        start("flower-superlink", "--insecure", f"--port={link}")
        for index, port in enumerate(nodes):
            options = (f"--superlink={route(address)}", f"--node-config=partition-id={index}")
            start("flower-supernode", "--insecure", f"--port={port}", *options)
        time.sleep(30)
        command = ["flwr", "run", app, "here", "--stream"]
        subprocess.run(command, env=environment, stdout=log, stderr=log, check=False)
    if not times.exists():
        sys.exit((folder / "flower.log").read_text())
    return [float(line) for line in times.read_text().split()][1:]


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


def median_round(ends: list[float]) -> float:
    if len(ends) != ROUNDS:
        sys.exit(f"only {len(ends)} of {ROUNDS} rounds completed")
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--slow", action="store_true", help=f"give each site {DESCRIPTION}")
    slow = parser.parse_args().slow
    with tempfile.TemporaryDirectory(dir=ON_DISK) as folder, ExitStack() as links:

        def route(address: str) -> str:
            return links.enter_context(slow_link(address)) if slow else address

        theirs, ours = (median_round(each(Path(folder), route)) for each in (plain, secure))
    print("| | Seconds | Times as fast |\n|---|---|---|")
    print(f"| plain FedAvg, on Flower as shipped | {theirs:.1f} | 1 |")
    print(f"| masks and `auto`, on `local` | {ours:.1f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
