"""The published rules, on sketches. Keyword arguments are a rule's options."""

import itertools
from typing import Annotated

import numpy as np
from pydantic import Field

from secagg.filters.observation import Observation, Ruling, times, too_long, typical


def norm(seen: Observation, *, limit: Annotated[float, Field(gt=1)] = 2.5) -> Ruling:
    ratios = seen.lengths / typical(seen.lengths)
    return Ruling(
        {
            site: too_long(ratio)
            for site, ratio, allowance in zip(seen.sites, ratios, seen.allowances, strict=True)
            if ratio > limit * allowance
        }
    )


def krum_sites(attackers: int) -> int:
    return 2 * attackers + 3


def multi_krum(seen: Observation, *, attackers: Annotated[int, Field(ge=1)] = 1) -> Ruling:
    """Blanchard et al., 2017: reject the sites that are furthest from their neighbours."""
    count = len(seen.sites)
    if count < krum_sites(attackers):
        reason = f"multi-krum needs {krum_sites(attackers)} sites to judge, and has {count}"
        return Ruling(dict.fromkeys(seen.sites, reason))
    squares = seen.lengths**2
    distances = np.maximum(squares[:, None] + squares - 2 * seen.gram[:-1, :-1], 0)
    scores = np.sort(distances, axis=1)[:, 1 : count - attackers - 1].sum(axis=1)
    ratios = scores / typical(scores)
    return Ruling(
        {
            seen.sites[index]: f"among the {attackers} furthest from their neighbours, "
            f"with {times(ratios[index])} the median Krum score"
            for index in np.argsort(scores, kind="stable")[-attackers:]
        }
    )


def foolsgold(seen: Observation, *, limit: Annotated[float, Field(gt=0, lt=1)] = 0.5) -> Ruling:
    """Fung et al., 2020: reject a site whose history is so like another's that its rate falls.

    The paper compares sums of past updates and reweights sites. Each round has its own map, so this
    sums each round's inner products, and a rate below `limit` is a rejection.
    """
    memory, count = dict(seen.memory), len(seen.sites)
    history = np.zeros((count, count))
    for one, other in itertools.combinations_with_replacement(range(count), 2):
        key = "/".join(sorted((seen.sites[one], seen.sites[other])))
        memory[key] = memory.get(key, 0.0) + float(seen.gram[one, other])
        history[one, other] = history[other, one] = memory[key]
    lengths = np.sqrt(np.diag(history))
    lengths[lengths == 0] = 1
    cosines = np.clip(history / lengths / lengths[:, None], 0, 1) * (1 - np.eye(count))
    closest = cosines.max(axis=1)
    # Pardon a site for resembling one that resembles somebody else even more.
    pardoned = cosines * np.minimum(1, closest[:, None] / np.maximum(closest, 1e-12))
    rates = 1 - pardoned.max(axis=1)
    rates = np.clip(rates / rates.max() if rates.max() > 1e-9 else np.ones(count), 1e-9, 0.99)
    rates = np.clip(np.log(rates / (1 - rates)) + 0.5, 0, 1)
    return Ruling(
        {
            site: f"its history has cosine {cosine:.2f} to another site's, for a rate of {rate:.2f}"
            for site, cosine, rate in zip(seen.sites, closest, rates, strict=True)
            if rate < limit
        },
        memory,
    )
