"""How a model's outputs relate to its targets, which decides the default loss and the scores."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from secagg.errors import ConfigError

_IGNORED = -100  # the label that PyTorch's losses skip
_NUDGE = 0.01


def default_loss(
    outputs: Any, targets: Any, classes: int, weights: torch.Tensor | None
) -> torch.Tensor:
    """Return the mean loss that the shapes call for. `classes` is 0 if the task names none."""
    if not classes and is_elementwise(outputs, targets):
        return nn.functional.mse_loss(outputs.reshape(targets.shape), targets.to(outputs.dtype))
    if found := class_logits(outputs, targets, classes):
        # Not PyTorch's weighted mean, which cancels the weights in a batch of one class.
        losses = nn.functional.cross_entropy(*found, weights, reduction="none")
        if targets.ndim == 1:
            return losses.mean()
        return losses.sum() / (found[1] != _IGNORED).sum().clamp(min=1)
    if len(_readings(outputs, targets, classes)) > 1:
        raise ConfigError(
            f"task.name: the outputs are {outline(outputs)}, so the classes could be on axis 1 or "
            "on the last: put them on axis 1, and give the targets an axis of size 1 there"
        )
    same_shape = is_elementwise(outputs, targets) and outputs.shape == targets.shape
    if same_shape and outputs.shape[1:2] == (classes,):
        return _loss_of_several_labels(outputs, targets, weights)
    wanted = f"a logit for each of the {classes} classes" if classes else "a number for each target"
    raise ConfigError(
        f"task.name: the default loss needs {wanted}, but the outputs are {outline(outputs)} and "
        f"the targets {outline(targets)}: correct the model or the data, or override loss()"
    )


def _loss_of_several_labels(
    outputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    if not targets.is_floating_point():
        per_class = None if weights is None else weights.reshape(-1, *[1] * (outputs.ndim - 2))
        return nn.functional.binary_cross_entropy_with_logits(
            outputs, targets.to(outputs.dtype), per_class
        )
    if (targets.sum(dim=1) != 1).any() and ((targets == 0) | (targets == 1)).all():
        raise ConfigError(
            "task.name: the default loss takes floats as one class's probabilities: for several "
            "labels to an example, give the targets as bool or integers, or override loss()"
        )
    return nn.functional.cross_entropy(outputs, targets, weights, reduction="none").mean()


def is_elementwise(outputs: Any, targets: Any) -> bool:
    """Return whether both are tensors, with one output for each target."""
    return _are_tensors(outputs, targets) and outputs.numel() == targets.numel()


def class_logits(
    outputs: Any, targets: Any, classes: int
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return logits with the classes on axis 1, and their labels; or None if these are not such.

    The classes may be on axis 1, as for pixels, or on the last, as for tokens. If both fit, it
    does not guess.
    """
    found = _readings(outputs, targets, classes)
    return found[0] if len(found) == 1 else None


def _readings(outputs: Any, targets: Any, classes: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    if not _are_tensors(outputs, targets) or targets.is_floating_point() or outputs.ndim < 2:
        return []
    shape, places, found = outputs.shape, (outputs.shape[0], *outputs.shape[2:]), []
    if targets.shape in (places, (shape[0], 1, *shape[2:])) and 1 < shape[1] == (
        classes or shape[1]
    ):
        found.append((outputs, targets.reshape(places).long()))
    if outputs.ndim > 2 and targets.shape == shape[:-1] and 1 < shape[-1] == (classes or shape[-1]):
        found.append((outputs.flatten(0, -2), targets.flatten().long()))
    return found


def estimates_targets(
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    outputs: torch.Tensor,
    targets: torch.Tensor,
) -> bool:
    """Return whether the loss is lowest where outputs like these equal the targets.

    If not, they are logits or risks, and their distance from the targets means nothing. It is
    tried on made-up values, so that every site comes to the same answer.
    """
    rows = 4
    places = torch.arange(rows * (targets.numel() // len(targets)), device=outputs.device)
    exact, nudge = (1 + places % 3) / 4, _NUDGE * (1 + places % 2)
    given = exact.reshape(rows, *targets.shape[1:])
    shape = (rows, *outputs.shape[1:]) if outputs.shape[:1] == targets.shape[:1] else given.shape
    try:
        at, *near = (float(loss((exact + n * nudge).reshape(shape), given)) for n in (0, 1, -1))
    except Exception:  # a loss that cannot take any numbers is no regression's
        return False
    return all(at < each for each in near)


def outline(value: Any) -> str:
    """Return the shapes and types in a value, and nothing of its contents."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with the keys {', '.join(map(str, value))}"
    return "None" if value is None else f"a {type(value).__name__}"


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(value, torch.Tensor) for value in values)
