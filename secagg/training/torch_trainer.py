"""Training any PyTorch module, with scores from the sites' own held-out examples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pydantic import JsonValue

from secagg.config.schema import Config
from secagg.data.census import Census, Statistics
from secagg.data.images import CLASSES, Dataset, Indices, batches, load_dataset
from secagg.data.sources import Images, OwnExamples, Pooled, Source
from secagg.errors import ConfigError, Declined
from secagg.tensors.layout import Tensors
from secagg.training import scores
from secagg.training.network import Network
from secagg.training.own_code import load_task, showing_errors
from secagg.training.sgd import step
from secagg.training.task import Task
from secagg.training.trainer import Trainer

_SCORING_BATCH = 1024
_SIDES = {"digits": 8, "fashion-mnist": 28}


class ModuleTrainer(Trainer):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._name = config.task.import_string
        self.task = task = load_task(config)
        self._own_data = type(task).data is not Task.data
        task.sites, task.hidden = config.sites, config.model.hidden
        numbers = 0 if self._own_data else self._describe_data()
        self.classes = len(task.classes or ())
        counted = self.classes if self._check_class_weights() == "balanced" else 0
        self.census = Census(numbers, counted) if numbers or counted else None
        if self.census and config.privacy.epsilon:
            key = "data.scaling" if numbers else "training.class_weights"
            raise ConfigError(f"privacy: sums for {key} would have no noise, so declare it instead")
        with showing_errors(self._name):
            self.network = Network(task, config)
        self.buffers = self.network.buffers
        self._initial = self.network.read()
        self._sources: dict[int, tuple[Source, Source]] = {}

    def weight(self, site: int) -> int:
        return len(self._examples(site)[0])

    def initial_model(self) -> Tensors:
        return self._initial

    def train(self, model: Tensors, site: int, round_: int) -> tuple[Tensors, dict[str, float]]:
        source = self._examples(site)[0]
        chosen = batches(self.config, np.arange(len(source)), site, round_)
        return self._train_on(model, source, chosen, [self.config.seed, site, round_])

    def train_pooled(self, model: Tensors, sites: Sequence[int], round_: int) -> Tensors:
        source = Pooled([self._examples(site)[0] for site in sites])
        chosen = batches(self.config, np.arange(len(source)), 0, round_)
        return self._train_on(model, source, chosen, [self.config.seed, 0, round_])[0]

    def tally(self, what: str, model: Tensors, site: int) -> Tensors:
        training, held_out = self._examples(site)
        with showing_errors(self._name):
            if what == scores.SCORES:
                return self._scores(model, held_out, len(held_out))
            if self.census is None or what not in self.census.passes:
                raise Declined("the plan has no such tally")
            labels = training.labels() if self.census.classes else np.zeros(0, np.int64)
            columns = training.columns() if self.census.numbers else []
            return self.census.part(what, columns, labels, self.statistics)

    def rehearse(self, site: int) -> None:
        known, (training, held_out) = self.statistics, self._examples(site)
        if self.census and (numbers := self.census.numbers):
            self.statistics = Statistics(mean=[0] * numbers, scale=[1] * numbers)
        first = next(batches(self.config, np.arange(len(training)), site, 0))
        try:
            self._train_on(self._initial, training, iter([first]), [0])
            with showing_errors(self._name):
                self._scores(self._initial, held_out, min(len(held_out), 2))
        finally:
            self.statistics = known

    def card(self) -> dict[str, JsonValue]:
        config = self.config
        card: dict[str, Any] = {
            "task": self._name,
            "hidden": config.model.hidden,
            "classes": None if self.task.classes is None else [str(c) for c in self.task.classes],
        }
        if config.data.name == "table" and not self._own_data:
            table = config.data.model_dump(include={"columns", "label", "drop", "group"})
            card["table"] = table | self.statistics.model_dump(include={"mean", "scale"})
        return card

    def outputs(self, inputs: Any) -> torch.Tensor:
        outputs: torch.Tensor = self.network.module(self._on_device(inputs))
        return outputs

    def _describe_data(self) -> int:
        """Tell the task what the config's data is like. Gives how many columns to standardise."""
        task, data = self.task, self.config.data
        if data.name != "table":
            task.inputs, task.outputs = (1, _SIDES[data.name], _SIDES[data.name]), CLASSES
            task.classes = [str(label) for label in range(CLASSES)]
            return 0
        from secagg.data.rows import (  # pandas is slow to import
            declared_statistics,
            schema_of,
            widths,
        )

        numbers, sizes = widths(schema_of(data))
        task.inputs, task.classes = (numbers + sum(sizes),), data.classes
        task.outputs = len(data.classes) if data.classes else 1
        if not data.scaling:
            return numbers + (data.classes is None)
        self.statistics = declared_statistics(data)
        return 0

    def _check_class_weights(self) -> object:
        wanted = self.config.training.class_weights
        if wanted and not self.classes:
            raise ConfigError("training.class_weights: the label is a number, and has no classes")
        if isinstance(wanted, list) and len(wanted) != self.classes:
            raise ConfigError(f"training.class_weights: give one for each of {self.task.classes}")
        return wanted

    @cached_property
    def _images(self) -> Dataset:
        return load_dataset(self.config)

    def _examples(self, site: int) -> tuple[Source, Source]:
        if site not in self._sources:
            with showing_errors(self._name):
                self._sources[site] = self._load(site)
                if not len(self._sources[site][0]):
                    raise ConfigError(f"site {site} has no example to train on")
        return self._sources[site]

    def _load(self, site: int) -> tuple[Source, Source]:
        config = self.config
        if self._own_data:
            given = self.task.data(site, config.data.path_at(site))
            if not (isinstance(given, tuple | list) and len(given) == 2):
                raise ConfigError("task.name: data() must give a training and a held-out data set")
            return OwnExamples(given[0]), OwnExamples(given[1])
        if config.data.name == "table":
            from secagg.data.rows import site_rows

            return site_rows(config, site)
        images, own = self._images, config.data.split == "own"
        tests = np.arange(len(images.test))
        return Images(images.train, images.shards[site]), Images(
            images.test, tests if own else tests[site :: config.sites]
        )

    def _train_on(
        self, model: Tensors, source: Source, chosen: Iterator[Indices], seed: list[int]
    ) -> tuple[Tensors, dict[str, float]]:
        network, rate, losses = self.network, self.config.training.learning_rate, []
        with showing_errors(self._name), torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
            network.write(model)
            network.module.train()
            anchors = [each.detach().clone() for each in network.parameters if self.proximal_mu]
            optimizer, weights = (
                self.task.optimizer(network.parameters, rate),
                self._class_weights(),
            )
            for rows in chosen:
                inputs, targets = source.batch(rows, self.statistics)
                loss = self.task.loss(self.outputs(inputs), self._on_device(targets), weights)
                step(loss, network.parameters, rate, optimizer, self.proximal_mu, anchors)
                losses.append(loss.item())
        return network.read(), {"train_loss": float(np.mean(losses))}

    def _scores(self, model: Tensors, source: Source, count: int) -> Tensors:
        self.network.write(model)
        self.network.module.eval()
        part = scores.blank(self.classes)
        size = self.config.training.batch_size if self._name else _SCORING_BATCH
        with torch.no_grad():
            for rows in np.array_split(np.arange(count), math.ceil(count / size)) if count else ():
                inputs, given = source.batch(rows, self.statistics)
                outputs, targets = self.outputs(inputs), self._on_device(given)
                loss = self.task.loss(outputs, targets, None).item()
                outputs = outputs if self.classes else outputs.reshape(targets.shape)
                scores.add(part, outputs.cpu().double().numpy(), targets.cpu().numpy(), loss)
        return part

    def _class_weights(self) -> torch.Tensor | None:
        wanted, counts = self.config.training.class_weights, np.array(self.statistics.class_counts)
        if isinstance(wanted, list):
            return torch.tensor(wanted, device=self.network.device)
        if wanted is None or len(counts) != self.classes:
            return None
        balanced = counts.sum() / self.classes / np.maximum(counts, 1)
        return torch.tensor(balanced, dtype=torch.float32, device=self.network.device)

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._on_device(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._on_device(each) for each in value]
        return (
            value if isinstance(value, str) else torch.as_tensor(value, device=self.network.device)
        )
