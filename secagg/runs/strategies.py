"""Flower's strategies by name, with a state that a checkpoint can hold."""

from collections.abc import Collection
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from secagg.config.schema import Strategy
from secagg.tensors.layout import Array, Tensors
from secagg.transports.flower.records import array_record, sole_tensors

_MOMENTS = ("m_t", "v_t")


class ServerStep:
    def __init__(self, settings: Strategy, buffers: Collection[str], state: Tensors) -> None:
        # Flower would wait for ever for missing nodes. The plan says how many a round needs.
        anyone = {"min_train_nodes": 0, "min_available_nodes": 0}
        self._strategy: Any = getattr(flower, settings.name)(**anyone, **settings.arguments)
        self._buffers = buffers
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

    def messages(
        self, number: int, model: Tensors, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._strategy.current_arrays = None  # or FedAvgM would step from its own, uncast copy
        return list(self._strategy.configure_train(number, array_record(model), config, grid))

    def next_model(self, number: int, model: Tensors, replies: list[Message]) -> Tensors:
        # Every reply holds the same mean, so one stands for all.
        reply = next((reply for reply in replies if not reply.has_error()), None)
        if reply is None:
            return model
        mean = sole_tensors(reply.content)
        stepped: ArrayRecord = self._strategy.aggregate_train(number, [reply])[0]
        # A step with momentum could make a running variance negative.
        return {
            name: cast(mean[name] if name in self._buffers else stepped[name].numpy(), old.dtype)
            for name, old in model.items()
        }


def cast(values: Array, dtype: np.dtype[Any]) -> Array:
    return np.asarray(values if dtype.kind == "f" else np.rint(values), dtype)
