"""The change that a site made to the model: flattened, checked, and coarsely measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from secagg.crypto.masks import CHUNK
from secagg.errors import UpdateError
from secagg.tensors.layout import Array, Layout, Slot, Tensors, spans

# Within these exponents, squares and products with a weight stay inside float64.
MAX_MAGNITUDE = 400
ZERO_MAGNITUDE = -MAX_MAGNITUDE


def magnitude(value: float) -> int:
    """The exponent of the least power of two above `value`. All that a site says of a size."""
    return max(math.frexp(value)[1], ZERO_MAGNITUDE + 1) if value else ZERO_MAGNITUDE


def bound(magnitude: int) -> float:
    return 0.0 if magnitude == ZERO_MAGNITUDE else 2.0**magnitude


def peak(values: Array) -> float:
    """The largest absolute value, or NaN if there is one."""
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def in_range(value: float) -> bool:
    return value < 2.0 ** (MAX_MAGNITUDE - 32)  # room for the length of a whole update; not NaN


@dataclass(frozen=True)
class Change:
    floats: Array = field(repr=False)
    integers: Array = field(repr=False)
    magnitudes: tuple[int, ...]  # one for each slot of the layout

    def length_magnitude(self) -> int:
        wide = np.empty(CHUNK, np.float64)
        total = 0.0
        for span in spans(len(self.floats), CHUNK):
            chunk = wide[: span.stop - span.start]
            chunk[:] = self.floats[span]
            total += float(np.einsum("i,i", chunk, chunk))
        return magnitude(math.sqrt(total))


def measure_change(layout: Layout, update: Tensors, model: Tensors | None) -> Change:
    """Subtract `model` from `update`. With no model, the update is the change."""
    layout.require_match(update)
    floats = np.empty(layout.float_size, layout.float_dtype)
    integers = np.empty(layout.size - layout.float_size, "<f8")
    magnitudes = _fill(floats, layout.floats, update, model)
    magnitudes += _fill(integers, layout.integers, update, model)
    return Change(floats, integers, magnitudes)


def apply_change(layout: Layout, change: Tensors, model: Tensors) -> dict[str, Array]:
    """The inverse of `measure_change`. Means of integer tensors keep their fractions."""
    moved = {slot.name: _origin(slot, model) + change[slot.name] for slot in layout.slots}
    return {name: np.asarray(moved[name]) for name in layout.names}


def _origin(slot: Slot, model: Tensors) -> Array:
    # A strategy hands counters back as floats. Measuring from whole numbers keeps their mean exact.
    tensor = model[slot.name]
    return np.rint(tensor, dtype=np.float64) if slot.kind == "integer" else tensor


def _fill(
    flat: Array, slots: Sequence[Slot], update: Tensors, model: Tensors | None
) -> tuple[int, ...]:
    magnitudes = []
    for slot in slots:
        target = flat[slot.start - slots[0].start : slot.stop - slots[0].start]
        new = update[slot.name].reshape(-1)
        old = None if model is None else _origin(slot, model).reshape(-1)
        largest = 0.0
        for span in spans(len(target), CHUNK):
            with np.errstate(over="ignore", invalid="ignore"):
                if old is None:
                    target[span] = new[span]
                else:
                    np.subtract(new[span], old[span], out=target[span], dtype=flat.dtype)
            chunk_peak = peak(target[span])
            if not in_range(chunk_peak):
                fault = (
                    "values too large to sum" if math.isfinite(chunk_peak) else "NaN or infinity"
                )
                raise UpdateError(f"tensor {slot.name!r} holds {fault}")
            largest = max(largest, chunk_peak)
        magnitudes.append(magnitude(largest))
    return tuple(magnitudes)
