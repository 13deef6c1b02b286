"""The change that a site made to the model: flattened, checked, and coarsely measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from secagg.crypto.masks import CHUNK
from secagg.errors import UpdateError
from secagg.tensors.layout import Array, Layout, Slot, Tensors, raw, spans

# Within these exponents, squares and products with a weight stay inside float64.
MAX_MAGNITUDE = 400
ZERO_MAGNITUDE = -MAX_MAGNITUDE
_STEPS = 4  # to an octave, in the size of a single tensor
_NO_SIZE = _STEPS * ZERO_MAGNITUDE
_ROOM = (
    1 - 2.0**-7
)  # of a type's range: a change is rounded again, and bfloat16 ends a little early


def magnitude(value: float) -> int:
    """The exponent of the least power of two above `value`. All that a site says of a size."""
    return max(math.frexp(value)[1], ZERO_MAGNITUDE + 1) if value else ZERO_MAGNITUDE


def bound(magnitude: int) -> float:
    return 0.0 if magnitude == ZERO_MAGNITUDE else 2.0**magnitude


def pack_sizes(sizes: Array) -> bytes:
    """Return sizes as exponents in quarters of an octave, rounded up, in two bytes each."""
    with np.errstate(divide="ignore"):
        steps = np.floor(_STEPS * np.log2(sizes)) + 1
    return np.where(sizes > 0, steps.clip(_NO_SIZE + 1), _NO_SIZE).astype("<i2").tobytes()


def unpack_sizes(packed: bytes) -> Array:
    steps = np.frombuffer(packed, "<i2").clip(_NO_SIZE, -_NO_SIZE)
    return np.where(steps > _NO_SIZE, 2.0 ** (steps / _STEPS), 0)


def peak(values: Array) -> float:
    """The largest absolute value, or NaN if there is one."""
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def in_range(value: float) -> bool:
    return value < 2.0 ** (MAX_MAGNITUDE - 32)  # room for the length of a whole update; not NaN


@dataclass(frozen=True)
class Extent:
    """How large one tensor's change is."""

    peak: float
    squares: float


def stream_change(
    slot: Slot,
    update: Tensors,
    model: Tensors | None,
    write: Callable[[memoryview], object],
    *,
    squared: bool,
    current: Tensors | None = None,
) -> Extent:
    """Subtract `model` from `update` chunk by chunk. With no model, the update is the change.

    A value that is infinite in the `current` model, as in an attention mask, does not change.
    """
    new = update[slot.name].reshape(-1)
    old = None if model is None else _origin(slot, model).reshape(-1)
    buffer = np.empty(min(len(new), CHUNK), slot.dtype)
    largest = squares = 0.0
    exact = np.float64 if new.dtype == np.float64 else slot.dtype  # or a blur would be rounded off
    for span in spans(len(new), CHUNK):
        chunk = buffer[: span.stop - span.start]
        with np.errstate(over="ignore", invalid="ignore"):
            if old is None:
                chunk[:] = new[span]
            else:
                np.subtract(new[span], old[span], out=chunk, dtype=exact)
        if not in_range(chunk_peak := peak(chunk)) and current:
            chunk[np.isinf(current[slot.name].reshape(-1)[span])] = 0
            chunk_peak = peak(chunk)
        if not in_range(chunk_peak):
            fault = "values too large to sum" if math.isfinite(chunk_peak) else "NaN or infinity"
            raise UpdateError(f"tensor {slot.name!r} holds {fault}")
        largest = max(largest, chunk_peak)
        if squared:
            # Squares of float32 values far from 1 leave its range. Others need no cast.
            precision = slot.dtype if 2.0**-40 < chunk_peak < 2.0**40 else np.dtype(np.float64)
            squares += float(np.einsum("i,i", chunk, chunk, dtype=precision))
        write(raw(chunk))
    return Extent(largest, squares)


def apply_change(layout: Layout, change: Tensors, model: Tensors) -> dict[str, Array]:
    """The inverse of `stream_change`, which overwrites `change` with the result where it can.

    Means of integer tensors keep their fractions.
    """
    moved = {}
    for slot in layout.slots:
        old, own = _origin(slot, model), np.asarray(change[slot.name])
        moved[slot.name] = np.add(old, own, own if np.can_cast(old.dtype, own.dtype) else None)
    return {name: np.asarray(moved[name]) for name in layout.names}


def kept_finite(change: Array, old: Array) -> Array:
    """Return a tensor's change, with zero for each value that it would take out of its type."""
    limits = np.finfo(np.result_type(old.dtype, np.float16))
    if peak(change) < limits.max * limits.eps / 8:  # even the largest value would round back
        return change
    with np.errstate(over="ignore", invalid="ignore"):
        fits = np.abs(old.astype(np.float64) + change) < _ROOM * float(limits.max)
    return np.asarray(np.where(fits, change, 0))


def _origin(slot: Slot, model: Tensors) -> Array:
    # A strategy hands counters back as floats. Measuring from whole numbers keeps their mean exact.
    tensor = model[slot.name]
    return np.rint(tensor, dtype=np.float64) if slot.kind == "integer" else tensor
