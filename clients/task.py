"""Image classification with a small PyTorch network."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from secagg.tensors.layout import Tensors
from secagg.training.config import Config

from .data import CLASSES, Examples, Indices, load_examples, split


class Classification:
    def __init__(self, config: Config) -> None:
        # The order of a floating-point sum depends on the number of threads.
        torch.set_num_threads(1)
        self._config = config
        rng = np.random.default_rng(config.seed)
        self._train, self._test = load_examples(config.data, rng)
        self._shards = split(self._train.labels, config.sites, config.data, rng)

    @property
    def weights(self) -> list[int]:
        return [len(shard) for shard in self._shards]

    def initial_model(self) -> Tensors:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._config.seed)
            return _tensors(self._network())

    def train(self, model: Tensors, site: int, round_: int) -> tuple[Tensors, dict[str, float]]:
        network = self._network(model)
        rate = self._config.training.learning_rate
        losses = []
        for rows in self._batches(site, round_):
            loss = _loss(network, self._train.take(rows))[0]
            gradients = torch.autograd.grad(loss, list(network.parameters()))
            with torch.no_grad():
                for parameter, gradient in zip(network.parameters(), gradients, strict=True):
                    parameter.sub_(gradient, alpha=rate)
            losses.append(loss.item())
        return _tensors(network), {"train_loss": float(np.mean(losses))}

    def evaluate(self, model: Tensors) -> dict[str, float]:
        with torch.no_grad():
            loss, scores = _loss(self._network(model), self._test)
        correct = scores.argmax(dim=1).numpy() == self._test.labels
        return {"accuracy": float(correct.mean()), "loss": loss.item()}

    def _network(self, model: Tensors | None = None) -> nn.Module:
        widths = [self._train.images[0].size, *self._config.model.hidden, CLASSES]
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs, outputs in itertools.pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        network = nn.Sequential(*layers[:-1])
        if model is not None:
            network.load_state_dict({name: torch.tensor(values) for name, values in model.items()})
        return network

    def _batches(self, site: int, round_: int) -> Iterator[Indices]:
        training, shard = self._config.training, self._shards[site]
        rng = np.random.default_rng([self._config.seed, site, round_])
        per_epoch = math.ceil(len(shard) / training.batch_size)
        epochs = (np.array_split(rng.permutation(shard), per_epoch) for _ in itertools.count())
        steps = training.steps or training.epochs * per_epoch
        return itertools.islice(itertools.chain.from_iterable(epochs), steps)


def _loss(network: nn.Module, examples: Examples) -> tuple[torch.Tensor, torch.Tensor]:
    scores = network(torch.from_numpy(examples.images))
    return nn.functional.cross_entropy(scores, torch.from_numpy(examples.labels)), scores


def _tensors(network: nn.Module) -> Tensors:
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}
