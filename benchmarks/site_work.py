"""One site's work in a round, beside Flower's SecAgg+ client code, in one run.

    .venv/bin/python benchmarks/site_work.py [--parameters N] [--sites N] [--repeats N]

Both sides are given a trained model and timed, in CPU seconds, until their last message of the
round is made. Our enrolment and first rounds, which happen once in a run, are left out. Our sites
keep their state on disk, and count that, and the hash of the model that they were sent. Their
training is a pause, as on a GPU. What they do during it counts only in the whole round's figure.
"""

import argparse
import cProfile
import logging
import pstats
import re
import statistics
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from flwr.client.mod.secure_aggregation.secaggplus_mod import (
    SecAggPlusState,
    _collect_masked_vectors,
    _setup,
    _share_keys,
    _unmask,
)
from flwr.common import ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import Key

from secagg.crypto.signing import verify_once
from secagg.enrolment.planning import draft_plan, parties_in_memory
from secagg.protocol.coordinator.run import Run
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.site.contribution import Assignment, Update
from secagg.protocol.site.machine import Site
from secagg.protocol.steps import Step
from secagg.storage.disk import DiskStore
from secagg.tensors.layout import specs_of
from secagg.transports.flower import records

TENSORS = 10
WEIGHT = 100
TRAINING_SECONDS = 0.5
UNTIMED = 1  # the first round takes the long way
ON_DISK = "/var/tmp"  # /tmp may be in memory
RULES = {"masks, no filter": "none", "masks, `auto`": "auto"}
COLUMNS = ["Once trained, s", "Times as fast", "Whole round, s", "Times as fast", "Bytes up"]
PARTS = {  # by the functions whose own time they are
    "AES-CTR": "update_into",
    "adding the masks": "masks.py",
    "SHA-256 of the model and the upload": r"'update' of .*hash",
    "signatures": "'sign'|'verify'",
    "checking the stored update": "authenticate",
    "subtracting and encoding": r"change.py|'reduce'|einsum|_kernels.scale|store.py:write",
    "the sketch": r"_kernels.sketch|sketch.py|'update' of .*cipher",
    "writing, reading and erasing files": r"posix\.(?!fsync)|BufferedWriter|io.open",
    "waiting for the disk, which is not CPU time": "fsync",
    "all else, which the profiler inflates": "",
}


class TimedSites:
    """A transport that does what SecureMod does with each request, and times it."""

    def __init__(self, sites, content, trained, profile=None):
        self.profile = profile or nullcontext()
        self.pause = 0 if profile else TRAINING_SECONDS  # a profile sees only this thread
        self.sites = sites
        self.content = content
        self.trained = trained
        self.seconds = Counter()
        self.while_training = Counter()
        self.sent = Counter()

    def exchange(self, requests):
        for name, request in requests.items():
            verify_once.cache_clear()  # real sites do not share a process
            started = time.process_time()
            with self.profile:
                assignment = self.assignment(name) if request.step == Step.TRAIN else None
                reply = self.sites[name].handle(request, assignment)
                records.packet_records(reply)
            self.seconds[name] += time.process_time() - started
            self.sent[name] += reply.size
            yield name, reply
            del reply

    def assignment(self, name):
        digest = records.instructions_of("train", self.content).digest
        return Assignment(digest, partial(self.train, name))

    def train(self, name):
        started = time.process_time()
        time.sleep(self.pause)
        self.while_training[name] += time.process_time() - started
        return Update(self.trained, records.sole_tensors(self.content), WEIGHT)


def model_and_trained(parameters):
    rng, size = np.random.default_rng(0), parameters // TENSORS
    model = {f"layer{index}": rng.standard_normal(size, np.float32) for index in range(TENSORS)}
    trained = {name: v + rng.standard_normal(size, np.float32) / 100 for name, v in model.items()}
    return model, trained


class Federation:
    """Sites that are in their steady state, in which each round is like the last."""

    def __init__(self, sites, model, trained, rule, scratch):
        self.plan = plan = draft_plan(
            sites, scheme="mask", filter=rule, colluders=1, min_sites=None, judge="coordinator"
        )
        parties = parties_in_memory(plan, time.time())
        stores = {name: DiskStore(Path(tempfile.mkdtemp(dir=scratch))) for name in plan.sites}
        machines = {name: Site(parties[name], stores[name]) for name in plan.sites}
        self.content = RecordDict({"arrays": records.array_record(model)})
        self.transport = partial(TimedSites, machines, self.content, trained)
        self.tensors = specs_of(model)
        ledger = DiskStore(Path(tempfile.mkdtemp(dir=scratch)), durable=False)
        self.run = Run(parties[COORDINATOR], ledger)
        self.run.enrol(self.transport(), plan.sites)
        for _ in range(UNTIMED):
            self.round()

    def round(self, profile=None):
        timed = self.transport(profile)
        instructions = records.instructions_of("train", self.content)
        outcome = self.run.aggregate(timed, self.plan.sites, self.tensors, instructions)
        if len(outcome.weights) != len(self.plan.sites):
            raise SystemExit(f"the round did not accept every site: {outcome}")
        after = statistics.median((timed.seconds - timed.while_training).values())
        return after, statistics.median(timed.seconds.values()), max(timed.sent.values())


def flower_round(sites, trained):
    """Flower's defaults, with every site a neighbour, as in ours. Only the first site is timed."""
    settings = {
        Key.SAMPLE_NUMBER: sites,
        Key.SHARE_NUMBER: sites,
        Key.THRESHOLD: 2,
        Key.CLIPPING_RANGE: 8.0,
        Key.TARGET_RANGE: 2**22,
        Key.MOD_RANGE: 2**32,
        Key.MAX_WEIGHT: 1000.0,
    }
    states = [SecAggPlusState(nid=node) for node in range(sites)]
    seconds = 0.0

    def stage(function, state, config, *more):
        nonlocal seconds
        started = time.process_time()
        result = function(state, ConfigRecord(config), *more)
        seconds += (time.process_time() - started) * (state is states[0])
        return result

    keys = {str(state.nid): list(stage(_setup, state, settings).values()) for state in states}
    dealt = [stage(_share_keys, state, keys) for state in states]
    received = {
        Key.SOURCE_LIST: list(range(1, sites)),
        Key.CIPHERTEXT_LIST: [shares[Key.CIPHERTEXT_LIST][0] for shares in dealt[1:]],
    }
    parameters = ndarrays_to_parameters(list(trained.values()))
    masked = stage(_collect_masked_vectors, states[0], received, WEIGHT, parameters)
    alive = {Key.ACTIVE_NODE_ID_LIST: list(range(sites)), Key.DEAD_NODE_ID_LIST: []}
    stage(_unmask, states[0], alive)
    return seconds, seconds, sum(map(len, masked[Key.MASKED_PARAMETERS]))


def parts_of(profile, sites):
    """One site's milliseconds."""
    parts = dict.fromkeys(PARTS, 0.0)
    for (file, _, function), (_, _, seconds, *_) in pstats.Stats(profile).stats.items():
        part = next(n for n, pattern in PARTS.items() if re.search(pattern, f"{file}:{function}"))
        parts[part] += 1000 * seconds / sites
    return parts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parameters", type=int, default=10_000_000)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.WARNING)
    model, trained = model_and_trained(options.parameters)
    size = options.parameters // TENSORS
    with tempfile.TemporaryDirectory(dir=ON_DISK) as scratch:
        ours = {
            name: Federation(options.sites, model, trained, rule, scratch)
            for name, rule in RULES.items()
        }
        rounds = {"Flower's SecAgg+": partial(flower_round, options.sites, trained)}
        rounds |= {name: each.round for name, each in ours.items()}
        # Taking turns spreads any other load on the machine over all of them.
        samples = [[one() for one in rounds.values()] for _ in range(options.repeats)]
        profiles = {name: cProfile.Profile() for name in ours}
        for name, profile in profiles.items():
            ours[name].round(profile)
    medians = np.median(samples, axis=0)
    print(f"\n{size * TENSORS:,} parameters, {options.sites} sites, median of {options.repeats}")
    print(f"\n| | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    peer = medians[0][0]
    for name, (after, whole, sent) in zip(rounds, medians, strict=True):
        print(
            f"| {name} | {after:.3f} | {peer / after:.1f} | {whole:.3f} | {peer / whole:.1f} | "
            f"{sent / (size * TENSORS):.3f} |"
        )
    print("\n| Milliseconds, in one profiled round | No filter | `auto` |\n|---|---|---|")
    plain, filtered = (parts_of(profile, options.sites) for profile in profiles.values())
    for part in PARTS:
        print(f"| {part} | {plain[part]:.0f} | {filtered[part]:.0f} |")


if __name__ == "__main__":
    main()
