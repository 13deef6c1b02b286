"""A site's examples, whether they are a table's rows, shipped images or a user's own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from secagg.data.census import Statistics
from secagg.data.images import Examples, Indices
from secagg.tensors.layout import Array


class Source(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, chosen: Indices, known: Statistics) -> tuple[Any, Any]:
        """Inputs and targets, as arrays or tensors."""

    @abstractmethod
    def labels(self) -> Array: ...

    def columns(self) -> list[Array]:
        """Those that are standardised."""
        return []


@dataclass(frozen=True)
class Images(Source):
    examples: Examples
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, chosen: Indices, known: Statistics) -> tuple[Array, Array]:
        taken = self.examples.take(self.rows[chosen])
        return taken.images[:, None], taken.labels

    def labels(self) -> Array:
        return self.examples.labels[self.rows]


@dataclass(frozen=True)
class OwnExamples(Source):
    dataset: Dataset[Any]

    def __len__(self) -> int:
        if not isinstance(self.dataset, Sized):
            raise TypeError("data() must give two data sets that have a length")
        return len(self.dataset)

    def batch(self, chosen: Indices, known: Statistics) -> tuple[Any, torch.Tensor]:
        inputs, targets = default_collate([self.dataset[row] for row in chosen.tolist()])
        return inputs, targets

    def labels(self) -> Array:
        return np.array([int(self.dataset[row][1]) for row in range(len(self))], np.int64)


@dataclass(frozen=True)
class Pooled(Source):
    sources: Sequence[Source]

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def batch(self, chosen: Indices, known: Statistics) -> tuple[Any, Any]:
        parts, start = [], 0
        for source in self.sources:
            own = chosen[(start <= chosen) & (chosen < start + len(source))] - start
            parts += [source.batch(own, known)] if len(own) else []
            start += len(source)
        inputs, targets = _joined(parts)
        return inputs, targets

    def labels(self) -> Array:
        return np.concatenate([source.labels() for source in self.sources])


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Mapping):
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], list | tuple):
        return [_joined(column) for column in zip(*parts, strict=True)]
    return torch.cat([torch.as_tensor(part) for part in parts])
