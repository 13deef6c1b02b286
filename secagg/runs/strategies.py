"""Flower's strategies by name or import string, with a state that a checkpoint can hold."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower

from secagg.config.schema import Strategy
from secagg.errors import ConfigError, SecAggError
from secagg.protocol.plan import WEIGHT_KEY, Plan
from secagg.protocol.restraints import held_step
from secagg.tensors.conversion import to_tensors
from secagg.tensors.layout import Array, Tensors
from secagg.training.task_loading import user_traceback
from secagg.transports.flower.mean_only import MESSAGE_API
from secagg.transports.flower.records import MODEL, array_record

_MOMENTS = ("m_t", "v_t")
_OWN = "own/"  # in a checkpoint, before the names of what a strategy's `state_dict` gave


class ServerStep:
    """The coordinator's optimiser: it turns a round's mean into the next model."""

    def __init__(self, settings: Strategy, plan: Plan, buffers: Collection[str]) -> None:
        self._settings, self._plan, self._buffers = settings, plan, buffers
        self._own_code = partial(
            user_traceback, settings.name if settings.is_own else None, "strategy"
        )
        with self._own_code():
            self._strategy = _kind_of(settings)(**settings.arguments)
        try:
            MESSAGE_API.require_mean_only(self._strategy, vouched=bool(settings.mean_only))
        except ConfigError as error:
            cause = str(error).replace("pass mean_only=True", "set strategy.mean_only = true")
            raise ConfigError(f"strategy.name: {cause}") from None
        if settings.is_own:
            _require_nothing_of_sites(settings.name, self._strategy)
        # Flower would wait for ever for missing nodes. The plan says how many a round needs.
        innermost = MESSAGE_API.layers(self._strategy)[-1]
        innermost.min_train_nodes = innermost.min_available_nodes = 0
        self._weight_key = getattr(innermost, "weighted_by_key", WEIGHT_KEY)

    @property
    def state(self) -> dict[str, Array]:
        moments = {moment: getattr(self._strategy, moment, None) or {} for moment in _MOMENTS}
        moments["momentum_vector"] = dict(
            enumerate(getattr(self._strategy, "momentum_vector", None) or [])
        )
        with self._own_code():
            moments[_OWN[:-1]] = to_tensors(getattr(self._strategy, "state_dict", dict)())
        return {
            f"{moment}/{name}": np.asarray(values)
            for moment, tensors in moments.items()
            for name, values in tensors.items()
        }

    def restore(self, state: Tensors) -> None:
        """Go on from the `state` that an earlier round left."""
        for moment in (*_MOMENTS, "momentum_vector"):
            if kept := below(f"{moment}/", state):
                setattr(self._strategy, moment, kept if moment in _MOMENTS else list(kept.values()))
        if hasattr(self._strategy, "load_state_dict"):
            with self._own_code():
                self._strategy.load_state_dict(below(_OWN, state))
        elif not MESSAGE_API.aggregates_as_flower(self._strategy):
            raise ConfigError(
                f"strategy.name: {self._settings.name} has no load_state_dict, so this run cannot "
                "go on from where it was: start again with a new --out"
            )

    def request(self, number: int, model: Tensors, config: ConfigRecord, grid: Grid) -> Message:
        """Return the message by which the strategy asks for training. It is the same for all."""
        if isinstance(self._strategy, flower.FedAvgM):  # or it would step from its own, uncast copy
            self._strategy.current_arrays = None
        content = RecordDict({MODEL: array_record(model), "config": ConfigRecord(dict(config))})
        content.config_records["config"]["server-round"] = number
        with self._own_code():
            given = ArrayRecord(dict(content.array_records[MODEL]))
            asked: Iterable[Message] = self._strategy.configure_train(number, given, config, grid)
            first = next(iter(asked), None)
        if first is None:
            raise SecAggError(f"no site is connected in round {number}")
        if not self._settings.is_own:
            return first
        # The sites do as the plan that they signed says, whatever else a strategy would ask.
        if [dict(each) for each in first.content.array_records.values()] != [dict(content[MODEL])]:
            raise ConfigError(
                f"strategy.name: {self._settings.name} must send the sites the model as it is, and "
                "no other arrays: change the model in aggregate_train, or write a Flower app"
            )
        return Message(content, first.metadata.dst_node_id, MessageType.TRAIN)

    def next_model(
        self,
        number: int,
        model: Tensors,
        mean: Tensors,
        request: Message,
        weights: Mapping[str, float],
    ) -> Tensors:
        """Return the model after the strategy's step. It takes the mean as its only reply.

        `weights` are those of the accepted sites.
        """
        # These two would only copy the mean, three times.
        takes_mean = type(self._strategy) in (flower.FedAvg, flower.FedProx)
        stepped = ArrayRecord() if takes_mean else self._step(number, mean, request)
        if stepped is None:
            return model
        plan, moved = self._plan, {}
        for name, old in model.items():
            # A step with momentum could make a running variance negative.
            averaged = takes_mean or name in self._buffers or plan.takes_no_step(name)
            new = mean[name] if averaged else stepped[name].numpy()
            if plan.restrained:
                new = held_step(plan, name, old, new, old.dtype)
            moved[name] = cast(new, old)
        return moved

    def _step(self, number: int, mean: Tensors, request: Message) -> ArrayRecord | None:
        content = RecordDict(
            {MODEL: array_record(mean), "metrics": MetricRecord({self._weight_key: 1})}
        )
        reply = Message(content, reply_to=request)
        # A buffer may hold infinity, and its step is not used.
        with self._own_code(), np.errstate(invalid="ignore"):
            stepped: ArrayRecord | None = self._strategy.aggregate_train(number, [reply])[0]
            if stepped is None:
                return None
            shapes = {name: tuple(each.shape) for name, each in stepped.items()}
        if shapes != {name: each.shape for name, each in mean.items()}:
            raise ConfigError(
                f"strategy.name: {self._settings.name} must return the model's names and shapes"
            )
        return stepped


def below(prefix: str, state: Tensors) -> dict[str, Array]:
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}


def _kind_of(settings: Strategy) -> Any:
    """Return the strategy's class. In a deployment, the coordinator's policy has pinned it."""
    kind = resolve_name(settings.name) if settings.is_own else getattr(flower, settings.name)
    if not (isinstance(kind, type) and issubclass(kind, flower.Strategy)):
        raise ConfigError(
            f"strategy.name: {settings.name} is not a subclass of flwr.serverapp.strategy.Strategy"
        )
    return kind


def _require_nothing_of_sites(name: str, strategy: Any) -> None:
    """Refuse one that works through its config, which the sites never get."""
    for layer in MESSAGE_API.layers(strategy):
        if isinstance(layer, flower.DifferentialPrivacyClientSideFixedClipping):
            raise ConfigError(
                f"strategy.name: under {name} the sites would not clip their updates, so its "
                "noise would give no privacy: set privacy.epsilon instead"
            )
        if isinstance(layer, flower.FedProx):
            raise ConfigError(
                f"strategy.name: under {name} the sites would not pull towards the round's "
                'model: name "FedProx" instead'
            )


def cast(values: Array, old: Array) -> Array:
    """Return a tensor's next values, in the type of its `old` ones."""
    if old.dtype.kind == "f":
        return np.asarray(values, old.dtype)
    # A mean is a float64, in which a constant above 2**53 has lost its last digits.
    return np.where(values == old, old, np.rint(values).astype(old.dtype))
