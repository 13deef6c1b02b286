"""The compiled kernels, or None where no C compiler built them. NumPy gives the same results."""

from importlib import import_module
from typing import Any


def _built(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        return None


tensors = _built("secagg.tensors._kernels")
field = _built("secagg.crypto._field")
