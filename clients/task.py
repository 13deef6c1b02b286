"""Image classification with a small PyTorch network."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import nn

from secagg.tensors.layout import Tensors
from secagg.training.config import Config

from .data import Dataset, Examples, Indices, load_dataset
from .poisons import BACKDOOR_LABEL, Poison, stamped


class Classification:
    def __init__(self, config: Config, data: Dataset | None = None) -> None:
        # The order of a floating-point sum depends on the number of threads.
        torch.set_num_threads(1)
        self._config = config
        self._data = data or load_dataset(config)

    @property
    def weights(self) -> list[int]:
        return [len(shard) for shard in self._data.shards]

    def initial_model(self) -> Tensors:
        widths = [self._data.train.images[0].size, *self._config.model.hidden, self._data.classes]
        layers: list[nn.Module] = [nn.Flatten()]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._config.seed)
            for inputs, outputs in itertools.pairwise(widths):
                layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        network = nn.Sequential(*layers[:-1])
        return {name: tensor.numpy() for name, tensor in network.state_dict().items()}

    def train(
        self, model: Tensors, site: int, round_: int, poison: Poison | None = None
    ) -> tuple[Tensors, dict[str, float]]:
        parameters = {name: torch.tensor(model[name], requires_grad=True) for name in self._names}
        tensors = list(parameters.values())
        losses = []
        for rows in self._batches(site, round_):
            batch = self._data.train.take(rows)
            loss = _loss(tensors, poison(batch) if poison else batch)[0]
            gradients = torch.autograd.grad(loss, tensors)
            with torch.no_grad():
                for tensor, gradient in zip(tensors, gradients, strict=True):
                    tensor.sub_(gradient, alpha=self._config.training.learning_rate)
            losses.append(loss.item())
        trained = {name: tensor.detach().numpy() for name, tensor in parameters.items()}
        return trained, {"train_loss": float(np.mean(losses))}

    def evaluate(self, model: Tensors) -> dict[str, float]:
        tensors = [torch.tensor(model[name]) for name in self._names]
        test, attack = self._data.test, self._config.attack
        metrics = _score(tensors, test)
        if attack.count and attack.name.endswith("backdoor"):
            others = test.take(np.flatnonzero(test.labels != BACKDOOR_LABEL))
            metrics["backdoor_success"] = _score(tensors, stamped(others))["accuracy"]
        return metrics

    @cached_property
    def _names(self) -> list[str]:
        """Each layer's weight and bias, from the first layer to the last."""
        return list(self.initial_model())

    def _batches(self, site: int, round_: int) -> Iterator[Indices]:
        training, shard = self._config.training, self._data.shards[site]
        rng = np.random.default_rng([self._config.seed, site, round_])
        per_epoch = math.ceil(len(shard) / training.batch_size)
        epochs = (np.array_split(rng.permutation(shard), per_epoch) for _ in itertools.count())
        steps = training.steps or training.epochs * per_epoch
        return itertools.islice(itertools.chain.from_iterable(epochs), steps)


def _loss(tensors: list[torch.Tensor], examples: Examples) -> tuple[torch.Tensor, torch.Tensor]:
    # Building a module for every site and round would take as long as training it.
    scores = torch.from_numpy(examples.images).flatten(1)
    for layer, (weight, bias) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        scores = nn.functional.linear(scores.relu() if layer else scores, weight, bias)
    return nn.functional.cross_entropy(scores, torch.from_numpy(examples.labels)), scores


def _score(tensors: list[torch.Tensor], examples: Examples) -> dict[str, float]:
    loss, scores = _loss(tensors, examples)
    correct = scores.argmax(dim=1).numpy() == examples.labels
    return {"accuracy": float(correct.mean()), "loss": loss.item()}
