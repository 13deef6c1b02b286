"""The interface between a run and one kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence

from pydantic import JsonValue

from secagg.config.schema import Config
from secagg.data.census import Census, Statistics
from secagg.data.poisons import Poison
from secagg.tensors.layout import Array, Tensors

Trained = tuple[Tensors, dict[str, float]]  # a site's new model, and its training metrics


class Trainer(ABC):
    """A trainer trains and scores one kind of model, which it exchanges as named NumPy arrays.

    It loads a site's data only when asked about that site, so a coordinator needs none.
    """

    buffers: Collection[str] = ()  # tensors that no optimiser should step
    census: Census | None = None  # the statistics to sum over the sites before training
    classes: int = 0  # none for a regression
    tallies_backdoor: bool = False  # whether the sites' scores say how often a backdoor works

    def __init__(self, config: Config) -> None:
        self.config = config
        self.statistics = Statistics()

    @property
    def weights(self) -> list[int]:
        """Every site's number of training examples."""
        return [self.weight(site) for site in range(self.config.sites)]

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
        """Return the model that the first round starts from, which is the same for every party."""

    @abstractmethod
    def train(
        self, model: Tensors, site: int, round_: int, poison: Poison | None = None
    ) -> Trained:
        """Train on the site's data for one round, and return the new model and its metrics.

        The same arguments must give the same result. An attacker passes `poison`, to be applied to
        each batch: raise an UpdateError if that cannot be done.
        """

    @abstractmethod
    def train_pooled(self, model: Tensors, sites: Sequence[int], round_: int) -> Tensors:
        """Return the model after one round on those sites' data, as if one place held it all."""

    @abstractmethod
    def tally(self, what: str, model: Tensors, site: int) -> Tensors:
        """Return the site's part of a secure sum: `scores.SCORES`, or a pass of the census."""

    @abstractmethod
    def predict(self, model: Tensors, batches: Iterable[Array]) -> Array:
        """Return a row for each input: each class's probability, or the predicted number."""

    def evaluate(self, model: Tensors) -> dict[str, float]:
        """Return the model's metrics on the central test set, if `config.has_test_set`."""
        return {}

    def rehearse(self, site: int) -> None:
        """Try the site's data before a run, so that an error shows on the user's own machine."""
        self.weight(site)

    def card(self) -> dict[str, JsonValue]:
        """Return the model card: what someone needs to know to use the model's file.

        `secagg predict` reads its keys `task`, `hidden`, `classes` and `table`.
        """
        return {}
