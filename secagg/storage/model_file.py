"""A model as a file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from secagg.crypto import hashing
from secagg.errors import ConfigError
from secagg.protocol.derivations import model_digest
from secagg.storage.disk import write_public
from secagg.tensors.layout import Array, Tensors
from secagg.validation import reading_file

MODEL = "model.safetensors"
BEST = "best.safetensors"
RESOLVED = "resolved.toml"  # the config of the run, beside its model
LOCAL = "local.safetensors"  # the tensors that one site keeps to itself

_CARD = "secagg"  # one key, since safetensors writes several in no fixed order


def model_bytes(model: Tensors, card: Mapping[str, Any] | None = None) -> bytes:
    arrays = {name: np.asarray(values, order="C") for name, values in model.items()}
    return save(arrays, metadata={_CARD: json.dumps({"format": 1, **(card or {})})})


def read_model(path: Path) -> tuple[dict[str, Array], dict[str, Any]]:
    try:
        with safe_open(path, "numpy") as file:
            card = json.loads(file.metadata()[_CARD])
            if card["format"] != 1:
                raise ConfigError(f"{path} is in a format that this release does not read")
            return {name: file.get_tensor(name) for name in file.offset_keys()}, card
    except OSError:
        raise ConfigError(f"cannot read {path}") from None
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise ConfigError(f"{path} is damaged, or is not a model that secagg wrote") from None


def holds(data: bytes, model: bytes) -> bool:
    """Whether a file's tensors have that digest."""
    try:
        return model_digest(load(data)) == model
    except (SafetensorError, KeyError):
        return False


def sha256(data: bytes) -> str:
    return hashing.sha256(data).hex()


def file_sha256(path: Path) -> str:
    state = hashes.Hash(hashes.SHA256())
    with reading_file(path), path.open("rb") as file:
        while piece := file.read(2**20):
            state.update(piece)
    return state.finalize().hex()


def write_model(out: Path, data: bytes) -> None:
    write_public(out / MODEL, data)
