"""A model as a file."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save

from secagg.crypto import hashing
from secagg.federation.disk_store import write_public
from secagg.tensors.layout import Tensors

MODEL = "model.safetensors"


def model_bytes(model: Tensors) -> bytes:
    arrays = {name: np.asarray(values, order="C") for name, values in model.items()}
    return save(arrays, metadata={"secagg_format": "1"})


def sha256(data: bytes) -> str:
    return hashing.sha256(data).hex()


def write_model(out: Path, data: bytes) -> None:
    write_public(out / MODEL, data)
