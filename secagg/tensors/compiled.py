"""The compiled kernels, or None where no C compiler built them. NumPy gives the same results."""

from importlib import import_module
from typing import Any

try:
    kernels: Any = import_module("secagg.tensors._kernels")
except ImportError:
    kernels = None
