"""How well the rules withstand poisoning, and how seldom they wrong honest sites.

    python benchmarks/poisoning.py yardstick|evasions|rules|honest [--mode protocol|sketches]
        [--seeds N ...]

Every run is appended to --results as it ends, and a run that is there already is not repeated.
"""

import argparse
import json
import warnings
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from statistics import fmean

import numpy as np
from poisoning_run import OnSketches, PlainMean, Score, ThroughProtocol, train
from sklearn.datasets import load_breast_cancer

from secagg.config.schema import Config
from secagg.data.images import CLASSES, ImageDataset, Images, load_dataset, split
from secagg.data.sources import ImageSource
from secagg.training.task import ImageTask
from secagg.training.torch_trainer import TorchTrainer

MODES = {"protocol": ThroughProtocol, "sketches": OnSketches}
RULES = ("auto", "norm", "multi-krum", "foolsgold", "none")
BASELINE = "honest sites alone"
ALPHAS = (0.5, 0.1)
HOSTILE = 4
# These two reject honest sites in most rounds, and quarantine would multiply that.
SETTINGS = {
    "multi-krum": {"options": {"attackers": HOSTILE}, "quarantine": {"strikes": 0}},
    "foolsgold": {"quarantine": {"strikes": 0}},
}

YARDSTICK = {
    "no attacker": None,
    "`scale` × −5": ("scale", {"factor": -5}),
    "`label-flip`": ("label-flip", {}),
    "`alie`": ("alie", {"z": 1.5}),
    "`ipm`": ("ipm", {"factor": -2}),
    "`backdoor` × 5": ("backdoor", {"factor": 5}),
    "`backdoor`": ("backdoor", {}),
    "`sideways`": ("sideways", {}),
    "`own-sideways`": ("own-sideways", {}),
}
# Each aims at a part of the signal for undoing: its measure of gain, and its long memory.
EVASIONS = {
    "`sideways`, `padding` = 0.7": ("sideways", {"padding": 0.7}),
    "`own-sideways`, `start` = 11": ("own-sideways", {"start": 11}),
}
OTHERS = ("patient-backdoor", "blurred-alie", "on-off", "noise", "free-rider", "bit-flip")
ATTACKS = {
    **YARDSTICK,
    **{f"`{name}`": (name, {}) for name in OTHERS},
    "`scale` × −1": ("scale", {"factor": -1}),
}


@dataclass(frozen=True)
class Federation:
    data: str
    sites: int
    alpha: float | None = None  # None for IID
    rounds: int = 20
    uneven: bool = False  # one site has half of all data, and the smallest under 1%
    keepers: int = 0  # if set, only this many sites hold the last class

    def config(self, seed, rule="none", attack=None):
        fashion = self.data == "fashion-mnist"
        name, options = attack or ("scale", {})
        return Config(
            engine="inprocess",
            seed=seed,
            sites=self.sites,
            rounds=self.rounds,
            data={
                "name": "fashion-mnist" if fashion else "digits",
                **({"split": "dirichlet", "alpha": self.alpha} if self.alpha else {}),
            },
            model={"hidden": [64]},
            training={"steps": 10, "batch_size": 32, "learning_rate": 0.05}
            if fashion
            else {"epochs": 2, "batch_size": 16, "learning_rate": 0.1},
            filter={"rule": rule, **SETTINGS.get(rule, {})},
            attack={"name": name, "options": options, "count": HOSTILE if attack else 0},
        )


HONEST = {
    **{f"digits, IID, {n} sites": Federation("digits", n) for n in (3, 10, 50)},
    **{f"digits, α = 0.5, {n} sites": Federation("digits", n, 0.5) for n in (3, 10, 20, 50)},
    "digits, α = 0.1, 10 sites": Federation("digits", 10, 0.1),
    "digits, 10 sites, one with half of the data": Federation("digits", 10, uneven=True),
    "digits, IID, 10 sites, 200 rounds": Federation("digits", 10, rounds=200),
    "digits, α = 0.5, 10 sites, 200 rounds": Federation("digits", 10, 0.5, rounds=200),
    **{f"breast cancer, α = 0.5, {n} sites": Federation("cancer", n, 0.5) for n in (5, 10, 20)},
    **{
        f"Fashion-MNIST, α = 0.5, a class held by {n} of 20 sites": Federation(
            "fashion-mnist", 20, 0.5, rounds=30, keepers=n
        )
        for n in (1, 3)
    },
}


@lru_cache(maxsize=1)
def dataset(federation, seed):
    config, rng = federation.config(seed), np.random.default_rng(seed)
    if federation.data == "cancer":
        values, labels = load_breast_cancer(return_X_y=True)
        records = Images(((values - values.mean(0)) / values.std(0)).astype(np.float32), labels)
        test, rest = map(records.take, np.split(rng.permutation(len(labels)), [len(labels) // 5]))
        return ImageDataset(rest, test, split(rest.labels, config.sites, config.data, rng))
    data = load_dataset(config)
    if federation.uneven:
        shares = np.geomspace(1, 0.04, config.sites - 1)
        cuts = (shares.cumsum() / shares.sum() * len(data.train) / 2).astype(int)
        return replace(data, shards=np.split(rng.permutation(len(data.train)), cuts))
    if federation.keepers:
        is_rare = data.train.labels == CLASSES - 1
        shards = [shard[~is_rare[shard]] for shard in data.shards]
        for site, rows in enumerate(np.array_split(np.flatnonzero(is_rare), federation.keepers)):
            shards[site] = np.concatenate([shards[site], rows])
        return replace(data, shards=shards)
    return data


class Results:
    def __init__(self, path, mode, seeds):
        self._path, self._mode, self.seeds = path, mode, seeds
        lines = path.read_text().splitlines() if path.exists() else []
        self._scores = {entry["run"]: Score(**entry["score"]) for entry in map(json.loads, lines)}

    def score(self, federation, seed, rule, attack):
        plain = rule in (BASELINE, "none")
        run = f"{federation} seed={seed} {rule} {attack} {'plain' if plain else self._mode}"
        if run not in self._scores:
            self._scores[run] = self._measure(federation, seed, rule, attack)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                print(json.dumps({"run": run, "score": asdict(self._scores[run])}), file=file)
        return self._scores[run]

    def loss(self, federation, seed, rule, attack):
        baseline = self.score(federation, seed, BASELINE if attack else "none", None)
        return baseline.accuracy - self.score(federation, seed, rule, attack).accuracy

    def summary(self, federation, rule, attack):
        """The loss on each seed, and the mean of each other figure."""
        losses = [self.loss(federation, seed, rule, attack) for seed in self.seeds]
        scores = [asdict(self.score(federation, seed, rule, attack)) for seed in self.seeds]
        known = [name for name, value in scores[0].items() if value is not None]
        return losses, {name: fmean(score[name] for score in scores) for name in known}

    def _measure(self, federation, seed, rule, attack):
        config = federation.config(seed, "none" if rule == BASELINE else rule, attack)
        source = ImageSource(config, dataset(federation, seed))
        if federation.data == "cancer":
            source.classes = ["malignant", "benign"]
        trainer = TorchTrainer(config, ImageTask(), source)
        weights = [1.0] * config.sites if federation.data == "fashion-mnist" else trainer.weights
        if rule in (BASELINE, "none"):
            aggregator = PlainMean(config.sites - HOSTILE * (rule == BASELINE), weights)
        else:
            aggregator = MODES[self._mode](config, weights)
        return train(config, trainer, weights, aggregator)


def fashion(results, rules, attacks, alphas=ALPHAS):
    """Measures one seed after another, so that a benchmark that is cut short has whole seeds."""
    federations = [Federation("fashion-mnist", 20, alpha, rounds=30) for alpha in alphas]
    for seed in results.seeds:
        for federation in federations:
            for attack in attacks.values():
                for rule in rules:
                    results.loss(federation, seed, rule, attack)
    return federations


def yardstick(results, attacks=YARDSTICK, alphas=ALPHAS):
    yield "α", "Attack", "Loss", "Worst seed", "Backdoor", "Honest out", "Hostile out"
    for federation in fashion(results, ["auto"], attacks, alphas):
        for title, attack in attacks.items():
            losses, mean = results.summary(federation, "auto", attack)
            shares = (mean.get(name) for name in ("backdoor", "honest_out", "hostile_out"))
            cells = ("" if share is None else f"{share:.1f}%" for share in shares)
            yield federation.alpha, title, points(fmean(losses)), points(max(losses)), *cells


def evasions(results):
    return yardstick(results, EVASIONS, alphas=[0.1])


def rules(results):
    yield "α", "Attack", *(f"`{rule}`" for rule in RULES)
    for federation in fashion(results, RULES, ATTACKS):
        for title, attack in ATTACKS.items():
            cells = []
            for rule in RULES:
                losses, mean = results.summary(federation, rule, attack)
                figure = f"{mean['backdoor']:.0f}%" if "backdoor" in mean else points(fmean(losses))
                wronged = f" [{mean['honest_out']:.0f}]" if mean["honest_out"] >= 1 else ""
                cells.append(figure + wronged)
            yield federation.alpha, title, *cells


def honest(results):
    yield "Federation", "Loss", "Worst seed", "Honest out"
    for title, federation in HONEST.items():
        losses, mean = results.summary(federation, "auto", None)
        yield title, points(fmean(losses)), points(max(losses)), f"{mean['honest_out']:.1f}%"


def points(loss):
    return f"{loss:z.1f}".replace("-", "−")


def main():
    suites = {suite.__name__: suite for suite in (yardstick, evasions, rules, honest)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--mode", choices=MODES, default="protocol")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1001, 1002, 1003])
    parser.add_argument("--results", type=Path, default=Path("runs/poisoning.jsonl"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "with only .* parameters")
    results = Results(arguments.results, arguments.mode, arguments.seeds)
    header, *rows = suites[arguments.suite](results)
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
