"""What a run needs of a model and its data, and which implementation a config asks for."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from pydantic import JsonValue

from secagg.config.schema import Config
from secagg.data.census import Census, Statistics
from secagg.errors import Declined
from secagg.tensors.layout import Tensors


class Trainer(ABC):
    """It loads a site's data only when asked about that site, so a coordinator needs none."""

    buffers: Collection[str] = ()  # tensors that no optimiser should step
    census: Census | None = None  # what to count before training
    classes: int = 0  # none for a regression

    def __init__(self, config: Config) -> None:
        self.config = config
        self.statistics = Statistics()
        self.proximal_mu = config.strategy.arguments.get("proximal_mu", 0.0)

    @property
    def weights(self) -> list[int]:
        return [self.weight(site) for site in range(self.config.sites)]

    @abstractmethod
    def weight(self, site: int) -> int:
        """How many examples it trains on."""

    @abstractmethod
    def initial_model(self) -> Tensors: ...

    @abstractmethod
    def train(self, model: Tensors, site: int, round_: int) -> tuple[Tensors, dict[str, float]]:
        """The site's new model, and its training metrics."""

    @abstractmethod
    def train_pooled(self, model: Tensors, sites: Sequence[int], round_: int) -> Tensors:
        """As if one place held those sites' data."""

    def evaluate(self, model: Tensors) -> dict[str, float]:
        """On a central test set, if `config.has_test_set`."""
        return {}

    def tally(self, what: str, model: Tensors, site: int) -> Tensors:
        """A site's part of a pass of the census, or of the scores."""
        raise Declined("the plan has no such tally")

    def rehearse(self, site: int) -> None:
        """Fail now, and on the user's own machine, if training would."""
        self.weight(site)

    def card(self) -> dict[str, JsonValue]:
        """What someone needs to know to use the model."""
        return {}
