"""Search the protocol for holes, as a hostile coordinator with colluding sites.

python fuzz/protocol.py --minutes 60
python fuzz/protocol.py --without all
"""

import argparse
import itertools
import secrets
import sys
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.search.machine import SETTINGS, search
from tests.search.removals import REMOVALS
from tests.search.tracker import Hole


def hunt(settings: list[str], options: argparse.Namespace, counts: Counter) -> Hole | None:
    """Search those settings in turn, until the time is up or there is a hole."""
    end = time.monotonic() + 60 * options.minutes
    for seed, name in zip(itertools.count(options.seed), itertools.cycle(settings)):
        try:
            search(SETTINGS[name], seed, counts, shrink=options.shrink)
        except Exception as error:
            error.add_note(f"To see it again: --only {name} --seed {seed}")
            if isinstance(error, Hole):
                return error
            raise
        if time.monotonic() > end:
            break
        if not options.without:
            print(f"{name}, seed {seed}; so far {written(counts)}", flush=True)
    return None


def written(counts: Counter) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in counts.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=5, help="in all, or for each removal")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="the first")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, help="these kinds of federation")
    parser.add_argument("--shrink", action="store_true", help="shorten an attack that is found")
    parser.add_argument(
        "--without",
        nargs="+",
        choices=["all", *REMOVALS],
        help="remove each of these checks in turn, and fail unless a hole is then found",
    )
    options = parser.parse_args()
    removed = list(REMOVALS) if options.without == ["all"] else options.without
    failures = 0
    for name in removed or [None]:
        counts: Counter = Counter()
        with REMOVALS[name].applied() if name else nullcontext():
            settings = [REMOVALS[name].setting] if name else list(SETTINGS)
            hole = hunt(options.only or settings, options, counts)
        prefix = f"without {name}: " if name else ""
        print(f"{prefix}{hole or 'no hole'}; after {written(counts)}", flush=True)
        if hole and len(removed or ()) < 2:
            print(*hole.__notes__, sep="\n")
        failures += bool(hole) != bool(name)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
