"""Poisoned training data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from secagg.data.images import CLASSES, Examples

Poison = Callable[[Examples], Examples]  # applied to each batch

BACKDOOR_LABEL = 0


def flip_labels(batch: Examples) -> Examples:
    return Examples(batch.images, CLASSES - 1 - batch.labels)


def stamped(examples: Examples) -> Examples:
    """With the backdoor's label and its white corner: 4×4 on Fashion-MNIST, and 2×2 on digits."""
    images = examples.images.copy()
    side = max(2, images.shape[-1] // 7)
    images[:, -side:, -side:] = 1
    return Examples(images, np.full_like(examples.labels, BACKDOOR_LABEL))


@dataclass(frozen=True)
class PlantBackdoor:
    share: float = 0.5  # of each batch

    def __call__(self, batch: Examples) -> Examples:
        chosen = np.arange(len(batch)) < self.share * len(batch)
        marked = stamped(batch)
        return Examples(
            np.where(chosen[:, None, None], marked.images, batch.images),
            np.where(chosen, marked.labels, batch.labels),
        )
