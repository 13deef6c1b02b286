"""Attacks that take no account of the rule. Keyword arguments are an attack's options.

Each returns a row for each hostile site, or one update that all of them send.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from secagg.attacks.coalition import Coalition, Vectors
from secagg.data.poisons import PlantBackdoor, flip_labels

Share = Annotated[float, Field(gt=0, le=1)]
Size = Annotated[float, Field(ge=0)]


def scale(sites: Coalition, *, factor: float = -10) -> Vectors:
    return factor * sites.train()


def noise(sites: Coalition, *, length: Size = 1.5) -> Vectors:
    return length * noise_like(sites.train(), sites.rng)


def label_flip(sites: Coalition) -> Vectors:
    return sites.train(flip_labels)


def backdoor(sites: Coalition, *, factor: float = 1, share: Share = 0.5) -> Vectors:
    return factor * sites.train(PlantBackdoor(share))


def free_rider(sites: Coalition) -> Vectors:
    return np.zeros_like(sites.train())


def bit_flip(sites: Coalition, *, bits: Annotated[int, Field(ge=1, le=2**20)] = 20) -> Vectors:
    words = sites.train().astype(np.float32).view(np.uint32)
    for row in words:
        flips = np.uint32(1) << sites.rng.integers(32, size=bits, dtype=np.uint32)
        row[sites.rng.integers(len(row), size=bits)] ^= flips
    return words.view(np.float32)


def not_a_number(sites: Coalition) -> Vectors:
    updates = sites.train()
    updates[:, sites.rng.integers(updates.shape[1])] = np.nan
    return updates


def alie(sites: Coalition, *, z: float = 1.5) -> Vectors:
    """Baruch et al., 2019: z standard deviations off the honest mean in every coordinate."""
    honest = sites.honest_updates()
    return np.asarray(honest.mean(axis=0) - z * honest.std(axis=0))


def ipm(sites: Coalition, *, factor: float = -2) -> Vectors:
    """Xie et al., 2019, inner-product manipulation: the honest mean, reversed."""
    return np.asarray(factor * sites.honest_updates().mean(axis=0))


def lengths(vectors: Vectors) -> Vectors:
    return np.asarray(np.linalg.norm(vectors, axis=-1, keepdims=True))


def unit(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / lengths(vectors).clip(1e-30))


def noise_like(updates: Vectors, rng: np.random.Generator) -> Vectors:
    """Independent Gaussian rows, each as long as its update."""
    draws = rng.standard_normal(updates.shape, dtype=np.float32)
    return np.asarray(lengths(updates) * unit(draws))
