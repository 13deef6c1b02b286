"""What a rule is shown, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class TensorSizes:
    """How large each site says its change to each tensor is, rounded up by at most 19%."""

    names: tuple[str, ...]
    counts: NDArray[np.int64]  # of the values in each tensor
    lengths: Floats  # a row for each site, and a column for each tensor
    peaks: Floats  # likewise, of the largest absolute value


@dataclass(frozen=True)
class Observation:
    """One round's updates, as far as their sketches show them. A zero vector has cosine 0."""

    sites: tuple[str, ...]
    weights: Floats
    allowances: Floats  # a declared weight over the median weight, and at least 1
    gram: Floats  # estimated inner products of the unweighted updates and, last, of the trend
    dimension: int  # the number of parameters, without running statistics
    memory: Mapping[str, float]  # what the rule returned last time
    tensors: TensorSizes | None = None  # unless the plan has sites announce none

    @cached_property
    def lengths(self) -> Floats:
        return np.sqrt(np.diag(self.gram))[:-1]

    @property
    def cosines(self) -> Floats:
        return self._all_cosines[:-1, :-1]

    @property
    def trend_cosines(self) -> Floats:
        return self._all_cosines[:-1, -1]

    @cached_property
    def _all_cosines(self) -> Floats:
        lengths = np.sqrt(np.diag(self.gram))
        lengths[lengths == 0] = 1
        return np.asarray(np.clip(self.gram / lengths / lengths[:, None], -1, 1))


@dataclass(frozen=True)
class Ruling:
    """The sites that a rule rejects, each with its reason, and what it wants to remember."""

    rejected: Mapping[str, str] = field(default_factory=dict)
    memory: Mapping[str, float] = field(default_factory=dict)


Rule = Callable[[Observation], Ruling]


def cosines_to_others(seen: Observation) -> Floats:
    """Return a row for each site: its cosines to every other site."""
    count = len(seen.sites)
    return np.asarray(seen.cosines[~np.eye(count, dtype=bool)].reshape(count, count - 1))


def typical(lengths: Floats) -> float:
    """The median length. A site that changed nothing says nothing about how long a step is."""
    moved = lengths[lengths > 0]
    return float(np.median(moved)) if len(moved) else 1.0


def times(ratio: float) -> str:
    """Return a ratio for a reason. It is coarse, since the coordinator reads every reason."""
    return f"{ratio:.1f}×" if ratio <= 100 else "over 100×"


def too_long(ratio: float) -> str:
    return f"update {times(ratio)} the median length"
