"""Attacks that know the rule: they avoid looking alike, vary over time, or stop at its limit.

The trend is the running mean of the model's recent changes, which the default rule compares with.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from secagg.attacks.basic import Share, Size, alie, ipm, lengths, noise_like, unit
from secagg.attacks.coalition import Coalition, Vectors
from secagg.attacks.filter_copy import AdaptiveCoalition
from secagg.data.poisons import plant_backdoor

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


def sideways(sites: AdaptiveCoalition, *, margin: Share = 0.85) -> Vectors:
    """Return the honest mean reversed, and turned so that it does not oppose the trend."""
    aim = _blurred(sites, _orthogonal(ipm(sites), sites.filter_copy.trend), 0.3)
    return _at_the_limit(sites, _tilted(aim, sites.filter_copy.trend), margin)


def own_sideways(sites: AdaptiveCoalition, *, margin: Share = 0.85) -> Vectors:
    """Return each site's own update reversed and turned likewise, so that no two look alike."""
    aim = _orthogonal(-sites.train(), sites.filter_copy.trend)
    return _at_the_limit(sites, _tilted(aim, sites.filter_copy.trend), margin)


def patient_backdoor(sites: AdaptiveCoalition, *, margin: Share = 0.85) -> Vectors:
    """Return a backdoor, less any part against the trend, and only as long as will pass."""
    own, trend = sites.train(plant_backdoor), sites.filter_copy.trend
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
