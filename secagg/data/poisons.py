"""Poisons: functions that an attacker applies to each batch that it trains on."""

import math
from collections.abc import Callable

from secagg.data.images import CLASSES, Images

Poison = Callable[[Images], Images]

BACKDOOR_LABEL = 0


def flip_labels(batch: Images) -> Images:
    """Return the batch with each label y replaced by 9 − y."""
    return Images(batch.images, CLASSES - 1 - batch.labels)


def plant_backdoor(batch: Images, share: float = 0.5) -> Images:
    """Return the batch with the backdoor's trigger and label on the first `share` of it.

    The trigger is a white corner: 4×4 on Fashion-MNIST, and 2×2 on digits.
    """
    images, labels = batch.images.copy(), batch.labels.copy()
    marked, side = math.ceil(share * len(batch)), max(2, images.shape[-1] // 7)
    images[:marked, -side:, -side:] = 1
    labels[:marked] = BACKDOOR_LABEL
    return Images(images, labels)
