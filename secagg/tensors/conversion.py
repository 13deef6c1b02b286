"""A caller's update (an array, a tensor, or a mapping of them) as NumPy arrays, and back."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from secagg.errors import UpdateError
from secagg.tensors.layout import Array, Tensors, kind_of

_ONLY = "update"  # the name of an update that is a single tensor


def to_tensors(update: object) -> dict[str, Array]:
    if not isinstance(update, Mapping):
        return {_ONLY: _to_array(_ONLY, update)}
    if not all(isinstance(name, str) for name in update):
        raise UpdateError("its update has a tensor whose name is not a string")
    return {name: _to_array(name, value) for name, value in update.items()}


def shaped_like(template: Any, mean: Tensors) -> Any:
    if isinstance(template, Mapping):
        return {name: _cast(mean[name], value) for name, value in template.items()}
    return _cast(mean[_ONLY], template)


def type_names(update: Any) -> tuple[str, ...]:
    values = update.values() if isinstance(update, Mapping) else [update]
    return tuple(sorted(str(value.dtype) for value in values))


def _is_torch(value: object) -> bool:
    # Whoever holds a tensor has imported torch, and nobody else should have to.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _to_array(name: str, value: Any) -> Array:
    if _is_torch(value):
        value = value.detach().cpu().to_dense()
        narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow else value).numpy(force=True)
    if not isinstance(value, np.ndarray | np.generic):
        raise UpdateError(f"{name!r} is of type {type(value).__name__}, not an array or a tensor")
    array = np.asarray(value, np.float32 if value.dtype.name == "bfloat16" else None)
    kind_of(name, array.dtype)
    return array


def _cast(mean: Array, like: Any) -> Any:
    if _is_torch(like):
        if not like.is_floating_point():
            mean = _cast(mean, _to_array(_ONLY, like))
        return sys.modules["torch"].from_numpy(mean).to(like.device, like.dtype)
    if like.dtype.kind in "iu":
        limits = np.iinfo(like.dtype)
        mean = np.clip(mean, limits.min, np.nextafter(limits.max + 1.0, 0))
    return np.asarray(np.rint(mean) if like.dtype.kind in "iub" else mean, like.dtype)
