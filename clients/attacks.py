"""Simulated attackers. They change what a site trained, and then follow the protocol."""

from collections.abc import Callable
from functools import partial

from secagg.errors import ConfigError
from secagg.tensors.layout import Tensors
from secagg.training.config import Attack


def scale(model: Tensors, trained: Tensors, factor: float) -> Tensors:
    return {name: model[name] + factor * (trained[name] - model[name]) for name in model}


def load_attack(attack: Attack) -> Callable[[Tensors, Tensors], Tensors]:
    if attack.name != "scale":
        raise ConfigError(f"attack.name: there is no attack named {attack.name!r}; choose scale")
    if unknown := sorted(attack.options.keys() - {"factor"}):
        raise ConfigError(f"attack.options.{unknown[0]}: unknown key")
    factor = attack.options.get("factor", -10)
    if isinstance(factor, str | bool):
        raise ConfigError("attack.options.factor: must be a number")
    return partial(scale, factor=factor)
