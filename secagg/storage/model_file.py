"""A model as a file."""

import json
import mmap
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import hashes
from safetensors import SafetensorError, safe_open

from secagg.crypto.hashing import Bytes
from secagg.errors import ConfigError
from secagg.protocol.derivations import model_digest
from secagg.storage.disk import write_public
from secagg.storage.tensor_file import file_pieces, tensors_in
from secagg.tensors import pages
from secagg.tensors.layout import Array, Tensors, bytes_in
from secagg.validation import reading_file

MODEL = "model.safetensors"
BEST = "best.safetensors"
RESOLVED = "resolved.toml"  # the config of the run, beside its model
LOCAL = "local.safetensors"  # the tensors that one site keeps to itself

_CARD = "secagg"  # one key, since safetensors writes several in no fixed order


def model_pieces(model: Tensors, card: Mapping[str, Any] | None = None) -> list[Bytes]:
    """Return the model's file in pieces, which share the tensors' memory."""
    return file_pieces(model, {_CARD: json.dumps({"format": 1, **(card or {})})})


def model_bytes(model: Tensors, card: Mapping[str, Any] | None = None) -> bytes:
    return b"".join(model_pieces(model, card))


def set_aside(model: Tensors) -> Tensors:
    """Return a copy of a model. A large one is mapped from a temporary file, if it can be."""
    if bytes_in(model) >= pages.LARGE_BYTES:
        with suppress(OSError, ValueError), tempfile.TemporaryFile() as file:
            file.writelines(model_pieces(model))
            file.flush()
            mapped = tensors_in(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
            return {name: mapped[name] for name in model}
    return {name: values.copy("K") for name, values in model.items()}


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


def holds(data: Bytes, model: bytes) -> bool:
    """Whether a file's tensors have that digest."""
    try:
        return model_digest(tensors_in(data)) == model
    except (SafetensorError, KeyError):
        return False


def sha256(*pieces: Bytes) -> str:
    state = hashes.Hash(hashes.SHA256())
    for piece in pieces:
        state.update(piece)
    return state.finalize().hex()


def file_sha256(path: Path) -> str:
    state = hashes.Hash(hashes.SHA256())
    with reading_file(path), path.open("rb") as file:
        while piece := file.read(2**20):
            state.update(piece)
    return state.finalize().hex()


def write_model(out: Path, *pieces: Bytes) -> None:
    write_public(out / MODEL, *pieces)
