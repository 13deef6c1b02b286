"""Attacks that know the rule: they avoid looking alike, vary over time, or stop at its limit.

The trend is the running mean of the model's recent changes, which the default rule compares with.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from secagg.attacks.basic import Share, Size, alie, ipm, lengths, noise_like, unit
from secagg.attacks.coalition import Coalition, Vectors, places_in
from secagg.data.poisons import TrainingBatch
from secagg.filters.observation import Observation, Rule, Ruling, TensorSizes
from secagg.protocol.coordinator.trend import KEEP
from secagg.tensors.change import pack_sizes, peak, unpack_sizes
from secagg.tensors.layout import Tensors


def announced_sizes(updates: Vectors, places: Mapping[str, slice]) -> TensorSizes:
    """Return the sizes that sites with these updates would announce, rounded as they would be."""
    pieces = ([row[place] for place in places.values()] for row in updates)
    exact = np.array([[(np.linalg.norm(each), peak(each)) for each in row] for row in pieces])
    sizes = unpack_sizes(pack_sizes(exact)).reshape(exact.shape)
    counts = np.array([place.stop - place.start for place in places.values()])
    return TensorSizes(tuple(places), counts, sizes[..., 0], sizes[..., 1])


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

    def begin_round(self, parameters: Tensors, honest: Vectors) -> None:
        """Take in the round's parameters, and the honest sites' changes to them."""
        model = np.concatenate([tensor.reshape(-1) for tensor in parameters.values()])
        # Every site is sent the models, and so can work the trend out.
        if self._model is None:
            self.trend = np.zeros_like(model)
        else:
            self.trend = KEEP * self.trend + (1 - KEEP) * (model - self._model)
        self._model = model
        self._known = np.vstack([honest, self.trend])
        self._known_gram = self._known @ self._known.T
        self._places = places_in(parameters)
        self._honest_sizes = announced_sizes(honest, self._places)

    def passes(self, forged: Vectors) -> bool:
        """Return whether the rule would accept every one of the hostile updates in `forged`."""
        return self._ruling(forged).rejected.keys().isdisjoint(self._sites[-len(forged) :])

    def end_round(self, sent: Vectors) -> None:
        """Remember what the rule will remember of a round in which `sent` was sent."""
        self.memory = self._ruling(sent).memory

    def _announced(self, forged: Vectors) -> TensorSizes:
        own = announced_sizes(forged, self._places)
        lengths = np.vstack([self._honest_sizes.lengths, own.lengths])
        return replace(own, lengths=lengths, peaks=np.vstack([self._honest_sizes.peaks, own.peaks]))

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
                tensors=self._announced(forged),
            )
        )


@dataclass(frozen=True)
class AdaptiveCoalition(Coalition):
    """An adaptive coalition also has a copy of the filter to try its updates on."""

    filter_copy: FilterCopy


_TILT = 0.12  # the cosine by which honest sites lean along the trend
_LONGEST = 4.0  # times the median length
_BISECTIONS = 6


def blurred_alie(sites: Coalition, *, z: float = 1.5, blur: Size = 0.5) -> Vectors:
    """Return `alie` plus each site's own noise, `blur` times as long, so that they differ."""
    return _blurred(sites, alie(sites, z=z), blur)


def on_off(
    sites: Coalition, *, factor: float = -4, period: Annotated[int, Field(ge=1)] = 3
) -> Vectors:
    """Return noisy `ipm` once in `period` rounds, too seldom for quarantine, or honest updates."""
    if sites.round % period:
        return sites.train()
    return _blurred(sites, ipm(sites, factor=factor), 0.5)


def sideways(sites: AdaptiveCoalition, *, margin: Share = 0.85, padding: Size = 0) -> Vectors:
    """Return the honest mean reversed, and turned so that it does not oppose the trend.

    All sites add the same noise, `padding` times as long, so that they seem to help each other.
    """
    aim = _blurred(sites, _orthogonal(ipm(sites), sites.filter_copy.trend), 0.3)
    aim = _tilted(aim, sites.filter_copy.trend)
    return _at_the_limit(sites, aim + padding * noise_like(aim[0], sites.rng), margin)


def own_sideways(
    sites: AdaptiveCoalition, *, margin: Share = 0.85, start: Annotated[int, Field(ge=1)] = 1
) -> Vectors:
    """Return each site's own update reversed and turned likewise, so that no two look alike.

    Before round `start` the sites are honest, and so build up a clean record.
    """
    if sites.round < start:
        return sites.train()
    aim = _orthogonal(-sites.train(), sites.filter_copy.trend)
    return _at_the_limit(sites, _tilted(aim, sites.filter_copy.trend), margin)


def patient_backdoor(sites: AdaptiveCoalition, *, margin: Share = 0.85) -> Vectors:
    """Return a backdoor, less any part against the trend, and only as long as will pass."""
    own, trend = sites.train(TrainingBatch.with_backdoor), sites.filter_copy.trend
    aim = np.where((own @ trend < 0)[:, None], _orthogonal(own, trend), own)
    return _at_the_limit(sites, aim, margin)


def _at_the_limit(sites: AdaptiveCoalition, aim: Vectors, margin: float) -> Vectors:
    """Return `margin` times the longest update along `aim` that the filter would accept."""
    push = float(np.median(lengths(sites.honest_updates()))) * unit(aim)
    low, high = 0.0, _LONGEST
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if sites.filter_copy.passes(middle * push) else (low, middle)
    return margin * low * push


def _blurred(sites: Coalition, update: Vectors, blur: float) -> Vectors:
    copies = np.broadcast_to(update, sites.train().shape)
    return copies + blur * noise_like(copies, sites.rng)


def _orthogonal(vectors: Vectors, direction: Vectors) -> Vectors:
    axis = unit(direction)
    return vectors - (vectors @ axis)[..., None] * axis


def _tilted(aim: Vectors, trend: Vectors) -> Vectors:
    return unit(aim) + _TILT * unit(trend)
