"""Poisons on a PyTorch task: they work on NumPy arrays, whatever the task's batches hold."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from secagg.data.census import Statistics
from secagg.data.poisons import (
    ClassLabels,
    NumberLabels,
    Poison,
    Target,
    TrainingBatch,
    Trigger,
    bright_corner,
)
from secagg.data.sources import Batch, DataSource, Examples
from secagg.errors import ConfigError, UpdateError
from secagg.training.task import Task, overrides

_SAMPLE = 256  # examples that show the range of a task's own inputs and labels


def target_of(task: Task, source: DataSource, training: Examples) -> Target:
    """Return what poisons do to the data of the site that trains on these examples."""
    if source.trigger:  # the config's data, in which a label that is a number is standardised
        trigger, numbers = source.trigger, NumberLabels()
    else:
        inputs, labels = _sample(training)
        if not isinstance(labels, np.ndarray):
            raise ConfigError("attack.name: to poison the data, its targets must be one tensor")
        spread = labels.std(axis=0)
        trigger = _default_trigger(inputs)
        numbers = NumberLabels(labels.mean(axis=0), np.where(spread > 0, spread, 1))
    if overrides(task, "add_trigger"):
        trigger = partial(_own_trigger, task)
    return Target(ClassLabels(len(task.classes)) if task.classes else numbers, trigger)


def poisoned(batch: Batch, poison: Poison, target: Target) -> Batch:
    """Return the batch as the poison changes it, in the types that the model and the loss take."""
    inputs, labels = batch
    changed = poison(TrainingBatch(as_arrays(inputs), as_arrays(labels), target))
    if not isinstance(changed, TrainingBatch):
        raise UpdateError(
            f"attack.name: a poison must return a batch, such as replace(batch, labels=...), "
            f"and gave {type(changed).__name__}"
        )
    return _typed_like(inputs, changed.inputs), _typed_like(labels, changed.labels)


def as_arrays(value: Any) -> Any:
    """Return a tensor, or a list or dict of them, with NumPy arrays in their place."""
    return _mapped(_as_array, value)


def _as_array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(convert, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(convert, each) for each in value]
    return convert(value)


def _typed_like(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping):
        return {key: _typed_like(old.get(key), each) for key, each in new.items()}
    if isinstance(old, list | tuple):
        return [_typed_like(*pair) for pair in zip(old, new, strict=True)]
    if isinstance(old, np.ndarray):
        return np.ascontiguousarray(new, old.dtype)
    if isinstance(old, torch.Tensor):
        return torch.from_numpy(np.array(new)).to(old.dtype)
    return new


def _sample(examples: Examples) -> Batch:
    rows = np.linspace(0, len(examples) - 1, min(len(examples), _SAMPLE)).astype(np.int64)
    with torch.random.fork_rng(devices=[]):  # a data set may augment its examples at random
        torch.default_generator.manual_seed(0)
        inputs, labels = as_arrays(examples.batch(rows, Statistics()))
    return inputs, labels


def _default_trigger(sample: Any) -> Trigger:
    """Return a bright corner, or for other inputs a trigger that says so when it is used."""
    if isinstance(sample, np.ndarray):
        if sample.dtype.kind == "f" or (sample.dtype == np.uint8 and sample.ndim > 2):
            return partial(bright_corner, brightest=sample[np.isfinite(sample)].max(initial=0) or 1)
        kind = f"tensors of {sample.dtype}"
    else:
        kind = f"a {type(sample).__name__}"

    def refuse(inputs: Any) -> Any:
        raise ConfigError(
            f"attack.name: a backdoor has no default trigger for inputs that are {kind}: "
            "give the task a method add_trigger(self, inputs), which returns them with one"
        )

    return refuse


def _own_trigger(task: Task, inputs: Any) -> Any:
    return as_arrays(task.add_trigger(_mapped(_as_tensor, inputs)))
