"""Attacks that know the rule: they avoid looking alike, vary over time, or stop at its limit."""

from typing import Annotated

import numpy as np
from pydantic import Field

from secagg.attacks.basic import Share, Size, alie, ipm, lengths, noise_like, unit
from secagg.attacks.coalition import Coalition, Vectors
from secagg.attacks.shadow import Insiders
from secagg.data.poisons import PlantBackdoor

_TILT = 0.12  # the cosine by which honest sites lean along the trend
_HARDEST = 4.0  # times the median length
_HALVINGS = 6


def blurred_alie(sites: Coalition, *, z: float = 1.5, blur: Size = 0.5) -> Vectors:
    return _blurred(sites, alie(sites, z=z), blur)


def on_off(
    sites: Coalition, *, factor: float = -4, period: Annotated[int, Field(ge=1)] = 3
) -> Vectors:
    """Blurred IPM once in `period` rounds, which is too seldom for quarantine."""
    if sites.round % period:
        return sites.train()
    return _blurred(sites, ipm(sites, factor=factor), 0.5)


def sideways(sites: Insiders, *, margin: Share = 0.85) -> Vectors:
    """Against the honest mean, but across the trend, so that it does not lean back."""
    aim = _blurred(sites, _across(ipm(sites), sites.shadow.trend), 0.3)
    return _at_the_limit(sites, _tilted(aim, sites.shadow.trend), margin)


def own_sideways(sites: Insiders, *, margin: Share = 0.85) -> Vectors:
    """Each site's own update reversed, across the trend, so that no two look alike."""
    aim = _across(-sites.train(), sites.shadow.trend)
    return _at_the_limit(sites, _tilted(aim, sites.shadow.trend), margin)


def patient_backdoor(sites: Insiders, *, margin: Share = 0.85) -> Vectors:
    """A backdoor, less any part against the trend, and only as long as will pass."""
    own = sites.train(PlantBackdoor())
    aim = np.where((own @ sites.shadow.trend < 0)[:, None], _across(own, sites.shadow.trend), own)
    return _at_the_limit(sites, aim, margin)


def _at_the_limit(sites: Insiders, aim: Vectors, margin: float) -> Vectors:
    push = float(np.median(lengths(sites.honest_updates()))) * unit(aim)
    low, high = 0.0, _HARDEST
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (middle, high) if sites.shadow.passes(middle * push) else (low, middle)
    return margin * low * push


def _blurred(sites: Coalition, update: Vectors, blur: float) -> Vectors:
    copies = np.broadcast_to(update, sites.train().shape)
    return copies + blur * noise_like(copies, sites.rng)


def _across(vectors: Vectors, direction: Vectors) -> Vectors:
    axis = unit(direction)
    return vectors - (vectors @ axis)[..., None] * axis


def _tilted(aim: Vectors, trend: Vectors) -> Vectors:
    return unit(aim) + _TILT * unit(trend)
