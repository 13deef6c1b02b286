"""The coordinator's step for trees and statistics, whose sites send sums over their rows."""

import math
from collections.abc import Mapping

from flwr.app import Message

from secagg.config.schema import Strategy
from secagg.protocol.plan import Plan
from secagg.runs.strategies import ServerStep
from secagg.tensors.layout import Tensors
from secagg.training.trainer import SummingTrainer


class SummingStep(ServerStep):
    """It asks the sites as FedAvg does, and has the trainer make the next model from their sum."""

    def __init__(self, plan: Plan, trainer: SummingTrainer) -> None:
        super().__init__(Strategy(), plan, ())
        self._trainer = trainer

    def next_model(
        self,
        number: int,
        model: Tensors,
        mean: Tensors,
        request: Message,
        weights: Mapping[str, float],
    ) -> Tensors:
        weight = math.fsum(weights.values())
        return self._trainer.advanced(model, {name: each * weight for name, each in mean.items()})
