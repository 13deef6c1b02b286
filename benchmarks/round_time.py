"""A whole round on Flower: plain FedAvg, Flower's SecAgg+, and secagg.

    .venv/bin/python benchmarks/round_time.py [--quick] [--even | --slow] [--parameters N ...]

All run on the same nodes, whose clients do no training: in one simulation, or with --slow on the
`local` engine's processes, behind slow links. Linux only.
"""

import argparse
import itertools
import json
import logging
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Sized
from contextlib import nullcontext
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from floor import FLOORS, run_floor
from floor import site as floor_site
from flwr.app import Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from slow_link import DESCRIPTION

import secagg
from secagg.crypto.masks import WORD, Mask, Masker
from secagg.crypto.signing import verify_once
from secagg.engines.environment import quiet_environment, referee_process
from secagg.transports.flower.records import array_record, sole_tensors
from secagg.transports.flower.simulation import deliver_now

SCRATCH = Path(os.environ.get("SECAGG_BENCH", ""))
MOST_SITES, TENSORS, WEIGHT = 10, 10, 100
# With more real processes, a small machine's cores would be the limit, and not the links.
SITES = 5 if "--slow" in sys.argv else MOST_SITES
PLAIN, PEER = "plain FedAvg", "Flower's SecAgg+"
ON_DISK = "/var/tmp"  # /tmp may be in memory
UNTIMED = 2  # the first round takes the long way, and so may the second
COLUMNS = {
    "Round, s": "{:.2f}",
    "Against SecAgg+": "{:.1f}×",
    "Times FedAvg's": "{:.1f}×",
    "Messages": "{:.3g}",
    "Site's CPU, s": "{:.3f}",
    "Bytes up": "{:.2f}",
    "Bytes down": "{:.2f}",
    "Site, MB": "{:.0f}",
    "Server, MB": "{:.0f}",
    "Idle": "{:.0%}",
    "Disk": "{:.0%}",
}
IN_MEMORY = "masks, `auto`, folders on tmpfs"
OURS = {
    "masks": {"filter": "none"},
    "masks, 16 bits": {"filter": "none", "bits": 16},
    "masks, `auto`": {"judge": "coordinator"},
    IN_MEMORY: {"judge": "coordinator"},
    "masks, `auto`, a jury": {},
    "masks, `auto`, a referee": {"referee": True},
    "multi-key CKKS, `auto`": {"scheme": "mk-ckks", "judge": "coordinator"},
    "CKKS, `auto`": {"scheme": "ckks"},
}
QUICK = ["masks", "masks, `auto`", "masks, `auto`, a jury", "masks, `auto`, a referee"]


@lru_cache(maxsize=1)
def noise(size):
    return np.random.default_rng(0).standard_normal(size + MOST_SITES, np.float32) / 100


def trained(tensors, site):
    """Each site moves as far as the others, in a direction of its own."""
    return [values + noise(len(values))[site : site + len(values)] for values in tensors]


class LegacyClient(NumPyClient):
    def __init__(self, site):
        self.site = site

    def fit(self, parameters, config):
        return trained(parameters, self.site), WEIGHT, {}


def train(message, context):
    model = sole_tensors(message.content)
    arrays = dict(
        zip(model, trained(model.values(), context.node_config["partition-id"]), strict=True)
    )
    content = {"arrays": array_record(arrays), "metrics": MetricRecord({"num-examples": WEIGHT})}
    return Message(RecordDict(content), reply_to=message)


@lru_cache(maxsize=1)
def client_app(name, folder):
    if name == PEER:
        return ClientApp(
            client_fn=lambda context: LegacyClient(context.node_config["partition-id"]).to_client(),
            mods=[secaggplus_mod],
        )
    if name in FLOORS:
        return partial(floor_site, name, folder, SITES, train)
    app = ClientApp(mods=[] if name == PLAIN else [secagg.SecureMod(folder)])
    app.train()(train)
    return app


def peak_memory(process="self"):
    """In MB, since the last call."""
    status = Path(f"/proc/{process}/status").read_text()
    Path(f"/proc/{process}/clear_refs").write_text("5")
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1000


def size_of(message):
    values = (value for record in message.content.values() for value in record.values())
    parts = (part for value in values for part in (value if isinstance(value, list) else [value]))
    data = (getattr(part, "data", part) for part in parts)
    return sum(len(each) if isinstance(each, Sized) else 8 for each in data)


def metered(message, context):
    """Hands the message to the client that is being measured. Its own time counts in the round."""
    app, received = client_app(*json.loads((SCRATCH / "current").read_text())), size_of(message)
    verify_once.cache_clear()  # real sites do not share a process
    started = time.process_time()
    reply = app(message, context)
    row = [time.monotonic(), time.process_time() - started, size_of(reply), received, os.getpid()]
    with (SCRATCH / "meter").open("a") as meter:
        print(json.dumps(row), file=meter)
    return reply


def run_peer(grid, context, model, rounds, ended):
    """Every site is a neighbour of all others, as in ours."""
    strategy = legacy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=SITES,
        min_available_clients=SITES,
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters(list(model.values())),
        evaluate_fn=ended,
    )
    workflow = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=2)
    DefaultWorkflow(fit_workflow=workflow)(
        grid, LegacyContext(context, ServerConfig(rounds), strategy)
    )


def ticks():
    """The machine's: all of them, those spent idle, and those spent waiting for the disk."""
    counts = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return np.array([sum(counts), counts[3], counts[4]])


def readings():
    return [json.loads(line) for line in (SCRATCH / "meter").read_text().splitlines()]


def sites_memory():
    return max(map(peak_memory, {process for *_, process in readings()}))


def measure(name, grid, context, model, rounds, folder):
    ends, spent = [], []
    (SCRATCH / "current").write_text(json.dumps([name, folder]))
    (SCRATCH / "meter").write_text("")
    peak_memory()

    def ended(*_):
        if len(ends) == UNTIMED:
            sites_memory()
        ends.append(time.monotonic())
        spent.append(ticks())

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=SITES, min_available_nodes=SITES)
    if name == PEER:
        run_peer(grid, context, model, rounds, ended)
    elif name in FLOORS:
        run_floor(name, grid, model, rounds, ended)
    elif name == PLAIN:
        strategy.start(grid, array_record(model), rounds, evaluate_fn=ended)
    else:
        secagg.provision(folder, SITES, **OURS[name])
        has_referee = Path(folder, "referee").exists()
        with (
            referee_process(Path(folder), SCRATCH, SCRATCH)
            if has_referee
            else nullcontext() as address
        ):
            secure = secagg.SecureStrategy(strategy, folder, referee=address)
            secure.start(grid, array_record(model), rounds, evaluate_fn=ended)
    _, cpu, up, down, _ = np.array([r for r in readings() if ends[UNTIMED] < r[0] < ends[-1]]).T
    share, size = 1 / SITES / (rounds - UNTIMED), sum(values.size for values in model.values())
    if up.sum() * share < size:
        sys.exit(f"{name}: not every site uploaded in every round")
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends[UNTIMED:]))
    whole, idle, disk = spent[-1] - spent[UNTIMED]
    return (
        seconds,
        len(cpu) * share,
        cpu.sum() * share,
        up.sum() * share / size,
        down.sum() * share / size,
        sites_memory(),
        peak_memory(),
        idle / whole,
        disk / whole,
    )


def floor(size):
    """One site's masks alone: AES-256-CTR over the same bytes, added in place."""
    words, masker = np.ones(size, WORD), Masker(Mask(bytes([n]) * 32) for n in range(SITES))
    return statistics.median(timeit.repeat(lambda: masker.apply(words), number=1))


def wake_for_peers(grid):
    """Spare the peers, which use `send_and_receive`, the simulation's pauses as we spare ours."""
    push = grid.push_messages

    def push_and_wake(messages):
        ids = push(messages)
        if len(ids) > 1:  # we push singly, and wake it after the last
            deliver_now()
        return ids

    grid.push_messages, grid.pull_interval = push_and_wake, 0.005


def compare(options, grid, context):
    logging.getLogger("flwr").setLevel(logging.ERROR)
    if options.even:
        wake_for_peers(grid)
    for size in options.parameters or [1_000_000, 10_000_000][: 1 if options.slow else 2]:
        # Tensors that were alike would cross the network only once.
        model = {f"layer{n}": np.full(size // TENSORS, n / 10, np.float32) for n in range(TENSORS)}
        print(f"\n{SITES} sites, {size:,} parameters; one site's masks take {floor(size):.3f} s\n")
        print(f"| | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
        rows, shown = {}, 0
        ours = options.only or (QUICK if options.quick else OURS)
        for name in (PEER, PLAIN, *ours, *(FLOORS if options.floors else ())):
            timed = 11 if size < 2_000_000 and not options.slow else 1 if "CKKS" in name else 5
            place = "/dev/shm" if name == IN_MEMORY else SCRATCH
            with tempfile.TemporaryDirectory(dir=place) as folder:
                rounds = UNTIMED + (options.rounds or timed)
                rows[name] = measure(name, grid, context, model, rounds, folder)
            if PLAIN in rows:
                for label, (seconds, *rest) in list(rows.items())[shown:]:
                    figures = (seconds, rows[PEER][0] / seconds, seconds / rows[PLAIN][0], *rest)
                    cells = map(str.format, COLUMNS.values(), figures)
                    print(f"| {label} | {' | '.join(cells)} |", flush=True)
                shown = len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parameters", type=int, nargs="+")
    parser.add_argument("--only", nargs="+", choices=OURS, metavar="ROW", help="which of ours")
    parser.add_argument("--floors", action="store_true", help="add the trips and primitives alone")
    parser.add_argument("--quick", action="store_true", help="masks alone, under each judge")
    parser.add_argument("--rounds", type=int, help="how many are timed")
    engine = parser.add_mutually_exclusive_group()
    engine.add_argument("--even", action="store_true", help="spare the peers Flower's pauses too")
    engine.add_argument("--slow", action="store_true", help=f"real processes, at {DESCRIPTION}")
    options = parser.parse_args()
    if options.slow:
        from resident_nodes import resident_nodes  # which a simulation's workers need not load

        with resident_nodes(SCRATCH / "nodes", SITES, "round_time:metered") as (grid, context):
            compare(options, grid, context)
        return
    backend = {
        "init_args": {"address": "local"},
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
    }
    server, client = ServerApp(), ClientApp()
    server.main()(partial(compare, options))
    client.train()(metered)
    run_simulation(server, client, SITES, backend_config=backend)


if __name__ == "__main__":  # start again, where neither Flower nor Ray calls out
    with tempfile.TemporaryDirectory(dir=ON_DISK) as scratch:
        settings = quiet_environment(Path(scratch, "home")) | {"SECAGG_BENCH": scratch}
        settings["PYTHONPATH"] = os.pathsep.join(sys.path)
        command = [sys.executable, "-c", "import round_time; round_time.main()", *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=settings).returncode)
