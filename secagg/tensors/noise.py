"""Clipping a change to a length, and adding Gaussian noise from the system's secure generator."""

import math
import secrets

import numpy as np

from secagg.crypto.masks import CHUNK
from secagg.tensors.layout import Array, Layout, Tensors, spans

FURTHEST = 9.0  # standard deviations; from 53 bits, Box and Muller's method reaches 8.6


def gaussian(count: int) -> Array:
    words = np.frombuffer(secrets.token_bytes(16 * count), np.uint64).reshape(2, count)
    radius, turn = ((words >> 11) + 1) / 2.0**53  # in (0, 1]
    return np.asarray(np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn))


def clipped_and_noised(
    layout: Layout,
    update: Tensors,
    model: Tensors | None,
    clip: float,
    deviation: float,
    current: Tensors | None = None,
) -> dict[str, Array]:
    """Return the change, clipped and with noise. Integer tensors take no noise, and stay zero."""

    def change(name: str, span: slice) -> Array:
        new = update[name].reshape(-1)[span].astype(np.float64)
        return new if model is None else new - model[name].reshape(-1)[span]

    # One with an infinity in the current model is a constant, such as an attention mask.
    moving = [s for s in layout.floats if not (current and np.isinf(current[s.name]).any())]
    pieces = [(slot.name, span) for slot in moving for span in spans(slot.size, CHUNK)]
    with np.errstate(over="ignore", invalid="ignore"):
        length = math.sqrt(sum(float(np.square(change(*piece)).sum()) for piece in pieces))
    noised = {slot.name: np.zeros(slot.shape, slot.dtype) for slot in layout.slots}
    for name, span in pieces:
        values = deviation * gaussian(span.stop - span.start)
        # To refuse an update that is not finite would tell of the data, so it counts as zero.
        if math.isfinite(length):
            values += change(name, span) * (clip / max(length, clip))
        noised[name].reshape(-1)[span] = values
    return noised
