"""The compiled kernels, or None where no C compiler built them. NumPy gives the same results."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_NAME = "secagg.tensors._kernels"

kernels: Any = import_module(_NAME) if find_spec(_NAME) else None
