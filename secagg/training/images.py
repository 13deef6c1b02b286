"""The shipped images and network, with a central test set and data that attackers can poison."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import nn

from secagg.config.schema import Config
from secagg.data.images import Dataset, Examples, Indices, batches, load_dataset
from secagg.data.poisons import BACKDOOR_LABEL, Poison, stamped
from secagg.tensors.layout import Tensors
from secagg.training.sgd import step
from secagg.training.task import Task
from secagg.training.trainer import Trainer


class Classification(Trainer):
    def __init__(self, config: Config, data: Dataset | None = None) -> None:
        # The order of a floating-point sum depends on the number of threads.
        torch.set_num_threads(1)
        super().__init__(config)
        self._data = data or load_dataset(config)

    def weight(self, site: int) -> int:
        return len(self._data.shards[site])

    def initial_model(self) -> Tensors:
        task = Task()
        task.inputs, task.outputs = self._data.train.images[0].shape, self._data.classes
        task.hidden = self.config.model.hidden
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.config.seed)
            network = task.model()
        return {name: tensor.numpy() for name, tensor in network.state_dict().items()}

    def train(
        self, model: Tensors, site: int, round_: int, poison: Poison | None = None
    ) -> tuple[Tensors, dict[str, float]]:
        return self._train_on(
            model, batches(self.config, self._data.shards[site], site, round_), poison
        )

    def train_pooled(self, model: Tensors, sites: Sequence[int], round_: int) -> Tensors:
        rows = np.concatenate([self._data.shards[site] for site in sites])
        return self._train_on(model, batches(self.config, rows, 0, round_), None)[0]

    def _train_on(
        self, model: Tensors, chosen: Iterator[Indices], poison: Poison | None
    ) -> tuple[Tensors, dict[str, float]]:
        parameters = {name: torch.tensor(model[name], requires_grad=True) for name in self._names}
        tensors = list(parameters.values())
        anchors, losses = [each.detach().clone() for each in tensors if self.proximal_mu], []
        for rows in chosen:
            batch = self._data.train.take(rows)
            loss = _loss(tensors, poison(batch) if poison else batch)[0]
            step(loss, tensors, self.config.training.learning_rate, None, self.proximal_mu, anchors)
            losses.append(loss.item())
        trained = {name: tensor.detach().numpy() for name, tensor in parameters.items()}
        return trained, {"train_loss": float(np.mean(losses))}

    def evaluate(self, model: Tensors) -> dict[str, float]:
        tensors = [torch.tensor(model[name]) for name in self._names]
        test, attack = self._data.test, self.config.attack
        metrics = _score(tensors, test)
        if attack.count and attack.name.endswith("backdoor"):
            others = test.take(np.flatnonzero(test.labels != BACKDOOR_LABEL))
            metrics["backdoor_success"] = _score(tensors, stamped(others))["accuracy"]
        return metrics

    @cached_property
    def _names(self) -> list[str]:
        """Each layer's weight and bias, from the first layer to the last."""
        return list(self.initial_model())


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
