"""What a run writes: model.safetensors and summary.json, each replaced whole after every round."""

from pathlib import Path
from typing import Literal

import numpy as np
from cryptography.hazmat.primitives import hashes
from pydantic import BaseModel
from safetensors.numpy import save

from secagg.errors import ConfigError
from secagg.tensors.layout import Tensors

MODEL = "model.safetensors"
SUMMARY = "summary.json"


class RoundReport(BaseModel):
    round: int
    status: Literal["completed", "void"]
    failure: str | None
    accepted: list[str]
    excluded: dict[str, str]
    flagged: dict[str, str]
    warnings: list[str]
    metrics: dict[str, float]
    model_sha256: str


class Summary(BaseModel):
    format: Literal[1] = 1
    status: Literal["running", "completed", "failed", "interrupted"] = "running"
    failure: str | None = None
    model_sha256: str | None = None
    rounds: list[RoundReport] = []

    def write(self, out: Path) -> None:
        _replace(out / SUMMARY, f"{self.model_dump_json(indent=2)}\n".encode())


def claim_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {out}: {error.strerror}") from None
    if taken := [name for name in (SUMMARY, MODEL) if (out / name).exists()]:
        raise ConfigError(f"{out} already holds a {taken[0]}: choose another folder with --out")


def write_model(out: Path, model: Tensors) -> str:
    """Returns the file's SHA-256."""
    arrays = {name: np.asarray(values, order="C") for name, values in model.items()}
    data = save(arrays, metadata={"secagg_format": "1"})
    _replace(out / MODEL, data)
    sha256 = hashes.Hash(hashes.SHA256())
    sha256.update(data)
    return sha256.finalize().hex()


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
