"""The rules that a plan can name."""

import numpy as np

from secagg.filters.observation import Floats, Observation, Rule, Ruling

NO_FILTER = "none"
LENGTH_LIMIT = 2.5


def typical(lengths: Floats) -> float:
    """The median length. A site that changed nothing says nothing about how long a step is."""
    moved = lengths[lengths > 0]
    return float(np.median(moved)) if len(moved) else 1.0


def auto(seen: Observation) -> Ruling:
    ratios = seen.lengths / typical(seen.lengths)
    return Ruling(
        {
            site: f"update {ratio:.1f}× the median length"
            for site, ratio, allowance in zip(seen.sites, ratios, seen.allowances, strict=True)
            if ratio > LENGTH_LIMIT * allowance
        }
    )


RULES: dict[str, Rule] = {"auto": auto}
