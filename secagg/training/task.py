"""The class that a user extends to train a model of their own, and the shipped image task."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset


class Task:
    """A task says which PyTorch model to train, on what data, and with what loss and optimiser.

    Override what you need. The constructor's arguments come from the config's `task.options`.
    secagg sets `sites`, and unless you override `data` also `inputs`, `outputs` and `classes`,
    before it calls any method.
    """

    classes: Sequence[str] | None = None  # with your own data: their names, or None for numbers
    sites: int
    inputs: tuple[int, ...]  # the shape of one example
    outputs: int
    hidden: Sequence[int]  # the config's model.hidden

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

    def loss(
        self, outputs: torch.Tensor, targets: torch.Tensor, class_weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the mean loss of one batch, as a scalar tensor."""
        if self.classes is None:
            return nn.functional.mse_loss(outputs.reshape(targets.shape), targets.to(outputs.dtype))
        # Not PyTorch's weighted mean, which cancels the weights in a batch of one class.
        losses = nn.functional.cross_entropy(outputs, targets, class_weights, reduction="none")
        return losses.mean()

    def optimizer(
        self, parameters: Iterable[nn.Parameter], learning_rate: float
    ) -> torch.optim.Optimizer | None:
        """Return a new optimiser for one round, or None for plain SGD."""
        return None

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
