"""A model's running statistics, such as batch norm's, and the form in which a filter judges them.

Their plain changes say little: a variance of 0.001 is ruined by a change that one of 100 would not
notice. So a site sends each change relative to the current model, and for a variance also the
logarithm of its ratio. Each tensor is divided by the root of its size, so that all layers count
alike. All of that but the logarithm is linear, so the plain mean can be had from the sum.
"""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np

from secagg.errors import UpdateError, VerificationError
from secagg.tensors.layout import OF_RECORD, Array, Layout, Specs, Tensors

MEANS, VARIANCES, COUNTERS = "*running_mean", "*running_var", "*num_batches_tracked"
_EPSILON = 1e-5  # what batch norm adds to a variance
_DEAD = 0.01  # of its layer's median variance; below that, a channel's ratios are noise
_ROUNDING = 2.0**-20  # of a variance, when a change takes nearly all of it away


def matches(name: str, patterns: Iterable[str]) -> bool:
    own = name.rpartition(OF_RECORD)[2]
    return any(fnmatchcase(name, pattern) or fnmatchcase(own, pattern) for pattern in patterns)


class RunningStatistics:
    """Turns the changes of a model's statistics into what is summed, and their mean back again.

    `model_layout` is that of the model. `layout` is that of the sum, with the logarithms added.
    With no current model to go by, changes stay plain and the logarithms are zero.
    """

    def __init__(
        self,
        specs: Specs,
        variances: tuple[str, ...],
        others: tuple[str, ...],
        by_record: bool = False,
    ) -> None:
        """`variances` and `others` are patterns of names."""
        self.model_layout = Layout(specs)
        floats = [slot for slot in self.model_layout.floats if slot.size]
        self._slots = {s.name: s for s in floats if matches(s.name, variances + others)}
        self._variances = [name for name in self._slots if matches(name, variances)]
        logs: Specs = tuple((log_name(n), self._slots[n].shape, "float64") for n in self._variances)
        if taken := [name for name, _, _ in logs if name in self.model_layout.names]:
            raise VerificationError(f"the name {taken[0]!r} is reserved: rename that tensor")
        summed = {*self._slots, *(name for name, _, _ in logs)}
        self.layout = Layout(specs + logs, summed, by_record)

    def relative(self, update: Tensors, start: Tensors | None, model: Tensors | None) -> Tensors:
        """Return what a site sends for each statistic. Its change is `update` less any `start`."""
        sent = {}
        for name, slot in self._slots.items():
            with np.errstate(invalid="ignore"):
                change = update[name].astype(np.float64) - (start[name] if start else 0)
            if model:
                change = np.where(np.isinf(model[name]), 0, change)
            ratio, share = change / self._unit(name, model), 1 / math.sqrt(slot.size)
            sent[name] = np.asarray(ratio * share)
            if name in self._variances:
                if model and (change < -(1 + _ROUNDING) * _variance(model[name])).any():
                    raise UpdateError(f"tensor {name!r} holds a negative variance")
                logs = np.log1p(ratio.clip(_ROUNDING - 1)) if model else np.zeros(slot.shape)
                sent[log_name(name)] = np.asarray(logs * share)
        return sent

    def restored(self, mean: Mapping[str, Array], model: Tensors | None) -> dict[str, Array]:
        """Return the mean change of each of the model's tensors, from the mean of what was sent."""
        change = {name: mean[name] for name in self.model_layout.names}
        for name, slot in self._slots.items():
            ratio = mean[name].astype(np.float64) * math.sqrt(slot.size)
            if model and name in self._variances:
                # True variances' arithmetic mean is never below their geometric one. So FedAvg's
                # result stands, and a lie lowers a variance only as far as the judged logs allow.
                logs = mean[log_name(name)] * math.sqrt(slot.size)
                ratio = np.maximum(ratio, np.expm1(logs.clip(max=0)))
            with np.errstate(over="ignore"):
                change[name] = np.asarray(ratio * self._unit(name, model), slot.dtype)
        return change

    def _unit(self, name: str, model: Tensors | None) -> Array | float:
        """Return what a change is measured in: for a variance itself, for a mean the deviation.

        For any other statistic it is the root mean square of its finite values.
        """
        if not model:
            return 1.0
        if name in self._variances:
            return _floored(model[name])
        partner = variance_beside(name)
        if partner in self._variances and model[partner].shape == model[name].shape:
            return np.asarray(np.sqrt(_floored(model[partner])))
        values = np.where(np.isfinite(model[name]), model[name], 0).astype(np.float64)
        largest = float(np.abs(values).max())  # a mask may hold values whose squares overflow
        return (
            largest * math.sqrt(np.square(values / largest).mean()) + _EPSILON if largest else 1.0
        )


def kept_positive(change: Array, old: Array) -> Array:
    """Return the change of a variance, such that a positive one stays positive."""
    old = _variance(old)
    # What is barely negative is rounding. What is clearly so says nothing, and the old value stays.
    floor = np.where(old + change < -16 * _ROUNDING * _floored(old), 0, (_ROUNDING - 1) * old)
    return np.asarray(np.maximum(change, floor), change.dtype)


def log_name(name: str) -> str:
    return f"log({name})"


def variance_beside(name: str) -> str:
    """Return the name of the variance that would go with a running mean."""
    return name.removesuffix("running_mean") + "running_var"


def _variance(values: Array) -> Array:
    return np.where((values > 0) & (values < np.inf), values, 0).astype(np.float64)


def _floored(values: Array) -> Array:
    variance = _variance(values)
    median = np.sort(variance, axis=None)[variance.size // 2]  # np.median takes ten times as long
    return np.asarray(variance + _EPSILON + _DEAD * median)
