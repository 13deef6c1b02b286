"""Flower's strategies by name, with a state that a checkpoint can hold."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from secagg.config.schema import Strategy
from secagg.errors import SecAggError
from secagg.protocol.plan import WEIGHT_KEY, Plan
from secagg.protocol.restraints import held_step
from secagg.tensors.layout import Array, Tensors
from secagg.transports.flower.records import array_record

_MOMENTS = ("m_t", "v_t")


class ServerStep:
    """The coordinator's optimiser: it turns a round's mean into the next model."""

    def __init__(
        self, settings: Strategy, plan: Plan, buffers: Collection[str], state: Tensors
    ) -> None:
        # Flower would wait for ever for missing nodes. The plan says how many a round needs.
        anyone = {"min_train_nodes": 0, "min_available_nodes": 0}
        self._strategy: Any = getattr(flower, settings.name)(**anyone, **settings.arguments)
        self._plan, self._buffers = plan, buffers
        for moment in (*_MOMENTS, "momentum_vector"):
            prefix = f"{moment}/"
            kept = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
            if kept:
                setattr(self._strategy, moment, kept if moment in _MOMENTS else list(kept.values()))

    @property
    def state(self) -> dict[str, Array]:
        moments = {moment: getattr(self._strategy, moment, None) or {} for moment in _MOMENTS}
        moments["momentum_vector"] = dict(
            enumerate(getattr(self._strategy, "momentum_vector", None) or [])
        )
        return {
            f"{moment}/{name}": np.asarray(values)
            for moment, tensors in moments.items()
            for name, values in tensors.items()
        }

    def request(self, number: int, model: Tensors, config: ConfigRecord, grid: Grid) -> Message:
        """Return the message by which the strategy asks for training. It is the same for all."""
        self._strategy.current_arrays = None  # or FedAvgM would step from its own, uncast copy
        messages: Iterable[Message] = self._strategy.configure_train(
            number, array_record(model), config, grid
        )
        if (first := next(iter(messages), None)) is None:
            raise SecAggError(f"no site is connected in round {number}")
        return first

    def next_model(self, number: int, model: Tensors, mean: Tensors, request: Message) -> Tensors:
        """Return the model after the strategy's step. It takes the mean as its only reply."""
        content = RecordDict(
            {"arrays": array_record(mean), "metrics": MetricRecord({WEIGHT_KEY: 1})}
        )
        reply = Message(content, reply_to=request)
        with np.errstate(invalid="ignore"):  # a buffer may hold infinity, and its step is not used
            stepped: ArrayRecord = self._strategy.aggregate_train(number, [reply])[0]
        plan, moved = self._plan, {}
        for name, old in model.items():
            # A step with momentum could make a running variance negative.
            averaged = name in self._buffers or plan.takes_no_step(name)
            new = mean[name] if averaged else stepped[name].numpy()
            if plan.restrained:
                new = held_step(plan, name, old, new, old.dtype)
            moved[name] = cast(new, old)
        return moved


def cast(values: Array, old: Array) -> Array:
    """Return a tensor's next values, in the type of its `old` ones."""
    if old.dtype.kind == "f":
        return np.asarray(values, old.dtype)
    # A mean is a float64, in which a constant above 2**53 has lost its last digits.
    return np.where(values == old, old, np.rint(values).astype(old.dtype))
