"""The trainer for every PyTorch model, whether shipped or a user's own."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from pydantic import JsonValue

from secagg.config.schema import SCAFFOLD, Config
from secagg.data.census import Moments, Statistics
from secagg.data.images import Indices, batch_positions
from secagg.data.poisons import Poison, Target, TrainingBatch
from secagg.data.sources import Batch, DataSource, Examples, ImageSource, TaskSource, pooled
from secagg.errors import ConfigError, Declined
from secagg.storage.model_file import set_aside
from secagg.tensors.layout import Array, Tensors
from secagg.training import scores
from secagg.training.network import Network
from secagg.training.optimizers import PlainSGD, steered
from secagg.training.outputs import outline
from secagg.training.poisoning import poisoned, target_of
from secagg.training.scoring import Scorer
from secagg.training.task import Task, loss_value, overrides
from secagg.training.task_loading import user_traceback
from secagg.training.trainer import WEIGHTED, Trained, Trainer

_SCORING_BATCH = 1024


@dataclass(frozen=True)
class _Batches:
    """A round's batches, each read only when it is needed."""

    positions: list[Indices]
    read: Callable[[Indices], Batch]

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.read, self.positions)


class TorchTrainer(Trainer):
    """This trainer fits a `Task`'s module to a data source, by default the one the config names."""

    census: Moments | None

    def __init__(self, config: Config, task: Task, source: DataSource | None = None) -> None:
        super().__init__(config)
        self.task, self._name = task, config.task.import_string
        self._source = source = source or source_for(config, task)
        self._load = cache(source.load)
        self._targets: dict[int, Target] = {}  # a cached method would keep the network in a cycle
        task.sites, task.hidden = config.sites, config.model.hidden
        if source.inputs:
            task.inputs, task.classes = source.inputs, source.classes
            task.outputs = len(source.classes) if source.classes else 1
        self.statistics, self.classes = source.declared, len(task.classes or ())
        self.census = self._needed_census()
        # A plan from before `add_trigger` may name a backdoor of its own, and its sums must stay.
        has_known_trigger = ":" not in config.attack.name or overrides(task, "add_trigger")
        self.tallies_backdoor = config.attack.plants_backdoor and has_known_trigger
        with user_traceback(self._name):
            self.network = Network(task, config)
            self._scorer = Scorer(task)
        self.buffers = self.network.buffers
        self._whole, local = set_aside(self.network.read(copy=False)), self.network.local
        self._initial = {name: each for name, each in self._whole.items() if name not in local}
        self.initial_local = {name: each for name, each in self._whole.items() if name in local}
        self._frozen = self.network.frozen_fingerprint()
        self.warnings = [WEIGHTED] if config.training.class_weights else []

    def weight(self, site: int) -> int:
        return len(self._examples(site)[0])

    def empty_columns(self, site: int) -> Sequence[str]:
        return self._examples(site)[0].empty_columns()

    def initial_model(self) -> Tensors:
        return self._initial

    def hand_over(self) -> Tensors:
        initial = self._initial
        if not self.config.has_test_set:  # on which the coordinator runs the network itself
            del self.network, self._whole, self._initial
        return initial

    def train(
        self, model: Tensors, site: int, round_: int, poison: Poison | None = None
    ) -> Trained:
        batches = self._batches(self._examples(site)[0], site, round_, poison)
        return self._fit(model, batches, site, round_)

    def train_corrected(
        self, model: Tensors, site: int, round_: int, correction: Tensors
    ) -> Trained:
        batches = self._batches(self._examples(site)[0], site, round_)
        return self._fit(model, batches, site, round_, correction)

    def train_pooled(self, model: Tensors, sites: Sequence[int], round_: int) -> Tensors:
        examples = pooled([self._examples(site)[0] for site in sites])
        return self._fit(model, self._batches(examples, 0, round_), 0, round_)[0]

    def tally(self, what: str, model: Tensors, site: int) -> Tensors:
        training, held_out = self._examples(site)
        with user_traceback(self._name):
            if what == scores.SCORES and not self.config.has_test_set:
                # Zeros would count towards `min_sites`, and hide nothing of the others' scores.
                if not len(held_out):
                    raise Declined("it holds out no example to score")
                return self._score_sums(model, site, len(held_out))
            if self.census is None or what not in self.census.passes:
                raise Declined("the plan has no such tally")
            counts = training.class_counts(self.classes) if self.census.classes else np.zeros(0)
            columns = training.columns() if self.census.numbers else []
            return self.census.part(what, columns, counts, self.statistics)

    def predict(self, model: Tensors, batches: Iterable[Array]) -> Array:
        with user_traceback(self._name), self.network.evaluating(model):
            outputs = torch.cat([self._predictions(inputs) for inputs in batches])
        return (outputs.softmax(dim=1) if self.classes else outputs).numpy()

    def evaluate(self, model: Tensors) -> dict[str, float]:
        metrics = self._test(model, self._source.test_set) if self._source.test_set else {}
        if triggered := self._source.backdoor_test_set:
            metrics["backdoor_success"] = self._test(model, triggered)["accuracy"]
        return metrics

    def blank_scores(self) -> dict[str, Array]:
        return self._scorer.blank(backdoor=self.tallies_backdoor)

    def finish_scores(self, total: Tensors) -> dict[str, float]:
        with user_traceback(self._name):
            return self._scorer.finish(total, self.statistics)

    def rehearse(self, site: int) -> Collection[str]:
        statistics, (training, held_out) = self.statistics, self._examples(site)
        lends, self.lends = self.lends, True
        if columns := self._source.unscaled_columns:
            self.statistics = Statistics(mean=[0] * columns, scale=[1] * columns)
        try:
            batches = self._batches(training, site, 0)
            first = batches.positions[0]
            self._fit(self._initial, _Batches([first], batches.read), site, 0)
            with user_traceback(self._name), self.network.evaluating(self._whole):
                if self.tallies_backdoor:  # also where this site holds out no row
                    self._try_backdoor(training.batch(first, self.statistics), self._target(site))
                if self.config.training.class_weights == "balanced":
                    self._require_countable(batches.read(first))
            if not len(held_out):
                return ()
            count = min(len(held_out), 2)
            given = self.finish_scores(self._score_sums(self._whole, site, count))
            with user_traceback(self._name), self.network.evaluating(self._whole):
                inputs, targets = held_out.batch(np.arange(count), self.statistics)
                # So few examples may add nothing but zeros to the sums of a score that fits.
                fit = self._scorer.fitting(self.network(inputs), self.network.on_device(targets))
            found = dict.fromkeys([*given, *fit])
            if self.config.evaluation.metric:
                self.require_metric_among(self.evaluate(self._whole) or found)
            return found
        finally:
            self.statistics, self.lends = statistics, lends

    def card(self) -> dict[str, JsonValue]:
        if self.config.has_test_set:
            return {}
        card: dict[str, Any] = {
            "task": self._name,
            "hidden": self.config.model.hidden,
            "classes": None if self.task.classes is None else [str(c) for c in self.task.classes],
        }
        if self._frozen is not None:
            card["frozen"] = self._frozen
        if self.config.training.class_weights:
            card["weighted"] = True
        return card | self._source.card(self.statistics)

    def _examples(self, site: int) -> tuple[Examples, Examples]:
        """Return the site's training and held-out examples, which are read only once."""
        with user_traceback(self._name):
            if not len(self._load(site)[0]):
                raise ConfigError(f"site {site} has no example to train on")
        return self._load(site)

    def _target(self, site: int) -> Target:
        if site not in self._targets:
            with user_traceback(self._name):
                self._targets[site] = target_of(self.task, self._source, self._examples(site)[0])
        return self._targets[site]

    def _needed_census(self) -> Moments | None:
        """Check the class weights, and return what the sites must sum before training."""
        wanted, columns = self.config.training.class_weights, self._source.unscaled_columns
        if wanted and not self.classes:
            raise ConfigError("training.class_weights: the label is a number, and has no classes")
        if isinstance(wanted, list) and len(wanted) != self.classes:
            raise ConfigError(f"training.class_weights: give one for each of {self.task.classes}")
        if not columns and wanted != "balanced":
            return None
        if self.config.privacy.epsilon:
            key = "data.scaling" if columns else "training.class_weights"
            raise ConfigError(f"privacy: sums for {key} would have no noise, so declare it instead")
        return Moments(columns, self.classes if wanted == "balanced" else 0)

    def _predictions(self, inputs: Array) -> torch.Tensor:
        """Return a batch's outputs. An own loss may train others, whose meaning is unknown."""
        outputs, rows = self.network(inputs), len(inputs)
        if isinstance(outputs, torch.Tensor) and (
            outputs.shape == (rows, self.classes) if self.classes else outputs.numel() == rows
        ):
            return (outputs if self.classes else outputs.reshape(rows, 1)).cpu().double()
        wanted = f"a logit for each of the {self.classes} classes"
        raise ConfigError(
            f"task.name: predictions need {wanted if self.classes else 'one number for each row'}, "
            f"and for {rows} rows the outputs are {outline(outputs)}: give those from "
            "call_model(), or load the model with safetensors"
        )

    def _require_countable(self, batch: Batch) -> None:
        if self._scorer.comparable(self.network(batch[0]), batch[1]) is None:
            raise ConfigError(
                'training.class_weights: "balanced" needs a logit for each class, and one integer '
                "label for each example, pixel or token: give a list of weights instead"
            )

    def _batches(
        self, examples: Examples, site: int, round_: int, poison: Poison | None = None
    ) -> _Batches:
        def read(rows: Indices) -> Batch:
            batch = examples.batch(rows, self.statistics)
            inputs, targets = poisoned(batch, poison, self._target(site)) if poison else batch
            return self.network.on_device(inputs), self.network.on_device(targets)

        seed = [self.seed, site, round_]
        return _Batches(list(batch_positions(self.config, len(examples), seed)), read)

    def _fit(
        self,
        model: Tensors,
        batches: _Batches,
        site: int,
        round_: int,
        correction: Tensors | None = None,
    ) -> Trained:
        """Run the task's loop on the batches, and return the new model and the mean loss."""
        config, network, task = self.config, self.network, self.task
        whole, seed = {**self.initial_local, **model}, [self.seed, site, round_]
        with user_traceback(self._name), network.training(whole, seed):
            optimizer = self._optimizer(
                config.training.rate_in(round_, config.rounds, len(batches))
            )
            task._training_weights = self._class_weights()
            shifts = [
                (parameter := network.module.get_parameter(name), torch.tensor(each).to(parameter))
                for name, each in (correction or {}).items()
            ]
            with steered(optimizer, network.parameters, config.strategy, shifts, len(batches)):
                loss = task.training_loop(network.module, batches, optimizer)
        metrics = {} if loss is None else {"train_loss": loss_value("training_loop", loss)}
        trained = network.read(copy=not self.lends)
        return {name: each for name, each in trained.items() if name in model}, metrics

    def _optimizer(self, rate: float) -> Any:
        parameters = self.network.parameters
        if own := self.task.optimizer(parameters, rate):
            if self.config.strategy.name == SCAFFOLD:
                raise ConfigError(
                    "strategy.name: SCAFFOLD is for plain SGD, and this task has an optimizer()"
                )
            return own
        if overrides(self.task, "training_step", "training_loop"):
            return torch.optim.SGD(parameters, rate)
        return PlainSGD(parameters, rate)

    def _test(self, model: Tensors, batch: Batch) -> dict[str, float]:
        with self.network.evaluating(model):
            outputs, targets = self.network(batch[0]), self.network.on_device(batch[1])
            loss = self.task.loss(outputs, targets, None).item()
        return {"accuracy": (outputs.argmax(dim=1) == targets).double().mean().item(), "loss": loss}

    def _score_sums(self, model: Tensors, site: int, count: int) -> Tensors:
        """Return the sums that the scores are made from, over the first `count` held-out rows."""
        network, examples = self.network, self._examples(site)[1]
        part = self.blank_scores()
        size = self.config.training.batch_size if self._name else _SCORING_BATCH
        with user_traceback(self._name), network.evaluating(model):
            for rows in np.array_split(np.arange(count), math.ceil(count / size)):
                inputs, targets = examples.batch(rows, self.statistics)
                self._scorer.add(part, len(rows), network(inputs), network.on_device(targets))
                if self.tallies_backdoor:
                    batch = examples.batch(rows, self.statistics)  # the model may alter its inputs
                    part["backdoor"] += self._try_backdoor(batch, self._target(site))
        return part

    def _try_backdoor(self, batch: Batch, target: Target) -> tuple[int, int]:
        """Return how many rows lack the backdoor's label, and how many the trigger gives it."""
        inputs, _ = poisoned(batch, partial(TrainingBatch.with_backdoor, share=1), target)
        found = self._scorer.comparable(self.network(inputs), self.network.on_device(batch[1]))
        if found is None:
            return 0, 0
        outputs, labels = found
        predicted = outputs.argmax(axis=1) if self.classes else outputs
        tried = ~target.labels.is_planted(labels)
        return int(tried.sum()), int(target.labels.is_planted(predicted)[tried].sum())

    def _class_weights(self) -> torch.Tensor | None:
        wanted, counts = self.config.training.class_weights, np.array(self.statistics.class_counts)
        if isinstance(wanted, list):
            return torch.tensor(wanted, device=self.network.device)
        if wanted is None or len(counts) != self.classes:
            return None
        balanced = counts.sum() / self.classes / np.maximum(counts, 1)
        return torch.tensor(balanced, dtype=torch.float32, device=self.network.device)


def source_for(config: Config, task: Task) -> DataSource:
    if overrides(task, "data"):
        return TaskSource(lambda site: task.data(site, config.data.path_at(site)))
    if config.data.name == "table":
        from secagg.data.table_source import TableSource  # pandas is slow to import

        return TableSource(config)
    return ImageSource(config)
