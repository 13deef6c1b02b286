"""What an attack is given: the hostile sites of one round, acting as one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from secagg.data.poisons import Poison
from secagg.tensors.layout import Tensors

Vectors = NDArray[np.floating]  # one flat update, or a row for each of several sites


@dataclass(frozen=True)
class Coalition:
    """A coalition is the argument of an attack: the hostile sites of one round, acting as one.

    An update is a flat vector: the change to each of the model's tensors, one after another.
    """

    round: int  # from 1
    rng: np.random.Generator
    _update: Callable[[int, Poison | None], Vectors]  # trains one site
    _honest: range
    _hostile: range

    def train(self, poison: Poison | None = None) -> Vectors:
        """Return a row for each hostile site, trained on its data. `poison` alters each batch."""
        return np.array([self._update(site, poison) for site in self._hostile])

    def honest_updates(self) -> Vectors:
        """Return a row for each honest site, which no real attacker would see."""
        return np.array([self._update(site, None) for site in self._honest])


def flat_update(model: Tensors, trained: Tensors) -> Vectors:
    """Return the change from `model` to `trained`, as one flat vector."""
    return np.concatenate([(trained[name] - model[name]).reshape(-1) for name in model])


def apply_update(model: Tensors, update: Vectors) -> Tensors:
    """Return the model with a flat update added to it."""
    pieces = np.split(update, np.cumsum([tensor.size for tensor in model.values()])[:-1])
    return {
        name: (tensor + piece.reshape(tensor.shape)).astype(tensor.dtype)
        for (name, tensor), piece in zip(model.items(), pieces, strict=True)
    }
