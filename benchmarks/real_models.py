"""How well `auto` guards real models in a consortium of four to six sites, one of them hostile.

    python benchmarks/real_models.py [MODEL ...] [--hospitals FOLDER] [--seeds N ...]

It needs Debian's dataset-fashion-mnist and `transformers`, which brings `huggingface_hub`.
timm/resnet18.a1_in1k and distilbert/distilgpt2 are downloaded by name. `heart` needs a folder with
the four files `processed.*.data` of UCI's Heart Disease data.

Every run is appended to --results as it ends, and a run that is there already is not repeated.
"""

import argparse
import json
import warnings
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from statistics import fmean

import numpy as np
from real_models_attacks import ATTACKS, FLOORS
from real_models_problems import PROBLEMS, Folders, load_problem
from real_models_run import ABSENT, Outcome, Runner, ThroughProtocol

STRENGTHS = (1, 2, 4, 16, 64)
HONEST_ONLY = "two-large"
# Its runs take longest, so it meets fewer attacks, and with no filter only on the first seed.
COSTLY, SPARED = "resnet-all", ("long-flip", "reverse", *FLOORS)


class Yardstick:
    def __init__(self, path, folders, seeds):
        self._path, self._seeds = path, seeds
        self._runner = lru_cache(maxsize=1)(lambda *which: Runner(load_problem(*which, folders)))
        lines = path.read_text().splitlines() if path.exists() else []
        self._known = {tuple(run): Outcome(**outcome) for run, outcome in map(json.loads, lines)}

    def rows(self, model):
        problem = self._runner(model, self._seeds[0]).problem
        cases, by_loss = self._cases(model, problem), problem.by_loss
        strengths = [self._strength(model, by_loss, *case[1:]) for case in cases]
        # One seed after another, since a seed's runs share the training of their clean rounds.
        by_seed = [
            [
                self._measure(model, seed, by_loss, *case[1:], strength)
                for case, strength in zip(cases, strengths, strict=True)
            ]
            for seed in self._seeds
        ]
        for (place, attack, _), strength, *seeds in zip(cases, strengths, *by_seed, strict=True):
            bases, plain, lost, honest_out, hostile_out = zip(*seeds, strict=True)
            title = ATTACKS[attack][0] if attack else "no attacker"
            target, unit = (3, "%") if by_loss else (2, "")
            yield (
                f"`{model}`",
                place,
                title + (f" × {strength}" if strength > 1 else ""),
                f"{fmean(bases):.{2 if by_loss else 1}f}",
                figure(fmean(x for x in plain if x is not None), unit) if attack else "",
                figure(fmean(lost), unit, target if attack else 0.5),
                figure(max(lost), unit),
                figure(fmean(honest_out), "%", 2),
                f"{fmean(hostile_out):.0f}%" if attack else "",
            )

    def _cases(self, model, problem):
        """Return the hostile site's place, the attack and the hostile site, for each row."""
        ranked = np.argsort(problem.weights, kind="stable")[::-1].tolist()
        places = {"median": ranked[(len(ranked) - 1) // 2], "largest": ranked[0]}
        attacked = [
            (place, attack, site)
            for place, site in places.items()
            for attack, (_, _, part) in ATTACKS.items()
            if part in (None, *problem.targets) and not (model == COSTLY and attack in SPARED)
        ]
        return [("", None, None), *(() if model == HONEST_ONLY else attacked)]

    def _strength(self, model, by_loss, attack, site):
        """Return the least strength that misses the target with no filter, on the first seed."""
        if not attack or attack in FLOORS:
            return 1
        base = self._outcome(model, self._seeds[0], False, ABSENT, site).score
        for strength in STRENGTHS:
            score = self._outcome(model, self._seeds[0], False, attack, site, strength).score
            if loss(base, score, by_loss) > (3 if by_loss else 2):
                break
        return strength

    def _measure(self, model, seed, by_loss, attack, site, strength):
        base, plain = self._outcome(model, seed, False, attack and ABSENT, site).score, None
        if attack and (model != COSTLY or seed == self._seeds[0]):
            unfiltered = self._outcome(model, seed, False, attack, site, strength)
            plain = loss(base, unfiltered.score, by_loss)
        run = self._outcome(model, seed, True, attack, site, strength)
        return base, plain, loss(base, run.score, by_loss), run.honest_out, run.hostile_out

    def _outcome(self, model, seed, filtered, attack, site, strength=1):
        run = model, seed, filtered, attack, site, strength
        if run not in self._known:
            runner = self._runner(model, seed)
            judge = ThroughProtocol(runner.problem) if filtered else None
            self._known[run] = runner.run(judge, attack, site, strength)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                print(json.dumps([run, asdict(self._known[run])]), file=file)
        return self._known[run]


def loss(base, score, by_loss):
    """Return the points of accuracy lost, or the per cent by which a language model's loss rose."""
    return 100 * (score / base - 1) if by_loss else base - score


def figure(value, unit, target=np.inf):
    text = f"{value:z.1f}{unit}".replace("-", "−") if value < 1000 else f"over 1,000{unit}"
    return f"**{text}, missed**" if value > target else text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(PROBLEMS))
    parser.add_argument("--hospitals", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1001, 1002, 1003])
    parser.add_argument("--results", type=Path, default=Path("runs/real-models.jsonl"))
    parser.add_argument("--cache", type=Path, default=Path("runs/real-models-cache"))
    arguments = parser.parse_args()
    models = arguments.models or list(PROBLEMS)
    if unknown := set(models) - PROBLEMS.keys():
        parser.error(f"there is no model {min(unknown)!r}; choose from {', '.join(PROBLEMS)}")
    if "heart" in models and not arguments.hospitals:
        parser.error("heart needs --hospitals; give the folder, or name the other models")
    warnings.filterwarnings("ignore", "with only .* parameters")
    folders = Folders(arguments.cache, arguments.hospitals)
    yardstick = Yardstick(arguments.results, folders, arguments.seeds)
    header = "Model", "Hostile site", "Attack", "Baseline", "Loss, no filter", "Loss, `auto`"
    header += "Worst seed", "Honest out", "Hostile out"
    for row in (header, ["---"] * len(header), *(r for m in models for r in yardstick.rows(m))):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
