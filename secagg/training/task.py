"""What a run needs of a model and its data."""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Protocol

from secagg.tensors.layout import Tensors
from secagg.training.config import Config


class Task(Protocol):
    @property
    def weights(self) -> Sequence[int]:
        """How many examples each site has."""

    def initial_model(self) -> Tensors: ...

    def train(self, model: Tensors, site: int, round_: int) -> tuple[Tensors, dict[str, float]]:
        """The site's new model, and its training metrics."""

    def evaluate(self, model: Tensors) -> dict[str, float]: ...


def load_task(config: Config) -> Task:
    task: Task = resolve_name("secagg_clients.task:Classification")(config)
    return task
