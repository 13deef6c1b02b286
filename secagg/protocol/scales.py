"""The range of values under one scale, and which scales will do for it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from secagg.tensors.fixed_point import fit_scale
from secagg.tensors.layout import Slot

TENSOR_PRECISION = 1e-6  # with no filter, of each tensor's largest value
LENGTH_PRECISION = 1e-8  # with a filter, of the longest update's length, for each site
FEWEST_STEPS = {32: 64, 16: 4}  # by bits; at 16, rounding is random and so loses less

Weights = Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Range:
    """What the sites announced of values that share a scale."""

    bounds: Mapping[str, float]  # by site: its values here are below this
    room: float
    spare_bits: int  # by how many a proposed scale may be coarser than the finest that fits
    precision: float = TENSOR_PRECISION
    fewest_steps: float = FEWEST_STEPS[32]  # across a site's bound, or its values are rounded away
    rounding: float = 0.5  # the most that one site is off by, in units
    # Under unequal weights, a sum of small counts would have one solution: each site's own.
    is_count: bool = False

    def weight(self, weights: Weights, site: str) -> float:
        return 1.0 if self.is_count else weights[site]

    def total(self, weights: Weights, sites: Collection[str]) -> float:
        return math.fsum(self.weight(weights, site) * self.bounds[site] for site in sites)

    def finest(self, weights: Weights) -> float:
        return fit_scale(self.total(weights, self.bounds), self.room)

    def holds(self, weights: Weights, scale: float) -> bool:
        """Return whether, under that scale, the sum fits and no site's values are rounded away."""
        steps = [
            self.total(weights, [site]) * scale for site, bound in self.bounds.items() if bound
        ]
        each_fits = all(self.fewest_steps <= own < self.room for own in steps)
        return each_fits and math.fsum(steps) < self.room

    def suits(self, weights: Weights, scale: float) -> bool:
        """Return whether a proposed scale keeps every promise that the finest one would."""
        if not self.holds(weights, scale):
            return False
        if scale == (finest := self.finest(weights)) or not any(self.bounds.values()):
            return True
        # A site of no weight could announce a huge bound, so precision alone would allow any scale.
        if scale < finest / 2**self.spare_bits:
            return False
        error = rounding_error({site: self.weight(weights, site) for site in self.bounds}, scale)
        return error <= self.precision * max(self.bounds.values())

    def with_headroom(self, weights: Weights) -> float:
        """Return the middle one of the scales that suit, since a size may next go up or down."""
        finest = self.finest(weights)
        spare = sum(self.suits(weights, finest / 2 ** (bit + 1)) for bit in range(self.spare_bits))
        return math.ldexp(finest, -((spare + 1) // 2))


@dataclass(frozen=True, kw_only=True)
class Segment(Range):
    """One tensor or metric in the vector, with the range that it lies in."""

    slot: Slot
    place: int  # of its scale, among the round's


def rounding_error(weights: Weights, scale: float) -> float:
    """Return twice the most that a mean is off by, as a bound is up to twice what it bounds."""
    return len(weights) / (math.fsum(weights.values()) * scale)
