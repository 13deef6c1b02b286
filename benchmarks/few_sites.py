"""How `auto` does on federations that it was not built around: four to seven sites, drawn by lot.

    python benchmarks/few_sites.py [--federations N]

It needs what `real_models.py` needs.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from drawn_problems import drawn, own_class, strong_skew
from real_models_attacks import ATTACKS
from real_models_problems import Folders
from real_models_run import ABSENT, Runner, ThroughProtocol

FIRST_SEED = 1001
CASES = (
    ("no attacker", None, None),
    ("no attacker, α = 0.1", strong_skew, None),
    ("no attacker, one site alone holds a class", own_class, None),
    *((ATTACKS[name][0], None, name) for name in ("flip", "reverse", "long-flip", "head")),
)


def measure(problem, attack):
    """Return the points lost with no filter and with `auto`, and the honest updates left out."""
    ranked = np.argsort(problem.weights)[::-1].tolist()
    # Each kind of data meets both places, since seeds take the six kinds in turn.
    place = 0 if problem.seed // 6 % 2 else (len(ranked) - 1) // 2
    runner, hostile = Runner(problem), ranked[place] if attack else None
    base = runner.run(None, attack and ABSENT, hostile).score
    filtered = runner.run(ThroughProtocol(problem), attack, hostile)
    plain = runner.run(None, attack, hostile).score
    return base - plain, base - filtered.score, filtered.honest_out


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--federations", type=int, default=36)
    parser.add_argument("--cache", type=Path, default=Path("runs/real-models-cache"))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "with only .* parameters")
    seeds, folders = FIRST_SEED + np.arange(arguments.federations), Folders(arguments.cache, None)
    print("| Case | Loss, no filter | Loss, `auto` | Runs within 2 | Runs over 10 | Honest out |")
    print("|---|---|---|---|---|---|")
    for title, split, attack in CASES:
        runs = [measure(drawn(seed, folders, split), attack) for seed in seeds.tolist()]
        plain, lost, out = np.transpose(runs)
        cells = f"{plain.mean():z.1f}" if attack else "", f"{lost.mean():z.1f}"
        cells += f"{np.mean(lost <= 2):.0%}", f"{np.mean(lost > 10):.0%}", f"{out.mean():.1f}%"
        print("|", title, "|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
