"""A caller's update (a tensor, or a list or mapping of them) as NumPy arrays, and back."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from secagg.errors import UpdateError
from secagg.tensors.layout import Array, Tensors, kind_of

_ONLY = "update"  # the name of an update that is a single tensor


def to_tensors(update: object) -> dict[str, Array]:
    tensors = named(update)
    if not all(isinstance(name, str) for name in tensors):
        raise UpdateError("its update has a tensor whose name is not a string")
    return {name: _to_array(name, value) for name, value in tensors.items()}


def named(update: object) -> Mapping[str, Any]:
    """Return an update's tensors as they are, by name. In a list, a position is the name."""
    if isinstance(update, list | tuple):
        return {str(position): value for position, value in enumerate(update)}
    return update if isinstance(update, Mapping) else {_ONLY: update}


def shaped_like(template: Any, mean: Tensors) -> Any:
    means = {name: cast_like(mean[name], value) for name, value in named(template).items()}
    if isinstance(template, list | tuple):
        return list(means.values())
    return means if isinstance(template, Mapping) else means[_ONLY]


def type_names(update: Any) -> tuple[str, ...]:
    return tuple(sorted(str(value.dtype) for value in named(update).values()))


def _is_torch(value: object) -> bool:
    # Whoever holds a tensor has imported torch, and nobody else should have to.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _to_array(name: str, value: Any) -> Array:
    if _is_torch(value):
        value = _from_torch(name, value)
    if not isinstance(value, np.ndarray | np.generic):
        raise UpdateError(f"{name!r} is of type {type(value).__name__}, not an array or a tensor")
    array = np.asarray(value, np.float32 if value.dtype.name == "bfloat16" else None)
    kind_of(name, array.dtype)
    return array


def _from_torch(name: str, tensor: Any) -> Any:
    if sys.modules["torch"].nn.parameter.is_lazy(tensor):
        raise UpdateError(f"tensor {name!r} is lazy, and has no values until its module has run")
    if tensor.is_quantized:
        raise UpdateError(f"tensor {name!r} is quantised: dequantize() it, or leave it out")
    try:
        dense = tensor.detach().cpu().to_dense()
        narrow = dense.is_floating_point() and dense.element_size() < 4
        # NumPy has float16, and whoever keeps a model finite must know that its range is small.
        widened = narrow and dense.dtype != sys.modules["torch"].float16
        return (dense.float() if widened else dense).numpy(force=True)
    except (TypeError, RuntimeError):  # NumPy lacks its type, or its device holds no values
        raise UpdateError(
            f"tensor {name!r} of type {tensor.dtype} on {tensor.device} cannot be averaged"
        ) from None


def cast_like(mean: Array, like: Any) -> Any:
    """Return `mean` in the type of `like`. An integer is rounded.

    An integer or a float16 is held within its range, which a site with a wider type can exceed.
    """
    if _is_torch(like):
        if not like.is_floating_point() or like.dtype == sys.modules["torch"].float16:
            mean = cast_like(mean, _to_array(_ONLY, like))
        return sys.modules["torch"].from_numpy(mean).to(like.device, like.dtype)
    if like.dtype.kind in "iub":
        mean = np.rint(mean)
    if like.dtype.kind in "iu":
        limits = np.iinfo(like.dtype)
        mean = np.clip(mean, limits.min, np.nextafter(limits.max + 1.0, 0))
    if like.dtype == np.float16:
        mean = np.clip(mean, np.finfo(np.float16).min, np.finfo(np.float16).max)
    return np.asarray(mean, like.dtype)
