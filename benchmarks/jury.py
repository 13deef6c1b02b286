"""What a jury costs a site, and whether its verdict and mean are those of the coordinator.

    .venv/bin/python benchmarks/jury.py [beside | twice SCRIPT ... | SITESxPARAMETERS ...]

A tenth of the sites send their updates times −10. The second round is measured, since it has a
trend. Beside the jury, the coordinator's own judging is run on the sketches that were dealt.
`beside` compares the CPU time of whole rounds of 10 sites under each judge. `twice` runs another
benchmark with a jury, and counts the verdicts that the coordinator would have given too.
"""

import os
import runpy
import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np

from secagg import InMemoryFederation
from secagg.crypto.signing import verify_once
from secagg.protocol.coordinator.trend import trend_sketch
from secagg.protocol.judges.interface import decide_here
from secagg.protocol.judges.jury import judge as jury
from secagg.protocol.judges.jury.trial import Trial
from secagg.protocol.judges.verdict import Sketches, Submission, decide
from secagg.protocol.site.machine import Site

SIZES = ("3x30", "5x30", "10x1000000", "10x2000000", "10x10000000")
TURNS = 11
HEADER = (
    "Sites",
    "Parameters",
    "Same verdict",
    "Mean's error",
    "A juror, s",
    "of which the jury",
    "Coordinator, s",
    "A juror sends, kB",
    "Bytes per parameter",
    "A juror receives, kB",
)


class SecondJudge(ExitStack):
    """Notes whether each verdict of a jury is the coordinator's on the sketches that were dealt."""

    def __init__(self):
        super().__init__()
        self.sketches, self.same, self.aside = {}, [], 0.0

    def __enter__(self):
        deal = Trial.deal

        def dealing(trial, session, dealer, values):
            self.sketches[dealer] = values
            return deal(trial, session, dealer, values)

        self.enter_context(patch.object(Trial, "deal", dealing))
        self.enter_context(patch.object(jury, "decide_here", self._judged_twice))
        return self

    def _judged_twice(self, ledger, given):
        started, memory = time.process_time(), ledger.state.reputation.memory
        sketches = {site: self.sketches[site] for site in given.candidates}
        seen = Sketches(ledger.terms, sketches, trend_sketch(ledger))
        clear = Submission(given.uploads, given.candidates, seen)
        sighted = decide(ledger.terms, ledger.scope, "coordinator", clear, memory).verdict
        self.aside += time.process_time() - started
        blind = decide_here(ledger, given)
        self.same.append(blind == sighted.replace(sketch_sum=None))
        return blind


class Meter(SecondJudge):
    """Also times each site's work, and counts what it is sent."""

    def __enter__(self):
        super().__enter__()
        self.seconds, self.for_jury, self.received = Counter(), Counter(), Counter()
        self.jurors, handle, deal = set(), Site.handle, Trial.deal

        def handling(site, packet, assignment=None):
            verify_once.cache_clear()  # real sites do not share a process
            name, started = site._party.name, time.process_time()
            reply = handle(site, packet, assignment)
            self.seconds[name] += (spent := time.process_time() - started)
            self.received[name] += packet.size
            if packet.step == "jury":
                self.for_jury[name] += spent
                self.jurors.add(name)
            return reply

        def dealing(trial, session, dealer, values):
            started = time.process_time()
            dealt = deal(trial, session, dealer, values)
            self.for_jury[dealer] += time.process_time() - started
            return dealt

        self.enter_context(patch.object(Site, "handle", handling))
        self.enter_context(patch.object(Trial, "deal", dealing))
        return self


def row(sites, parameters):
    rng, federation = np.random.default_rng(0), InMemoryFederation(sites, judge="sites")
    common = rng.standard_normal(parameters, np.float32)
    updates = [common + rng.standard_normal(parameters, np.float32) for _ in range(sites)]
    for hostile in updates[: (sites + 5) // 10]:
        hostile *= -10
    federation.aggregate(updates)
    with Meter() as meter:
        started = time.process_time()
        result = federation.aggregate(updates)
        coordinator = time.process_time() - started - meter.seconds.total() - meter.aside
    plain = sum(updates[site].astype(float) for site in result.accepted) / len(result.accepted)

    def of_a_juror(counts):
        return statistics.median(counts[name] for name in meter.jurors)

    return (
        str(sites),
        f"{parameters:,}",
        "yes" if meter.same == [True] else "NO",
        f"{np.abs(result.mean - plain).max() / np.linalg.norm(plain):.0e}",
        f"{of_a_juror(meter.seconds):.3f}",
        f"{of_a_juror(meter.for_jury):.3f}",
        f"{coordinator:.2f}",
        f"{(result.upload_bytes - 4 * parameters) / 1000:,.0f}",
        f"{result.upload_bytes / parameters:.3f}" if parameters >= 1_000_000 else "",
        f"{of_a_juror(meter.received) / 1000:,.0f}",
    )


def beside():
    print("| Parameters | The coordinator judges, s | A jury, s | Added | Single turns |")
    print("|---" * 5 + "|")
    for parameters in (1_000_000, 10_000_000):
        rng = np.random.default_rng(0)
        updates = [rng.standard_normal(parameters, np.float32) for _ in range(10)]
        both = [InMemoryFederation(10, judge=judge) for judge in ("coordinator", "sites")]
        # Taking turns spreads any other load over both. The first round also enrols the sites.
        turns = [[_seconds(each, updates) for each in both] for _ in range(TURNS + 1)][1:]
        clear, blind = np.median(turns, axis=0)
        added = [second / first - 1 for first, second in turns]
        cells = f"{np.median(added):.1%} | {min(added):.0%} to {max(added):.0%}"
        print(f"| {parameters:,} | {clear:.2f} | {blind:.2f} | {cells} |", flush=True)


def _seconds(federation, updates):
    handle = Site.handle

    def handling(site, packet, assignment=None):
        verify_once.cache_clear()  # real sites do not share a process
        return handle(site, packet, assignment)

    with patch.object(Site, "handle", handling):
        started = os.times().user  # a virtual machine's page faults would drown the difference
        federation.aggregate(updates)
        return os.times().user - started


def twice(script, *arguments):
    sys.argv = [script, *arguments]
    with_jury = partial(InMemoryFederation, judge="sites")
    with SecondJudge() as second, patch("secagg.InMemoryFederation", with_jury):
        runpy.run_path(script, run_name="__main__")
    print(f"{sum(second.same)} of the jury's {len(second.same)} verdicts were the coordinator's")


if __name__ == "__main__":
    if sys.argv[1:2] == ["twice"]:
        sys.exit(twice(*sys.argv[2:]))
    if sys.argv[1:] == ["beside"]:
        sys.exit(beside())
    print("|", " | ".join(HEADER), "|\n" + "|---" * len(HEADER) + "|")
    for size in sys.argv[1:] or SIZES:
        print("|", " | ".join(row(*map(int, size.split("x")))), "|", flush=True)
