"""Which tensors a round sums, and where each lies in the flat vector."""

import itertools
import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from secagg.errors import UpdateError

Array = NDArray[Any]
Tensors = Mapping[str, Array]
Kind = Literal["float32", "float64", "integer"]
Specs = tuple[tuple[str, tuple[int, ...], Kind], ...]

OF_RECORD = "»"  # when several records are summed, a tensor is named RECORD»NAME
MAX_RECORDS = 3


def record_of(name: str) -> str:
    """Return the record that a tensor is in, or "" if it is in the only one."""
    return name.rpartition(OF_RECORD)[0]


def kind_of(name: str, dtype: np.dtype[Any]) -> Kind:
    if dtype.kind in "iub":
        return "integer"
    if dtype.kind == "f":
        return "float64" if dtype.itemsize > 4 else "float32"
    raise UpdateError(f"tensor {name!r} has type {dtype.name}, which cannot be averaged")


def specs_of(tensors: Tensors) -> Specs:
    """Return each tensor's name, shape and kind, which is all that a Layout is made from."""
    return tuple((name, each.shape, kind_of(name, each.dtype)) for name, each in tensors.items())


@dataclass(frozen=True)
class Slot:
    """One tensor's place in the vector."""

    name: str
    shape: tuple[int, ...]
    kind: Kind
    start: int

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which its change is held."""
        return np.dtype("<f4" if self.kind == "float32" else "<f8")


@dataclass(frozen=True)
class Group:
    """Floating-point tensors that lie together, and under a filter share a scale and a sketch."""

    slots: tuple[Slot, ...]

    @property
    def span(self) -> slice:
        return slice(self.slots[0].start, self.slots[-1].stop) if self.slots else slice(0, 0)

    @property
    def size(self) -> int:
        return sum(slot.size for slot in self.slots)


class Layout:
    """The order of a model's tensors in the vector: parameters, statistics, then integers.

    `records` holds the parameters: as one group, or `by_record` as a group for each record.
    `groups` holds those and, if there are any, the statistics.
    """

    def __init__(
        self, tensors: Specs, statistics: Container[str] = (), by_record: bool = False
    ) -> None:
        def record(name: str) -> str:
            return record_of(name) if by_record else ""

        self.names = tuple(name for name, _, _ in tensors)
        slots: list[Slot] = []
        for name, shape, kind in sorted(
            tensors, key=lambda t: (t[2] == "integer", t[0] in statistics, record(t[0]))
        ):
            slots.append(Slot(name, shape, kind, slots[-1].stop if slots else 0))
        self.slots = tuple(slots)
        self.floats = tuple(slot for slot in slots if slot.kind != "integer")
        self.parameters = Group(tuple(s for s in self.floats if s.name not in statistics))
        rest = self.floats[len(self.parameters.slots) :]
        split = itertools.groupby(self.parameters.slots, lambda slot: record(slot.name))
        self.records = tuple(Group(tuple(own)) for _, own in split) or (self.parameters,)
        self.groups = (*self.records, Group(rest)) if rest else self.records
        self.integers = self.slots[len(self.floats) :]
        self.float_size = self.floats[-1].stop if self.floats else 0
        self.size = slots[-1].stop if slots else 0

    def require_match(self, tensors: Tensors) -> None:
        if missing := [name for name in self.names if name not in tensors]:
            raise UpdateError(f"its update has no tensor named {missing[0]!r}")
        if extra := sorted(tensors.keys() - set(self.names)):
            raise UpdateError(f"its update has an unexpected tensor named {extra[0]!r}")
        for slot in self.slots:
            tensor = tensors[slot.name]
            kind_of(slot.name, tensor.dtype)
            if tensor.shape != slot.shape:
                raise UpdateError(
                    f"tensor {slot.name!r} has shape {tensor.shape}, not {slot.shape}"
                )


def bytes_in(tensors: Tensors) -> int:
    return sum(each.nbytes for each in tensors.values())


def raw(flat: Array) -> memoryview:
    return flat.view(np.uint8).data


def spans(size: int, step: int) -> Iterator[slice]:
    for start in range(0, size, step):
        yield slice(start, min(start + step, size))
