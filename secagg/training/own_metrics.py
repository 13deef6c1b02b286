"""A task's own metrics: sums that the sites add securely, and that the coordinator finishes."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from secagg.errors import ConfigError
from secagg.tensors.layout import Array, Tensors
from secagg.training.outputs import outline
from secagg.training.task import Task, overrides

_PREFIX = "metric "  # keeps a task's sums apart from secagg's in a tally
_NAME = re.compile(r"\w[\w ./@+-]{0,47}")
_RESERVED = (
    *("loss", "train_loss", "scored_sites", "backdoor_success", "accepted"),
    *("attackers_caught", "honest_wronged", "seconds_per_round", "bytes_per_round"),
)


class OwnMetrics:
    """This holds a task to the sums that it declares, which a coordinator with no data needs."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._shapes = {
            _checked_name("metric_shapes", name): _checked_shape(name, shape)
            for name, shape in task.metric_shapes.items()
        }
        self._given = overrides(task, "metric_sums")
        if self._given != overrides(task, "finish_metrics") or (self._shapes and not self._given):
            raise ConfigError("task.name: metrics need both metric_sums() and finish_metrics()")

    def blank(self) -> dict[str, Array]:
        """Return the sums for no examples at all."""
        return {_PREFIX + name: np.zeros(shape) for name, shape in self._shapes.items()}

    def add(self, part: dict[str, Array], outputs: Any, targets: Any) -> None:
        """Add one batch to the sums in `part`."""
        if not self._given:
            return
        sums = _numbers("metric_sums", self._task.metric_sums(outputs, targets))
        if (shapes := {name: values.shape for name, values in sums.items()}) != self._shapes:
            raise ConfigError(
                f"task.name: metric_sums() gave the shapes {shapes}, but metric_shapes is "
                f"{self._shapes}: every batch at every site must give the sums declared there"
            )
        for name, values in sums.items():
            part[_PREFIX + name] += values

    def finish(self, total: Tensors) -> dict[str, float]:
        """Return the metrics, from all sites' sums."""
        if not self._given:
            return {}
        sums = {name: torch.tensor(total[_PREFIX + name]) for name in self._shapes}
        found = _numbers("finish_metrics", self._task.finish_metrics(sums))
        for name, values in found.items():
            if name in _RESERVED:
                raise ConfigError(f"task.name: finish_metrics(): the name {name!r} is reserved")
            if values.size != 1:
                raise ConfigError(
                    f"task.name: finish_metrics() must give one number for {name!r}, "
                    f"and gave the shape {values.shape}"
                )
        return {name: values.item() for name, values in found.items()}


def _numbers(method: str, given: object) -> dict[str, Array]:
    if not isinstance(given, Mapping):
        raise ConfigError(f"task.name: {method}() must return a dict, and gave {outline(given)}")
    found = {}
    for name, value in given.items():
        try:
            values = torch.as_tensor(value.cpu() if torch.is_tensor(value) else np.array(value))
        except (TypeError, ValueError):
            raise ConfigError(
                f"task.name: {method}() must give numbers for {name!r}, and gave {outline(value)}"
            ) from None
        found[_checked_name(f"{method}()", name)] = values.detach().double().numpy()
    return found


def _checked_name(place: str, name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(
            f"task.name: {place}: a name is up to 48 letters, digits, spaces and . / @ + - _, "
            f"and {name!r} is not"
        )
    return name


def _checked_shape(name: str, shape: object) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ConfigError(f"task.name: metric_shapes: {name!r} needs a shape, such as () or (3,)")
    return sizes
