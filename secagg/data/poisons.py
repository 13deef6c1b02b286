"""Poisons: functions that an attacker applies to each batch that it trains on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from secagg.errors import ConfigError
from secagg.tensors.layout import Array

Trigger = Callable[[Any], Any]  # returns a batch's inputs, with a backdoor's mark on every one

_PLANTED_CLASS = 0
_PLANTED_NUMBER = 3.0  # standard deviations above the mean


@dataclass(frozen=True)
class ClassLabels:
    """This says what flipping and a backdoor do to labels that are one of `count` classes."""

    count: int

    def flipped(self, labels: Array) -> Array:
        """Return the labels with the classes in reverse order."""
        # A negative label is one that PyTorch's losses ignore.
        return np.where(labels < 0, labels, self.count - 1 - labels).astype(labels.dtype)

    def planted(self, labels: Array) -> Array:
        """Return the backdoor's label, in place of each of these."""
        return np.full_like(labels, _PLANTED_CLASS)

    def is_planted(self, labels: Array) -> Array:
        """Return whether each label, true or predicted, is the backdoor's."""
        return np.asarray(labels == _PLANTED_CLASS)


@dataclass(frozen=True)
class NumberLabels:
    """This says the same of labels that are numbers, with a mean and a spread for each output."""

    mean: Array | float = 0.0
    spread: Array | float = 1.0

    def flipped(self, labels: Array) -> Array:
        """Return the labels mirrored about their mean."""
        return np.asarray(2 * self.mean - labels, labels.dtype)

    def planted(self, labels: Array) -> Array:
        """Return the backdoor's label, in place of each of these."""
        return np.full_like(labels, self.mean + _PLANTED_NUMBER * self.spread)

    def is_planted(self, labels: Array) -> Array:
        """Return whether each label is above the backdoor's, or within one spread of it."""
        standard = ((labels - self.mean) / self.spread).reshape(len(labels), -1)
        return np.asarray(standard.mean(axis=1) >= _PLANTED_NUMBER - 1)


@dataclass(frozen=True)
class Target:
    """A target is what a poison must know of one site's data: its labels and its trigger."""

    labels: ClassLabels | NumberLabels
    trigger: Trigger


@dataclass(frozen=True, init=False)
class TrainingBatch:
    """This is the batch that a poison is given, and that it changes with `dataclasses.replace`.

    `inputs` is the model's argument, with NumPy arrays for tensors. `images` is another name for
    it, to read or to replace, under which images with one channel have no axis of channels.
    """

    inputs: Any
    labels: Array
    target: Target

    def __init__(self, inputs: Any, labels: Array, target: Target, images: Any = None) -> None:
        if images is not None:
            inputs = images[:, None] if _has_one_channel(inputs) else images
        vars(self).update(inputs=inputs, labels=labels, target=target)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def images(self) -> Any:
        return self.inputs[:, 0] if _has_one_channel(self.inputs) else self.inputs

    def with_backdoor(self, share: float = 0.5) -> "TrainingBatch":
        """Return the batch with the backdoor's trigger and label on the first `share` of it."""
        marked = math.ceil(share * len(self))
        inputs = _spliced(self.target.trigger(self.inputs), self.inputs, marked)
        labels = _spliced(self.target.labels.planted(self.labels), self.labels, marked)
        return replace(self, inputs=inputs, labels=labels)


Poison = Callable[[TrainingBatch], TrainingBatch]


def flip_labels(batch: TrainingBatch) -> TrainingBatch:
    """Return the batch with its classes in reverse order, or its numbers mirrored."""
    return replace(batch, labels=batch.target.labels.flipped(batch.labels))


def bright_corner(inputs: Array, brightest: float = 1.0) -> Array:
    """Return the inputs with a square in a corner of their last two axes set to `brightest`.

    Its side is a seventh of the last axis, and at least 2. A vector has its end set likewise.
    """
    marked = inputs.copy()
    side = max(2, inputs.shape[-1] // 7)
    if inputs.ndim > 2:
        marked[..., -side:, -side:] = brightest
    else:  # half of a short vector is left, so that there is something for the mark to override
        rows = marked.reshape(len(marked), -1)
        rows[:, -min(side, math.ceil(rows.shape[1] / 2)) :] = brightest
    return marked


def _has_one_channel(inputs: Any) -> bool:
    return isinstance(inputs, np.ndarray) and inputs.ndim == 4 and inputs.shape[1] == 1


def _spliced(marked: Any, plain: Any, count: int) -> Any:
    """Return the first `count` examples of `marked`, followed by the rest of `plain`."""
    if _outline(marked) != _outline(plain):
        raise ConfigError(
            f"task.name: add_trigger() must return inputs like those it is given, "
            f"{_outline(plain)}, and gave {_outline(marked)}"
        )
    if isinstance(plain, Mapping):
        return {key: _spliced(marked[key], plain[key], count) for key in plain}
    if isinstance(plain, np.ndarray):
        return np.concatenate([marked[:count], plain[count:]])
    if isinstance(plain[0], str):  # a batch of texts is a list with one for each example
        return [*marked[:count], *plain[count:]]
    return [_spliced(new, old, count) for new, old in zip(marked, plain, strict=True)]


def _outline(inputs: Any) -> object:
    if isinstance(inputs, Mapping):
        return {key: _outline(each) for key, each in inputs.items()}
    if isinstance(inputs, list | tuple):
        return [_outline(each) for each in inputs]
    return inputs.shape if isinstance(inputs, np.ndarray) else type(inputs).__name__
