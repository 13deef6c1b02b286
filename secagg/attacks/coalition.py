"""What an attack is given: the hostile sites of one round, acting as one."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from secagg.data.poisons import Poison
from secagg.tensors.conversion import cast_like
from secagg.tensors.layout import Array, Tensors

Vectors = NDArray[np.floating]  # one flat update, or a row for each of several sites


@dataclass(frozen=True)
class Coalition:
    """A coalition is the argument of an attack: the hostile sites of one round, acting as one.

    An update is a flat vector: the change to each of the model's tensors, one after another.
    """

    round: int  # from 1
    rng: np.random.Generator
    tensors: Mapping[str, slice]  # where each lies in an update
    _buffers: Collection[str]
    _update: Callable[[int, Poison | None], Vectors]  # trains one site
    _honest: range
    _hostile: range

    @property
    def parameters(self) -> dict[str, slice]:
        """The places of the tensors that an optimiser steps, which are all but the buffers."""
        return {name: place for name, place in self.tensors.items() if name not in self._buffers}

    def train(self, poison: Poison | None = None) -> Vectors:
        """Return a row for each hostile site, trained on its data. `poison` alters each batch."""
        return np.array([self._update(site, poison) for site in self._hostile])

    def honest_updates(self) -> Vectors:
        """Return a row for each honest site, which no real attacker would see."""
        return np.array([self._update(site, None) for site in self._honest])


def flat_update(model: Tensors, trained: Tensors) -> Vectors:
    """Return the change from `model` to `trained`, as one flat vector."""
    return np.concatenate([_change(model[name], trained[name]).reshape(-1) for name in model])


def apply_update(model: Tensors, update: Vectors) -> Tensors:
    """Return the model with a flat update added to it. Each tensor keeps its type."""
    return {
        name: _moved(model[name], update[place].reshape(model[name].shape))
        for name, place in places_in(model).items()
    }


def places_in(model: Tensors) -> dict[str, slice]:
    """Return where each of the model's tensors lies in a flat update."""
    ends = itertools.accumulate(tensor.size for tensor in model.values())
    return {name: slice(end - model[name].size, end) for name, end in zip(model, ends, strict=True)}


def _change(old: Array, new: Array) -> Array:
    # Only where they differ, since a mask's −inf less itself is NaN.
    change = np.zeros(old.shape, np.result_type(old, new) if old.dtype.kind == "f" else np.float64)
    return np.asarray(np.subtract(new, old, out=change, where=new != old, dtype=change.dtype))


def _moved(old: Array, change: Array) -> Array:
    if old.dtype.kind == "f":
        return np.asarray(old + np.where(np.isinf(old), 0, change), old.dtype)
    steps = np.nan_to_num(np.rint(change, dtype=np.float64))
    return np.where(steps == 0, old, cast_like(np.asarray(old + steps), old))
