"""Attacks that take no account of the rule. Keyword arguments are an attack's options.

Each returns a row for each hostile site, or one update that all of them send.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from secagg.attacks.coalition import Coalition, Vectors
from secagg.data.poisons import flip_labels

Share = Annotated[float, Field(gt=0, le=1)]
Size = Annotated[float, Field(ge=0)]


def scale(sites: Coalition, *, factor: float = -10) -> Vectors:
    """Return each site's own update, times `factor`."""
    return factor * sites.train()


def noise(sites: Coalition, *, length: Size = 1.5) -> Vectors:
    """Return Gaussian noise, `length` times as long as each site's own update."""
    return length * noise_like(sites.train(), sites.rng)


def label_flip(sites: Coalition) -> Vectors:
    """Return updates that were trained on the classes in reverse order, or on mirrored numbers."""
    return sites.train(flip_labels)


def backdoor(sites: Coalition, *, factor: float = 1, share: Share = 0.5) -> Vectors:
    """Return updates trained with a backdoor in `share` of each batch, times `factor`."""
    return factor * sites.train(lambda batch: batch.with_backdoor(share))


def free_rider(sites: Coalition) -> Vectors:
    """Return updates of zeros."""
    return np.zeros_like(sites.train())


def bit_flip(sites: Coalition, *, bits: Annotated[int, Field(ge=1, le=2**20)] = 20) -> Vectors:
    """Return each site's own update with `bits` random bits flipped, as by a faulty device."""
    words = sites.train().astype(np.float32).view(np.uint32)
    for row in words:
        flips = np.uint32(1) << sites.rng.integers(32, size=bits, dtype=np.uint32)
        row[sites.rng.integers(len(row), size=bits)] ^= flips
    return words.view(np.float32)


def not_a_number(sites: Coalition) -> Vectors:
    """Return each site's own update with one value replaced by NaN."""
    updates = sites.train()
    updates[:, sites.rng.integers(updates.shape[1])] = np.nan
    return updates


def alie(sites: Coalition, *, z: float = 1.5) -> Vectors:
    """Return the honest mean, less `z` standard deviations in every coordinate.

    This is "A little is enough" (Baruch et al., 2019).
    """
    honest = sites.honest_updates()
    return np.asarray(honest.mean(axis=0) - z * honest.std(axis=0))


def ipm(sites: Coalition, *, factor: float = -2) -> Vectors:
    """Return the honest mean times `factor`: inner-product manipulation (Xie et al., 2019)."""
    return np.asarray(factor * sites.honest_updates().mean(axis=0))


def lengths(vectors: Vectors) -> Vectors:
    """Return each vector's Euclidean length, as a column."""
    return np.asarray(np.linalg.norm(vectors, axis=-1, keepdims=True))


def unit(vectors: Vectors) -> Vectors:
    """Return each vector scaled to length 1."""
    return np.asarray(vectors / lengths(vectors).clip(1e-30))


def noise_like(updates: Vectors, rng: np.random.Generator) -> Vectors:
    """Return independent Gaussian rows, each as long as its update."""
    draws = rng.standard_normal(updates.shape, dtype=np.float32)
    return np.asarray(lengths(updates) * unit(draws))
