"""The class that a user extends to train a model of their own, and the shipped image task."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from secagg.errors import ConfigError
from secagg.training.outputs import default_loss, outline


class Task:
    """A task says which PyTorch model to train, on what data, and with what loss and optimiser.

    Override what you need. The constructor's arguments come from the config's `task.options`.
    secagg sets `sites`, and unless you override `data` also `inputs`, `outputs` and `classes`,
    before it calls any method.
    """

    classes: Sequence[str] | None = None  # with your own data: their names, or None for numbers
    local_tensors: Sequence[str | type[nn.Module]] = ()  # patterns of names, or kinds of layer
    metric_shapes: Mapping[str, int | tuple[int, ...]] = {}  # of what `metric_sums` returns
    sites: int
    inputs: tuple[int, ...]  # the shape of one example
    outputs: int
    hidden: Sequence[int]  # the config's model.hidden
    _training_weights: torch.Tensor | None = None  # of the classes, which secagg sets each round

    def model(self) -> nn.Module:
        """Return the module to train. It gives a logit for each class, or the predicted numbers."""
        widths = [math.prod(self.inputs), *self.hidden, self.outputs]
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs, outputs in itertools.pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        return nn.Sequential(*layers[:-1])

    def data(self, site: int, path: str | None) -> tuple[Dataset[Any], Dataset[Any]] | None:
        """Return the site's training and held-out examples, each an (input, target) pair.

        `path` is the config's `data.path`, or in a deployment the one in the site's policy.
        Unless you override this, the examples are those that the config's [data] describes.
        """
        return None

    def call_model(self, model: nn.Module, inputs: Any) -> Any:
        """Return the outputs for one batch's inputs, in training, scoring and predicting alike."""
        return model(inputs)

    def loss(self, outputs: Any, targets: Any, class_weights: torch.Tensor | None) -> torch.Tensor:
        """Return the mean loss of one batch, as a scalar tensor."""
        return default_loss(outputs, targets, len(self.classes or ()), class_weights)

    def optimizer(
        self, parameters: Iterable[nn.Parameter], learning_rate: float
    ) -> torch.optim.Optimizer | None:
        """Return a new optimiser for one round, or None for plain SGD."""
        return None

    def batch_loss(self, model: nn.Module, batch: tuple[Any, Any]) -> torch.Tensor:
        """Return the loss of one training batch, with the class weights. Call it in your step."""
        inputs, targets = batch
        outputs = self.call_model(model, inputs)
        loss = scalar_loss(self.loss(outputs, targets, self._training_weights))
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise ConfigError(
                "task.name: the loss has no gradient: compute it from the outputs, with no "
                "detach(), item() or argmax() on the way"
            )
        return loss

    def training_step(
        self, model: nn.Module, batch: tuple[Any, Any], optimizer: torch.optim.Optimizer
    ) -> torch.Tensor | float:
        """Train on one batch of (inputs, targets), and return its loss."""
        optimizer.zero_grad()
        loss = self.batch_loss(model, batch)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss

    def training_loop(
        self, model: nn.Module, batches: Iterable[tuple[Any, Any]], optimizer: torch.optim.Optimizer
    ) -> torch.Tensor | float | None:
        """Train on one round's batches, which have a `len`. Return the mean loss, or None."""
        losses = [
            loss_value("training_step", self.training_step(model, batch, optimizer))
            for batch in batches
        ]
        return sum(losses) / len(losses)

    def metric_sums(self, outputs: Any, targets: Any) -> Mapping[str, Any]:
        """Return named sums over one held-out batch, in the shapes of `metric_shapes`.

        They are added over the batches, and then securely over the sites.
        """
        return {}

    def finish_metrics(self, sums: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
        """Return named metrics, one number each, from the sums over all sites."""
        return {}

    def add_trigger(self, inputs: Any) -> Any:
        """Return one batch's inputs, in the same shapes, with a backdoor's trigger on every one.

        Only simulated backdoors use it. Tables, images and floating-point tensors have a default
        trigger. Override this for other inputs, such as token ids, or to choose your own.
        """
        raise NotImplementedError


class ImageTask(Task):
    """This task is the default network on the shipped images, whose classes have no weights."""

    def loss(
        self, outputs: torch.Tensor, targets: torch.Tensor, class_weights: torch.Tensor | None
    ) -> torch.Tensor:
        return nn.functional.cross_entropy(outputs, targets)


def overrides(task: Task, *methods: str) -> bool:
    """Return whether the task has its own version of any of these methods."""
    return any(getattr(type(task), name) is not getattr(Task, name) for name in methods)


def scalar_loss(loss: object) -> torch.Tensor:
    """Return what a task's `loss` gave, if that is one number in a tensor."""
    if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
        raise ConfigError(
            f"task.name: loss() must return a scalar tensor, such as the batch's mean, "
            f"and gave {outline(loss)}"
        )
    return loss


def loss_value(method: str, loss: object) -> float:
    """Return the loss that a task's step or loop reported, as a number."""
    if isinstance(loss, torch.Tensor) and loss.numel() == 1:
        return loss.item()
    if isinstance(loss, Real):
        return float(loss)
    raise ConfigError(
        f"task.name: {method}() must return the loss as one number, and gave {outline(loss)}"
    )
