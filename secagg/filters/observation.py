"""What a rule is shown, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Observation:
    sites: tuple[str, ...]
    weights: Floats
    allowances: Floats  # how much longer each update may be, for a declared weight above the median
    gram: Floats  # estimated inner products of the sites' unweighted updates
    memory: Mapping[str, float]  # what the rule returned last time

    @property
    def lengths(self) -> Floats:
        return np.sqrt(np.diag(self.gram))


@dataclass(frozen=True)
class Ruling:
    rejected: Mapping[str, str] = field(default_factory=dict)  # each with its reason
    memory: Mapping[str, float] = field(default_factory=dict)


Rule = Callable[[Observation], Ruling]
