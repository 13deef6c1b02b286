"""The interface between a trainer and its data, and the sources of images and of a task's data.

The source for tables is in `table_source`, since pandas is slow to import.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset, default_collate

from secagg.config.schema import Config
from secagg.data.census import Statistics
from secagg.data.images import CLASSES, ImageDataset, Images, Indices, load_dataset
from secagg.data.poisons import ClassLabels, Trigger, bright_corner
from secagg.errors import ConfigError
from secagg.tensors.layout import Array

Batch = tuple[Any, Any]  # inputs and targets, as arrays or tensors

_SIDES = {"digits": 8, "fashion-mnist": 28}


class Examples(ABC):
    """These are the examples that one site trains on, or those that it holds out."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, chosen: Indices, statistics: Statistics) -> Batch:
        """Return the examples at the positions `chosen`. A table is scaled by `statistics`."""

    def class_counts(self, classes: int) -> Array:
        """Return how many labels each class has. An example may have one for each of its pixels."""
        counts = np.zeros(classes, np.int64)
        for row in range(len(self)):
            labels = np.asarray(self.batch(np.array([row]), Statistics())[1]).astype(np.int64)
            counts += np.bincount(labels[(labels >= 0) & (labels < classes)], minlength=classes)
        return counts

    def columns(self) -> list[Array]:
        """Return the raw values of each column that is standardised."""
        return []

    def empty_columns(self) -> list[str]:
        """Return the names of a table's features in which none of these rows has a value."""
        return []


class DataSource(ABC):
    """A data source gives each site its examples, and reads them only when they are asked for."""

    inputs: tuple[int, ...] | None = None  # the shape of one example, unless the task loads them
    classes: Sequence[str] | None = None  # their names, or None if the label is a number
    unscaled_columns = 0  # how many need a mean and a variance from the sites
    declared = Statistics()  # those that the config gives instead
    test_set: Batch | None = None  # the central one; with none, the sites score the model
    trigger: Trigger | None = None  # a backdoor's, unless the task loads the examples
    backdoor_test_set: Batch | None = None  # with the trigger and the label that attackers plant

    @abstractmethod
    def load(self, site: int) -> tuple[Examples, Examples]:
        """Read the site's training and held-out examples, and return both."""

    def card(self, statistics: Statistics) -> dict[str, Any]:
        """Return what the model's card says of the data, which is nothing but for a table."""
        return {}


class ImageSource(DataSource):
    """This source shares the shipped images among the sites, or a benchmark's own `dataset`."""

    def __init__(self, config: Config, dataset: ImageDataset | None = None) -> None:
        self._config, self._dataset = config, cache(lambda: dataset or load_dataset(config))
        self.inputs = (1, _SIDES[config.data.name], _SIDES[config.data.name])
        self.classes = [str(label) for label in range(CLASSES)]
        self.trigger = bright_corner
        if config.has_test_set:  # otherwise a coordinator need not have the files
            test = self._dataset().test
            self.inputs, self.test_set = (1, *test.images.shape[1:]), test.as_batch()
            if config.attack.plants_backdoor:
                kind = ClassLabels(CLASSES)
                inputs, labels = test.take(np.flatnonzero(~kind.is_planted(test.labels))).as_batch()
                self.backdoor_test_set = bright_corner(inputs), kind.planted(labels)

    def load(self, site: int) -> tuple[Examples, Examples]:
        dataset, tests = self._dataset(), np.arange(len(self._dataset().test))
        held_out = tests if self._config.data.split == "own" else tests[site :: self._config.sites]
        return _Shard(dataset.train, dataset.shards[site]), _Shard(dataset.test, held_out)


@dataclass
class TaskSource(DataSource):
    """This source gives what a task loads itself: two PyTorch data sets for each site."""

    datasets_of: Callable[[int], object]

    def load(self, site: int) -> tuple[Examples, Examples]:
        given = self.datasets_of(site)
        if not (isinstance(given, tuple | list) and len(given) == 2):
            raise ConfigError("task.name: data() must give a training and a held-out data set")
        return _DatasetExamples(given[0]), _DatasetExamples(given[1])


@dataclass(frozen=True)
class _Shard(Examples):
    images: Images
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, chosen: Indices, statistics: Statistics) -> Batch:
        return self.images.take(self.rows[chosen]).as_batch()

    def class_counts(self, classes: int) -> Array:
        return np.bincount(self.images.labels[self.rows], minlength=classes)


@dataclass(frozen=True)
class _DatasetExamples(Examples):
    dataset: Dataset[Any]

    def __len__(self) -> int:
        if not isinstance(self.dataset, Sized):
            raise TypeError("data() must give two data sets that have a length")
        return len(self.dataset)

    def batch(self, chosen: Indices, statistics: Statistics) -> Batch:
        if type(self.dataset) is TensorDataset and len(self.dataset.tensors) == 2:
            inputs, targets = self.dataset[torch.from_numpy(chosen)]  # many times faster
            return inputs, targets
        examples = [self.dataset[row] for row in chosen.tolist()]
        if not (isinstance(examples[0], tuple | list) and len(examples[0]) == 2):
            raise ConfigError(
                "task.name: each example from data() must be a pair (input, target), "
                "either of which may be a dict or a tuple"
            )
        inputs, targets = default_collate(examples)
        return inputs, targets


@dataclass(frozen=True)
class _Pooled(Examples):
    parts: Sequence[Examples]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def batch(self, chosen: Indices, statistics: Statistics) -> Batch:
        batches, start = [], 0
        for part in self.parts:
            own = chosen[(start <= chosen) & (chosen < start + len(part))] - start
            batches += [part.batch(own, statistics)] if len(own) else []
            start += len(part)
        return tuple(_joined(batches))


def pooled(parts: Sequence[Examples]) -> Examples:
    """Return several sites' training examples, as if one place held them all."""
    if shards := [part for part in parts if isinstance(part, _Shard)]:  # all of one set of images
        return _Shard(shards[0].images, np.concatenate([shard.rows for shard in shards]))
    return _Pooled(parts)


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Mapping):
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], list | tuple):
        if isinstance(parts[0][0], str):  # a batch of texts is a list with one for each example
            return [text for part in parts for text in part]
        return [_joined(column) for column in zip(*parts, strict=True)]
    return torch.cat([torch.as_tensor(part) for part in parts])
