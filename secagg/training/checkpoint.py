"""What an unfinished run keeps in its state folder, so that it can go on after a crash."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from secagg.audit.records import AUDIT_LOG
from secagg.crypto.hashing import digest
from secagg.errors import ConfigError
from secagg.federation.disk_store import write_private
from secagg.federation.folder import open_role, read_file
from secagg.federation.model_file import MODEL, model_bytes, sha256
from secagg.protocol.coordinator.directory import Directory, start_run
from secagg.protocol.plan import COORDINATOR
from secagg.tensors.layout import Array, Tensors
from secagg.training.config import Config
from secagg.training.results import SUMMARY, RoundReport

STATE = "secagg-state"  # it is erased at the end, so its name must not be one of the user's
_CONFIG = "config.json"
_RUN = "run-id"
_CHECKPOINT = "checkpoint.safetensors"
_MAY_CHANGE: dict[str, Any] = {"engine": True, "aggregation": {"timeout"}}


class _Header(BaseModel):
    format: Literal[1] = 1
    order: list[str]  # safetensors does not keep it, and the sites sign for it
    rounds: list[RoundReport]
    protocol_round: int
    lengths: dict[str, int]


@dataclass(frozen=True)
class Checkpoint:
    model: Tensors
    rounds: list[RoundReport]
    protocol_round: int  # which runs ahead when a round is repeated
    lengths: dict[str, int]  # of the files that each round adds to

    def write(self, state: Path) -> None:
        header = _Header(
            order=list(self.model),
            rounds=self.rounds,
            protocol_round=self.protocol_round,
            lengths=self.lengths,
        ).model_dump_json()
        arrays = {name: np.asarray(values, order="C") for name, values in self.model.items()}
        metadata = {"secagg": header, "digest": digest("checkpoint", header).hex()}
        write_private(state / _CHECKPOINT, save(arrays, metadata))


def read_checkpoint(state: Path) -> Checkpoint | None:
    path = state / _CHECKPOINT
    if not path.exists():
        return None
    damaged = ConfigError(
        f"{path} is damaged, so this run cannot go on: start again with a new --out"
    )
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            if digest("checkpoint", metadata["secagg"]).hex() != metadata["digest"]:
                raise damaged
            header = _Header.model_validate_json(metadata["secagg"])
            model: dict[str, Array] = {name: file.get_tensor(name) for name in header.order}
    except (SafetensorError, ValidationError, KeyError, TypeError):
        raise damaged from None
    if sha256(model_bytes(model)) != header.rounds[-1].model_sha256:
        raise damaged
    return Checkpoint(model, header.rounds, header.protocol_round, header.lengths)


def federation_in(state: Path) -> Path:
    return state / "federation"


def has_begun(state: Path) -> bool:
    return (state / _CONFIG).exists()


def require_no_results(out: Path) -> None:
    if taken := [name for name in (SUMMARY, MODEL, AUDIT_LOG) if (out / name).exists()]:
        raise ConfigError(f"{out} already holds a {taken[0]}: choose another folder with --out")


def run_in(state: Path) -> bytes:
    """The protocol's id for this run."""
    return read_file(state / _RUN) if (state / _RUN).exists() else b""


def begin(state: Path, config: Config, coordinator: Path) -> None:
    _, party, store = open_role(coordinator, COORDINATOR)
    write_private(state / _RUN, start_run(party, store))
    write_private(state / _CONFIG, config.model_dump_json(indent=2).encode())


def require_same_run(state: Path, coordinator: Path) -> None:
    _, party, store = open_role(coordinator, COORDINATOR)
    directory = Directory.read(store)
    if (directory.run, directory.plan) != (run_in(state), party.plan_digest):
        raise ConfigError(
            f"the coordinator has begun another run or taken another plan since the run in "
            f"{state.parent}, so that one cannot go on: start again with a new --out"
        )


def require_same_config(state: Path, config: Config) -> None:
    try:
        first = Config.model_validate_json(read_file(state / _CONFIG))
    except ValidationError:
        raise ConfigError(f"{state / _CONFIG} is damaged, so this run cannot go on") from None
    before, now = (each.model_dump(exclude=_MAY_CHANGE) for each in (first, config))
    if changed := [key for key in now if now[key] != before[key]]:
        key = changed[0]
        raise ConfigError(
            f"{key}: this run began with {before[key]}, and cannot go on with {now[key]}"
        )
