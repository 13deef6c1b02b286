"""How a round's cost grows with the number of sites and of parameters, through the real protocol.

    .venv/bin/python benchmarks/scale.py [sites] [parameters] [memory]

Every party keeps its state on disk. Times are CPU seconds, less the time inside a site's store.
Memory is what a party allocates, and not the stored vector that it maps.
"""

import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
from flwr.app import RecordDict
from site_work import TimedSites, TimedStore, model_and_trained

from secagg.enrolment.planning import draft_plan, parties_in_memory
from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.coordinator.run import Run
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.site.machine import Site
from secagg.protocol.steps import RIDES
from secagg.storage.disk import DiskStore
from secagg.transports.flower import records

EVERYONE_ALIKE = {"rule": "norm"}  # the sites send one update, which `auto` would call copying


class Sites(TimedSites):
    """Some vanish, half before they upload and half once accepted. It can also watch memory."""

    def __init__(self, *arguments, vanishing=()):
        super().__init__(*arguments)
        self.silent_at = {name: ("upload", "unmask")[n % 2] for n, name in enumerate(vanishing)}
        self.site_peak = self.coordinator_peak = 0

    def exchange(self, requests):
        for name, request in requests.items():
            if self.silent_at.get(name) == request.step:
                yield name, Failure("vanished")
                continue
            before, peak = tracemalloc.get_traced_memory()
            self.coordinator_peak = max(self.coordinator_peak, peak)
            tracemalloc.reset_peak()
            (answer,) = super().exchange({name: request})
            self.site_peak = max(self.site_peak, tracemalloc.get_traced_memory()[1] - before)
            tracemalloc.reset_peak()
            if self.silent_at.get(name) == RIDES.get(request.step, ""):  # nor may that ride ahead
                answer = name, answer[1].alone()
            yield answer
            del answer


class Federation:
    def __init__(self, sites, parameters, scratch):
        plan = draft_plan(
            sites,
            scheme="mask",
            filter=EVERYONE_ALIKE,
            colluders=1,
            min_sites=None,
            judge="coordinator",
        )
        parties, self.names = parties_in_memory(plan, time.time()), list(plan.sites)
        self.stores = {name: TimedStore(Path(scratch, name)) for name in self.names}
        machines = {name: Site(parties[name], self.stores[name]) for name in self.names}
        model, trained = model_and_trained(parameters)
        self.tensors = tuple((name, values.shape, "float32") for name, values in model.items())
        self.content = RecordDict({"arrays": records.array_record(model)})
        self.arguments = machines, self.content, trained
        self.run = Run(parties[COORDINATOR], DiskStore(Path(scratch, COORDINATOR)))

    def timed(self, act, vanishing=()):
        """The transport, one site's median time, and the coordinator's."""
        sites = Sites(*self.arguments, vanishing=vanishing)
        for store in self.stores.values():
            store.seconds = 0.0
        started = time.process_time()
        act(sites)
        coordinator = time.process_time() - started - sites.seconds.total()
        own = (sites.seconds[name] - self.stores[name].seconds for name in self.names)
        return sites, statistics.median(own), coordinator

    def enrol(self):
        return self.timed(lambda sites: self.run.enrol(sites, self.names))

    def round(self, vanishing=()):
        def aggregate(sites):
            brief = records.instructions_of("train", self.content)
            outcome = self.run.aggregate(sites, self.names, self.tensors, brief)
            if len(outcome.weights) != len(self.names) - (len(vanishing) + 1) // 2:
                sys.exit(f"the round did not go as planned: {outcome}")
            self.peak = max(sites.coordinator_peak, tracemalloc.get_traced_memory()[1])

        return self.timed(aggregate, vanishing)


def by_sites():
    print("| Sites | Round: a site, s | coordinator, s | Enrolment: a site, s | coordinator, s |")
    with tempfile.TemporaryDirectory() as scratch:
        both = [Federation(count, 1_000_000, Path(scratch, str(count))) for count in (20, 200)]
        enrolments = [each.enrol()[1:] for each in both]
        # Taking turns spreads any other load on the machine over both.
        rounds = [
            [each.round(each.names[: len(each.names) // 10])[1:] for each in both] for _ in range(3)
        ]
    for each, round_, enrolment in zip(both, np.median(rounds, axis=0), enrolments, strict=True):
        figures = " | ".join(f"{seconds:.3f}" for seconds in (*round_, *enrolment))
        print(f"| {len(each.names)} | {figures} |", flush=True)


def by_parameters():
    print("| Parameters | A site's round, s | The coordinator's, s |")
    for size in (10_000_000, 100_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            federation = Federation(10, size, scratch)
            federation.enrol()
            _, site, coordinator = federation.round()
        print(f"| {size:,} | {site:.2f} | {coordinator:.2f} |", flush=True)


def memory():
    print("| Sites | A site's extra memory, in models | The coordinator's |")
    size = 100_000_000
    for count in (3, 6):
        with tempfile.TemporaryDirectory() as scratch:
            federation = Federation(count, size, scratch)
            federation.enrol()
            tracemalloc.start()
            sites, _, _ = federation.round()
            tracemalloc.stop()
        shares = np.array([sites.site_peak, federation.peak]) / (4 * size)
        print(f"| {count} | {shares[0]:.2f} | {shares[1]:.2f} |", flush=True)


if __name__ == "__main__":
    parts = {"sites": by_sites, "parameters": by_parameters, "memory": memory}
    for part in sys.argv[1:] or parts:
        parts[part]()
