"""What a run writes: model.safetensors and summary.json, each replaced whole after every round."""

import os
from pathlib import Path
from typing import Literal

import numpy as np
from cryptography.hazmat.primitives import hashes
from pydantic import BaseModel, ValidationError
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

    @classmethod
    def find(cls, out: Path) -> "Summary | None":
        try:
            return cls.model_validate_json((out / SUMMARY).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, out: Path) -> None:
        _replace(out / SUMMARY, f"{self.model_dump_json(indent=2)}\n".encode())


def model_bytes(model: Tensors) -> bytes:
    arrays = {name: np.asarray(values, order="C") for name, values in model.items()}
    return save(arrays, metadata={"secagg_format": "1"})


def sha256(data: bytes) -> str:
    state = hashes.Hash(hashes.SHA256())
    state.update(data)
    return state.finalize().hex()


def write_model(out: Path, data: bytes) -> None:
    _replace(out / MODEL, data)


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
