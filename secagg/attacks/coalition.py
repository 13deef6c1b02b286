"""What an attack is given: the hostile sites of one round, acting as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from secagg.data.poisons import Poison
from secagg.tensors.layout import Tensors

Vectors = NDArray[np.floating]  # one flat update, or a row for each of several sites
Trainer = Callable[[Sequence[int], Poison | None], Vectors]


@dataclass(frozen=True)
class Coalition:
    """An update is a flat vector: the change to each of the model's tensors, one after another."""

    round: int  # from 1
    rng: np.random.Generator
    _train: Trainer
    _honest: range
    _hostile: range

    def train(self, poison: Poison | None = None) -> Vectors:
        """A row for each hostile site, from its own data. `poison` alters each batch."""
        return self._train(self._hostile, poison)

    def honest_updates(self) -> Vectors:
        """A row for each honest site, which no real attacker would see."""
        return self._train(self._honest, None)


def flatten(model: Tensors, trained: Tensors) -> Vectors:
    return np.concatenate([(trained[name] - model[name]).reshape(-1) for name in model])


def moved(model: Tensors, update: Vectors) -> Tensors:
    pieces = np.split(update, np.cumsum([tensor.size for tensor in model.values()])[:-1])
    return {
        name: (tensor + piece.reshape(tensor.shape)).astype(tensor.dtype)
        for (name, tensor), piece in zip(model.items(), pieces, strict=True)
    }
