"""One round as `auto` sees it: in units of the typical site, and with what it remembers."""

from functools import cached_property

import numpy as np

from secagg.filters.observation import Floats, Observation, cosines_to_others

Reasons = dict[int, str]  # by a site's place in the observation

_FEW_SITES = range(4, 8)
_RIDGE = 0.01
_QUARTILE = 0.675  # of a normal distribution, in standard deviations


class Survey:
    """Needs more than half of the updates to be non-zero. `memory` is what to hand on."""

    def __init__(self, seen: Observation) -> None:
        count = len(seen.sites)
        self.seen = seen
        self.memory = dict(seen.memory)
        # Counted over the run, so that quarantine does not make a large federation a small one.
        self.memory["sites"] = max(count, self.memory.get("sites", 0))
        self.few = self.memory["sites"] in _FEW_SITES
        self.group = max(3, round(0.15 * count))
        with np.errstate(over="ignore"):
            self.multiples: Floats = seen.lengths / np.sort(seen.lengths)[count // 2]
        # Clipped, so that one empty or enormous update does not haunt a running average.
        self.sizes: Floats = np.clip(self.multiples / seen.allowances, 1e-3, 3)
        self.to_others = cosines_to_others(seen)
        self.lean = self.average("lean", seen.trend_cosines)

        # Limits widen where lengths vary a lot. Only the short side counts: attackers are long.
        spread = min(1.0, float(np.ptp(np.quantile(np.log(self.sizes), [0.25, 0.5]))) / _QUARTILE)
        self.memory["spread"] = 0.7 * self.memory.get("spread", spread) + 0.3 * spread
        self.slack = max(1.0, 3 * self.memory["spread"])

        # How alike the sites' data are shows best in the first round: later, what they have in
        # common is already learnt, and attackers have had a hand in the model.
        likeness = float(np.median(self.to_others.clip(0).mean(axis=1)))
        closeness = float(np.median(np.quantile(self.to_others, 0.75, axis=1)))
        self.likeness = self.memory.setdefault("likeness", likeness)
        self.varied = self.memory.setdefault("closeness", closeness) < 0.7

    @cached_property
    def precision(self) -> Floats:
        """1 / precision[i, i] is the part of update i that no mix of the others reproduces."""
        # Rounding can leave cosines that no vectors have, and so eigenvalues below zero.
        values, vectors = np.linalg.eigh(self.seen.cosines)
        return np.asarray((vectors / (values.clip(0) + _RIDGE)) @ vectors.T)

    def average(self, name: str, values: Floats, keep: float = 0.7) -> Floats:
        """Each site's running average, which starts from zero."""
        means: Floats = keep * self.recall(name) + (1 - keep) * values
        self.remember(name, means)
        return means

    def limit(self, alike: float, skewed: float) -> float:
        """A group's limit. Where data are very skewed, honest sites form groups too."""
        return self.slack * float(np.interp(self.likeness, [0.21, 0.27], [skewed, alike]))

    def standouts(self, name: str, scores: Floats, limit: float, reason: str) -> Reasons:
        """A group over the limit, or fewer sites that are over it by proportionally more.

        Those caught, and those near the limit at that moment, are then watched: until they fall
        well below the limit, it applies to each of them alone.
        """
        watched = self.recall(f"watched/{name}") > 0
        # The watched make no group, or known attackers would drag down odd honest sites.
        ranked = np.sort(scores[~watched])[::-1]
        bars = limit * np.maximum(1, self.group / np.arange(1, len(ranked) + 1))
        watched = (watched | (ranked > bars).any()) & (scores > 0.7 * limit)
        self.remember(f"watched/{name}", watched.astype(np.float64))
        return {
            int(index): f"{reason.format(scores[index])} (limit {limit:.2f})"
            for index in np.flatnonzero(watched & (scores > limit))
        }

    def recall(self, name: str) -> Floats:
        return np.array([self.memory.get(f"{name}/{site}", 0.0) for site in self.seen.sites])

    def remember(self, name: str, values: Floats) -> None:
        for site, value in zip(self.seen.sites, values, strict=True):
            self.memory[f"{name}/{site}"] = float(value)
