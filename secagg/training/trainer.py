"""The interface between a run and one kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from pydantic import JsonValue

from secagg.config.data import schema_of
from secagg.config.schema import Config
from secagg.data.census import Census, Statistics
from secagg.data.comparison import Difference
from secagg.data.poisons import Poison
from secagg.errors import ConfigError, PeerError, printable
from secagg.protocol.plan import COORDINATOR
from secagg.tensors.layout import Array, Tensors
from secagg.training import scores

if TYPE_CHECKING:
    from secagg.data.tables.reader import Table

Trained = tuple[Tensors, dict[str, float]]  # a site's new model, and its training metrics

WEIGHTED = (
    "training.class_weights makes a class with more weight seem more likely than it is, so the "
    "model's probabilities are not risks: for risks, train without it and choose a threshold"
)


class Trainer(ABC):
    """A trainer trains and scores one kind of model, which it exchanges as named NumPy arrays.

    It loads a site's data only when asked about that site, so a coordinator needs none. The model
    that it is given to score or to predict with must include a site's local tensors.
    """

    buffers: Collection[str] = ()  # tensors that no optimiser should step
    census: Census | None = None  # the statistics to sum over the sites before training
    classes: int = 0  # none for a regression
    initial_local: Tensors = {}  # the tensors that stay at a site, as they begin
    warnings: Sequence[str] = ()  # about the config, for the first round's report
    tallies_backdoor: bool = False  # whether the sites' scores say how often a backdoor works
    lends: bool = False  # if set, what `train` returns need last only until the next call

    def __init__(self, config: Config) -> None:
        self.config = config
        self.seed = config.seed  # of training's own randomness; a deployed site draws a secret one
        self.statistics = Statistics()

    @property
    def weights(self) -> list[int]:
        """Every site's number of training examples."""
        return [self.weight(site) for site in range(self.config.sites)]

    @property
    def parameters(self) -> Tensors:
        """The tensors of the first model that an optimiser steps."""
        return {
            name: each for name, each in self.initial_model().items() if name not in self.buffers
        }

    @property
    def float_buffers(self) -> list[str]:
        """The names of the buffers that hold floats, which a filter judges as statistics."""
        tensors = self.initial_model().items()
        return [name for name, each in tensors if name in self.buffers and each.dtype.kind == "f"]

    @abstractmethod
    def weight(self, site: int) -> int:
        """Return the number of examples that the site trains on."""

    @abstractmethod
    def initial_model(self) -> Tensors:
        """Return the shared tensors that the first round starts from, the same for every party."""

    def hand_over(self) -> Tensors:
        """Give the coordinator the initial model. The trainer may forget it, and how to train."""
        return self.initial_model()

    def origin(self, model: Tensors) -> Tensors:
        """Return what the result of `train` is measured from, and so what that must look like."""
        return model

    def accept(self, model: Tensors, statistics: Statistics) -> None:
        """At a site, check the model that the coordinator sent, and take up its statistics."""
        # The sketch of a far smaller model would give away the whole update.
        if shapes_of(model) != shapes_of(self.initial_model()):
            raise PeerError(COORDINATOR, "sent another model than the one in the plan")
        declared = self.statistics.model_dump(include={"mean", "scale"})
        self.statistics = statistics.model_copy(update=declared if self.config.data.scaling else {})

    @abstractmethod
    def train(
        self, model: Tensors, site: int, round_: int, poison: Poison | None = None
    ) -> Trained:
        """Train on the site's data for one round, and return the new model and its metrics.

        The same arguments and `seed` must give the same result. An attacker passes `poison`, to be
        applied to each batch: raise an UpdateError if that cannot be done. The new model has the
        names of `model`; local tensors that this lacks begin as `initial_local`.
        """

    def train_corrected(
        self, model: Tensors, site: int, round_: int, correction: Tensors
    ) -> Trained:
        """Like `train`, by SGD with `correction` added to each step's gradient."""
        raise ConfigError("strategy.name: SCAFFOLD needs a model that is trained by SGD")

    @abstractmethod
    def train_pooled(self, model: Tensors, sites: Sequence[int], round_: int) -> Tensors:
        """Return the model after one round on those sites' data, as if one place held it all."""

    @abstractmethod
    def tally(self, what: str, model: Tensors, site: int) -> Tensors:
        """Return the site's part of a secure sum: `scores.SCORES`, or a pass of the census.

        It raises Declined if the site has no part in that sum.
        """

    @abstractmethod
    def predict(self, model: Tensors, batches: Iterable[Array]) -> Array:
        """Return a row for each input: each class's probability, or the predicted number."""

    def inputs_of(self, table: "Table", rows: Array) -> Array:
        """Return those rows of a table as a batch for `predict`."""
        from secagg.data.table_source import features  # pandas is slow to import

        return features(table, rows, schema_of(self.config.data), self.statistics)

    def evaluate(self, model: Tensors) -> dict[str, float]:
        """Return the model's metrics on the central test set, if `config.has_test_set`."""
        return {}

    def blank_scores(self) -> Tensors:
        """Return the tally of scores for no examples, which shows the tensors to expect."""
        return scores.blank(self.classes, backdoor=self.tallies_backdoor)

    def finish_scores(self, total: Tensors) -> dict[str, float]:
        """Return the scores from all sites' tally."""
        return scores.from_total(total, self.statistics)

    def rehearse(self, site: int) -> Collection[str]:
        """Try the site's data before a run, so that an error shows on the user's own machine.

        Return the names of the scores that the site can give.
        """
        self.weight(site)
        return ()

    def empty_columns(self, site: int) -> Sequence[str]:
        """Return the names of a table's features that have no value at the site."""
        return ()

    def data_warnings(self, site: int) -> list[str]:
        """Return what the site should know of its own data. That is for nobody else."""
        return [
            printable(f"the column {name!r} has no value in any row that is used")
            for name in self.empty_columns(site)
        ]

    def require_metric_among(self, names: Collection[str]) -> None:
        """Raise a ConfigError unless the score that picks the best model is one of these."""
        if (metric := self.config.evaluation.metric) and metric not in names:
            have = f"its scores are {', '.join(names)}" if names else "no site holds out an example"
            raise ConfigError(f"evaluation.best: this task has no {metric!r}: {have}")

    def rehearse_all(self) -> None:
        """Try every site whose data may differ in kind, and require the same scores of them."""
        found: dict[frozenset[str], int] = {}
        for site in range(self.config.sites if self.config.task.name else 1):
            try:
                if names := self.rehearse(site):
                    found.setdefault(frozenset(names), site)
            except ConfigError as error:
                raise ConfigError(f"at site {site}: {error}" if site else str(error)) from None
        if not found and not self.config.has_test_set:
            self.require_metric_among(())
        if len(found) > 1:
            (one, first), (other, second), *_ = found.items()
            raise ConfigError(
                f"task.name: sites {first} and {second} differ in whether they give "
                f"{', '.join(sorted(one ^ other))}: their targets must be of one kind"
            )

    def card(self) -> dict[str, JsonValue]:
        """Return the model card: what someone needs to know to use the model's file.

        `secagg predict` reads its keys `kind`, `task`, `hidden`, `classes`, `table`, `missing`,
        `frozen`, `weighted`, `trees` and `cuts`.
        """
        return {}


class SummingTrainer(Trainer):
    """A trainer whose sites send sums over their rows, and no model.

    `train` returns a site's sums divided by its weight, and `origin` gives zeros of their shapes.
    """

    @abstractmethod
    def advanced(self, model: Tensors, total: Tensors) -> Tensors:
        """Return the next model, from the accepted sites' sums."""

    def compare(self, site: int) -> Sequence[Difference]:
        """Return how each of the site's columns differs from the other sites'."""
        return ()


def shapes_of(model: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in model.items()}
