"""A task's scores: which of secagg's fit its outputs, and its own beside them."""

from functools import partial
from typing import Any

import torch

from secagg.data.census import Statistics
from secagg.tensors.layout import Array, Tensors
from secagg.training import scores
from secagg.training.outputs import class_logits, estimates_targets, is_elementwise
from secagg.training.own_metrics import OwnMetrics
from secagg.training.task import Task, overrides, scalar_loss


class Scorer:
    """A scorer adds batches to a site's sums. Those of a score that does not fit stay zero."""

    def __init__(self, task: Task) -> None:
        self._task, self._classes = task, len(task.classes or ())
        self._own = OwnMetrics(task)
        # The config's data has numbers to predict, and so has a task with the default loss.
        self._estimates = None if overrides(task, "data") and overrides(task, "loss") else True

    def blank(self, *, backdoor: bool) -> dict[str, Array]:
        """Return the sums for no examples at all."""
        return scores.blank(self._classes, backdoor=backdoor) | self._own.blank()

    def add(self, part: dict[str, Array], rows: int, outputs: Any, targets: Any) -> None:
        """Add a batch of `rows` examples to the sums in `part`."""
        part["rows"] += rows
        part["loss"] += rows * scalar_loss(self._task.loss(outputs, targets, None)).item()
        if found := self.comparable(outputs, targets):
            scores.add(part, *found)
        self._own.add(part, outputs, targets)

    def comparable(self, outputs: Any, targets: Any) -> tuple[Array, Array] | None:
        """Return rows of logits with their labels, or numbers with theirs; None for all else."""
        if self._classes:
            if not (found := class_logits(outputs, targets, self._classes)):
                return None
            logits = found[0].movedim(1, -1).reshape(-1, self._classes)
            return _as_floats(logits), found[1].flatten().cpu().numpy()
        if not is_elementwise(outputs, targets):
            return None
        if self._estimates is None:
            loss = partial(_unweighted, self._task)
            self._estimates = estimates_targets(loss, outputs, targets)
        if not self._estimates:
            return None
        return _as_floats(outputs.reshape(targets.shape)), _as_floats(targets)

    def fitting(self, outputs: Any, targets: Any) -> list[str]:
        """Return the names of the built-in scores that such a batch adds to."""
        if self.comparable(outputs, targets) is None:
            return []
        return list(scores.from_total({k: v + 1 for k, v in scores.blank(self._classes).items()}))

    def finish(self, total: Tensors, statistics: Statistics) -> dict[str, float]:
        """Return the scores from all sites' sums. A task's own replace those of the same name."""
        return scores.from_total(total, statistics) | self._own.finish(total)


def _unweighted(task: Task, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return task.loss(outputs, targets, None)


def _as_floats(values: torch.Tensor) -> Array:
    return values.cpu().double().numpy()
