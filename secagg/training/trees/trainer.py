"""The trainer for boosted trees."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import JsonValue

from secagg.config.model import TREE_PASSES, TREES, Trees
from secagg.config.schema import Config
from secagg.data.census import Bins, Statistics
from secagg.data.poisons import ClassLabels, NumberLabels, Poison, Target, TrainingBatch
from secagg.data.quantiles import Quantiles, binned
from secagg.data.table_source import Rows, table_card
from secagg.errors import ConfigError, Declined, PeerError
from secagg.filters.histograms import COUNTS, HESSIANS
from secagg.protocol.plan import COORDINATOR
from secagg.tensors.layout import Array, Tensors
from secagg.training import scores
from secagg.training.poisoning import poisoned
from secagg.training.table_trainer import TableTrainer
from secagg.training.trainer import Trained
from secagg.training.trees.forest import Forest
from secagg.training.trees.growth import Growth
from secagg.training.trees.histograms import Histograms

MAX_VALUES = 2**24  # in a site's sums for one round
_SHARES = (0.05, 0.5, 0.95)
_NORMAL_RANGE = 3.29  # standard deviations between the first and the last of those
_TRIGGER = (1e30, -1e30, 1e30)


@dataclass
class _Sample:
    """Some rows in bins, with the outputs of the forest that they last met."""

    binned: Array
    labels: Array  # a number is standardised
    forest: Forest
    outputs: Array

    def under(self, forest: Forest) -> Array:
        """Return the forest's outputs. Usually only its last tree is new."""
        known = len(self.forest) if forest.begins_with(self.forest) else 0
        self.outputs = forest.add_outputs(self.outputs * bool(known), self.binned, known)
        self.forest = forest
        return self.outputs


class _WithLabelScale(Quantiles):
    """A label that is a number is standardised, so that its gradients are of a usual size."""

    def after(self, what: str, total: Tensors, known: Statistics) -> Statistics:
        found = super().after(what, total, known)
        low, middle, high = (found.quantiles or [[]])[-1] or (0.0, 0.0, 0.0)
        scale = (high - low) / _NORMAL_RANGE or abs(middle) or 1.0
        return found.model_copy(update={"mean": [middle], "scale": [scale]})


class TreeTrainer(TableTrainer):
    """This trainer gives a site's histograms for a round, and grows the forest from their sum."""

    buffers = (COUNTS, HESSIANS)  # of the sums: an attack on the gradients leaves them true

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.settings = settings = config.trees or Trees()
        self.census = (Quantiles if self.classes else _WithLabelScale)(
            numbers=len(self.numbers),
            categories=list(map(len, self.categories.values())),
            classes=0,
            shares=_SHARES,
            bins=settings.bins,
            least=min(settings.min_rows, 5),
            most_passes=TREE_PASSES,
        )
        self.tallies_backdoor = config.attack.plants_backdoor
        self._ordered = len(self.schema.numbers)  # the features after these are categories
        self._sizes = [settings.bins] * self._ordered + [*map(len, self.schema.categories.values())]
        self._outputs = self.classes if self.classes > 2 else 1
        self._require_room()
        rate = settings.rate(config.rounds)
        self._growth = Growth(settings, rate, self._ordered, self.classes, config.seed)
        self._empty = partial(Forest.empty, settings.depth, self._outputs, max(self._sizes) + 1)
        self._prepared: tuple[Statistics, Histograms] | None = None
        self._samples: dict[tuple[int, int], _Sample] = {}

    @property
    def bins(self) -> list[Bins]:
        """Those of the features."""
        return [own for at, own in enumerate(self.statistics.bins) if at != self.label_place]

    @property
    def float_buffers(self) -> list[str]:
        return []

    def initial_model(self) -> Tensors:
        return vars(self._empty())

    def origin(self, model: Tensors) -> Tensors:
        return self._histograms().blank(classes=bool(self.classes))

    def accept(self, model: Tensors, statistics: Statistics) -> None:
        if not self._is_forest(model) or len(model["value"]) > self.config.rounds:
            raise PeerError(COORDINATOR, "sent another model than the one in the plan")
        self._take_up(statistics)

    def restore(self, model: Tensors, scaling: Statistics, cuts: list[list[float]]) -> None:
        """Take up what a model's card says, or raise a ValueError if that does not fit."""
        bins = [Bins(cuts=own) for own in cuts]
        self.statistics = scaling.model_copy(update={"bins": bins})
        sizes = zip(self.bins, self._sizes, strict=True)
        if not self._is_forest(model) or any(len(own.cuts) >= most for own, most in sizes):
            raise ValueError("its trees are not those that it describes")

    def _is_forest(self, model: Tensors) -> bool:
        """Return whether the tensors are trees of this shape, on these features."""
        empty = self._empty()
        return model.keys() == vars(empty).keys() and Forest.of(model).is_like(
            empty, len(self._sizes)
        )

    def train(
        self, model: Tensors, site: int, round_: int, poison: Poison | None = None
    ) -> Trained:
        sample = self._poisoned(self.rows(site), poison) if poison else self._sample(site, 0)
        histograms, forest = self._histograms(), Forest.of(model)
        outputs = sample.under(forest)
        if self.classes:
            chances = self._chances(outputs).T[-self._outputs :]
            truth = sample.labels == np.arange(self.classes)[-self._outputs :, None]
            gradient, hessian = chances - truth, chances * (1 - chances)
        else:
            gradient, hessian = outputs - sample.labels, None
        loss = self._loss(outputs, sample.labels) / len(sample.labels)
        return histograms.of_site(forest, sample.binned, gradient, hessian), {"train_loss": loss}

    def advanced(self, model: Tensors, total: Tensors) -> Tensors:
        return vars(self._growth.grown(Forest.of(model), self._histograms().opened(total)))

    def train_pooled(self, model: Tensors, sites: Sequence[int], round_: int) -> Tensors:
        parts = [(self.train(model, site, round_)[0], self.weight(site)) for site in sites]
        total = {name: sum(rows * own[name] for own, rows in parts) for name in parts[0][0]}
        return self.advanced(model, {name: np.asarray(each) for name, each in total.items()})

    def tally(self, what: str, model: Tensors, site: int) -> Tensors:
        if what != scores.SCORES:
            return super().tally(what, model, site)
        if not len(held_out := self._rows(site)[1]):
            raise Declined("it holds out no example to score")
        part, forest, sample = dict(self.blank_scores()), Forest.of(model), self._sample(site, 1)
        outputs = sample.under(forest)
        part["rows"] += len(held_out)
        part["loss"] += self._loss(outputs, sample.labels)
        scores.add(part, self._logits(outputs) if self.classes else outputs[0], sample.labels)
        if self.tallies_backdoor:
            marked = self._poisoned(held_out, partial(TrainingBatch.with_backdoor, share=1))
            outputs, kind = marked.under(forest), self._target().labels
            predicted = self._logits(outputs).argmax(axis=1) if self.classes else outputs[0]
            tried = ~kind.is_planted(sample.labels)
            part["backdoor"] += tried.sum(), kind.is_planted(predicted)[tried].sum()
        return part

    def predict(self, model: Tensors, batches: Iterable[Array]) -> Array:
        forest = Forest.of(model)
        outputs = np.hstack([self._of(each, np.zeros(0)).under(forest) for each in batches])
        return self._chances(outputs) if self.classes else outputs.T

    def rehearse(self, site: int) -> Collection[str]:
        if not len(self._rows(site)[1]):
            return ()
        names = scores.from_total({name: each + 1 for name, each in self.blank_scores().items()})
        self.require_metric_among(names)
        return names

    def card(self) -> dict[str, JsonValue]:
        card: dict[str, Any] = {
            "kind": TREES,
            "trees": self.settings.model_dump(),
            "classes": self.schema.classes,
            "cuts": [own.cuts for own in self.statistics.bins],
        }
        return card | table_card(self.config.data, self.statistics)

    def _require_room(self) -> None:
        values = 3 * self._outputs * (2**self.settings.depth - 1) * (1 + sum(self._sizes))
        if values > MAX_VALUES:
            raise ConfigError(
                f"trees: with {len(self._sizes):,} columns, a site would send up to {values:,} "
                f"numbers in each round, and the limit is {MAX_VALUES:,}: lower trees.depth or "
                "trees.bins, or leave columns out with data.drop"
            )

    def _histograms(self) -> Histograms:
        """Return the layout for the present statistics. Other ones put the rows in other bins."""
        if self._prepared is None or self._prepared[0] != self.statistics:
            self._require_census()
            layout = Histograms(self.bins, self._ordered, self.settings.depth, self._outputs)
            self._prepared, self._samples = (self.statistics, layout), {}
        return self._prepared[1]

    def _require_census(self) -> None:
        known = self.statistics
        scaled = len(known.mean) == len(known.scale) == 1 and 0 < known.scale[0] < math.inf
        if self.census.next_pass(known) or not (self.classes or scaled):
            raise PeerError(COORDINATOR, "asked for trees before the census was done")

    def _sample(self, site: int, part: int) -> _Sample:
        """Return the site's rows for training (0), or those that it holds out (1)."""
        self._histograms()
        if (site, part) not in self._samples:
            self._samples[site, part] = self._of(*self._batch(self._rows(site)[part]))
        return self._samples[site, part]

    def _poisoned(self, rows: Rows, poison: Poison) -> _Sample:
        # A poison may take the first part of a batch, so that must be a fair part of the rows.
        order = np.random.default_rng(self.config.seed).permutation(len(rows))
        inputs, labels = poisoned(
            self._batch(replace(rows, rows=rows.rows[order])), poison, self._target()
        )
        return self._of(inputs[order.argsort()], labels[order.argsort()])

    def _batch(self, rows: Rows) -> tuple[Array, Array]:
        labels, known = rows.labels(), self.statistics
        standard = labels if self.classes else (labels - known.mean[0]) / known.scale[0]
        return self.inputs_of(rows.table, rows.rows), standard

    def _of(self, inputs: Array, labels: Array) -> _Sample:
        places = binned(inputs.T, self.bins, self._ordered)
        return _Sample(places, labels, self._empty(), np.zeros((self._outputs, len(inputs))))

    def _target(self) -> Target:
        def trigger(inputs: Array) -> Array:
            marks = _TRIGGER[: self._ordered] or [size - 1 for size in self._sizes[:3]]
            return np.hstack([np.tile(marks, (len(inputs), 1)), inputs[:, len(marks) :]])

        return Target(ClassLabels(self.classes) if self.classes else NumberLabels(), trigger)

    def _logits(self, outputs: Array) -> Array:
        """Return a row for each example. Of two classes, only the second has trees."""
        return (np.vstack([0 * outputs, outputs]) if self.classes == 2 else outputs).T

    def _chances(self, outputs: Array) -> Array:
        logits = self._logits(outputs)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    def _loss(self, outputs: Array, labels: Array) -> float:
        """Return the sum over the rows of the loss that a network would report."""
        if not self.classes:
            return float(np.square(outputs - labels).sum())
        chances = np.take_along_axis(self._chances(outputs), labels[:, None], axis=1)
        return float(-np.log(chances.clip(1e-300)).sum())
