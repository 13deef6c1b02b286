"""The default rule."""

from secagg.filters.observation import Observation, Ruling
from secagg.filters.rules import norm


def auto(seen: Observation) -> Ruling:
    return norm(seen)
