"""An attacker's own copy of the filter, on which it tries updates before it sends them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secagg.attacks.coalition import Coalition, Vectors
from secagg.filters.observation import Observation, Rule, Ruling
from secagg.protocol.coordinator.trend import KEEP


class FilterCopy:
    """A filter copy runs the federation's rule, to tell an attacker which updates would pass.

    It has exact inner products where the judge has sketches, so their memories drift apart.
    """

    def __init__(self, rule: Rule, weights: Sequence[float]) -> None:
        self._rule = rule
        self._sites = tuple(f"site-{site}" for site in range(len(weights)))
        self._weights = np.array(weights, np.float64)
        self.memory: Mapping[str, float] = {}
        self._model: Vectors | None = None
        self.trend: Vectors = np.zeros(0)

    def begin_round(self, model: Vectors, honest: Vectors) -> None:
        """Take in the round's flat model and the honest sites' updates."""
        # Every site is sent the models, and so can work the trend out.
        if self._model is None:
            self.trend = np.zeros_like(model)
        else:
            self.trend = KEEP * self.trend + (1 - KEEP) * (model - self._model)
        self._model = model
        self._known = np.vstack([honest, self.trend])
        self._known_gram = self._known @ self._known.T

    def passes(self, forged: Vectors) -> bool:
        """Return whether the rule would accept every one of the hostile updates in `forged`."""
        return self._ruling(forged).rejected.keys().isdisjoint(self._sites[-len(forged) :])

    def end_round(self, sent: Vectors) -> None:
        """Remember what the rule will remember of a round in which `sent` was sent."""
        self.memory = self._ruling(sent).memory

    def _ruling(self, forged: Vectors) -> Ruling:
        honest, count = len(self._known) - 1, len(self._weights)
        across = forged @ self._known.T
        gram = np.block([[self._known_gram, across.T], [across, forged @ forged.T]])
        if not np.isfinite(gram).all():  # the model has blown up, and there is nothing to judge
            return Ruling({}, self.memory)
        trend_last = [*range(honest), *range(honest + 1, count + 1), honest]
        return self._rule(
            Observation(
                sites=self._sites,
                weights=self._weights,
                allowances=np.maximum(1, self._weights / np.median(self._weights)),
                gram=gram[np.ix_(trend_last, trend_last)].astype(np.float64),
                dimension=forged.shape[1],
                memory=self.memory,
            )
        )


@dataclass(frozen=True)
class AdaptiveCoalition(Coalition):
    """An adaptive coalition also has a copy of the filter to try its updates on."""

    filter_copy: FilterCopy
