"""Which rounds of training take the short way, in the shipped configs and on the real models.

    python benchmarks/short_way.py [NAME ...] [--hospitals FOLDER]

A name is a shipped config's, or a model's in `real_models.py`, which says what those need. A real
model is trained with no attacker, and then with its largest site reversing its update.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

from real_models_problems import PROBLEMS, Folders, load_problem
from real_models_run import Runner, ThroughProtocol

from secagg.config.loading import find_config, load_config
from secagg.experiments.runner import run_config
from secagg.protocol.coordinator.round import Round

CONFIGS = ("quickstart", "starter", "tabular", "local", "poisoning")
SEED = 1001


def ways(run):
    """Return a letter for each round of training: s for the short way, L for the long one."""
    letters, outcome = [], Round.outcome

    def noting(round_, model=None):
        setup = round_.ledger.state.setup
        if not setup.train.tally:
            letters.append("s" if setup.early else "L")
        return outcome(round_, model)

    with patch.object(Round, "outcome", noting):
        run()
    return "".join(letters)


def run_shipped(name):
    config = load_config(find_config(name), ["engine=inprocess"])
    with tempfile.TemporaryDirectory() as out:
        run_config(config, Path(out), lambda report: None)


def runs(name, folders):
    if name not in PROBLEMS:
        yield name, partial(run_shipped, name)
        return
    runner = Runner(problem := load_problem(name, SEED, folders))
    largest = problem.weights.index(max(problem.weights))
    yield name, partial(runner.run, ThroughProtocol(problem))
    yield f"{name}, attacked", partial(runner.run, ThroughProtocol(problem), "reverse", largest)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=[*CONFIGS, *PROBLEMS])
    parser.add_argument("--hospitals", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("runs/real-models-cache"))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    every = ""
    print("| Run | Short | Each round |\n|---|---|---|")
    for name in arguments.names:
        for title, run in runs(name, Folders(arguments.cache, arguments.hospitals)):
            every += (own := ways(run))
            print(f"| {title} | {own.count('s')} of {len(own)} | `{own}` |", flush=True)
    print(f"| all | {every.count('s')} of {len(every)} | |")


if __name__ == "__main__":
    main()
