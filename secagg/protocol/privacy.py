"""Differential privacy for sites: how much noise each adds, what it announces, what it has spent.

A site's spending is the sum of 1 / noise² over its uploads, which is how Gaussians compose.
"""

import math
from collections.abc import Mapping
from functools import cache

from secagg.errors import Declined
from secagg.protocol.plan import Plan, Privacy
from secagg.protocol.policy import Policy
from secagg.tensors.change import magnitude
from secagg.tensors.layout import Layout
from secagg.tensors.noise import FURTHEST

_SLACK = 1 + 1e-9  # so that rounding never costs the last round


@cache
def allowance(epsilon: float, delta: float) -> float:
    from dp_accounting import get_sigma_gaussian  # it takes seconds to import

    return float(get_sigma_gaussian(epsilon, delta)) ** -2


def noise_for(epsilon: float, delta: float, uploads: int) -> float:
    """Return the noise that spreads a budget over that many uploads.

    The coordinator picks the cohort, so nothing is claimed from sampling.
    """
    return math.sqrt(uploads / allowance(epsilon, delta)) * _SLACK


def epsilon_of(spent: float, delta: float) -> float:
    from dp_accounting import get_epsilon_gaussian

    return float(get_epsilon_gaussian(spent**-0.5, delta)) if spent else 0.0


def weight_of(plan: Plan, site: str) -> float:
    return plan.sites[site].weight or 1.0


def deviation(plan: Plan, privacy: Privacy, site: str) -> float:
    """Return the standard deviation of a site's noise, before its weight is applied.

    The smallest sum, less its colluders' noise, must still hide the heaviest site.
    """
    heaviest = max(weight_of(plan, each) for each in plan.sites)
    honest = plan.min_sites - plan.colluders
    return privacy.noise * privacy.clip * heaviest / math.sqrt(honest) / weight_of(plan, site)


def bounds(plan: Plan, privacy: Privacy, site: str, layout: Layout) -> tuple[int, list[int]]:
    """The magnitudes of its length and of each tensor, which follow from the plan alone."""
    spread = deviation(plan, privacy, site)
    length = privacy.clip + spread * (math.sqrt(layout.float_size) + FURTHEST)
    peak = privacy.clip + spread * FURTHEST
    return magnitude(length), [magnitude(peak * (s.kind != "integer")) for s in layout.slots]


def charged(plan: Plan, policy: Policy, spent: Mapping[str, float]) -> dict[str, float]:
    """Return a site's spending by plan after one more upload, or raise if no budget is left."""
    if (privacy := plan.privacy) is None:
        return dict(spent)
    after = {**spent, plan.federation: spent.get(plan.federation, 0.0) + privacy.noise**-2}
    if after[plan.federation] > allowance(privacy.epsilon, privacy.delta):
        raise Declined(f"it has spent the plan's privacy budget, ε = {privacy.epsilon:g}")
    if policy.max_epsilon and sum(after.values()) > allowance(policy.max_epsilon, policy.delta):
        raise Declined(f"it has spent its own privacy budget, ε = {policy.max_epsilon:g}")
    return after
