"""What an unfinished run keeps in its state folder, so that it can go on after a crash."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open

from secagg.audit.records import AUDIT_LOG
from secagg.config.schema import Config
from secagg.crypto.hashing import digest
from secagg.data.census import Statistics
from secagg.errors import ConfigError
from secagg.protocol.coordinator.directory import RUN, Directory, start_run
from secagg.protocol.derivations import model_digest
from secagg.protocol.plan import COORDINATOR
from secagg.runs.results import REPORT, ROUNDS, SUMMARY, RoundReport, write_provenance
from secagg.storage.disk import write_private
from secagg.storage.model_file import BEST, MODEL
from secagg.storage.party_folder import open_role, read_file
from secagg.storage.tensor_file import file_pieces
from secagg.tensors.layout import Array, Tensors

STATE = "secagg-state"  # it is erased at the end, so its name must not be one of the user's
_CONFIG = "config.json"
_RUN = "run-id"
_CHECKPOINT = "checkpoint.safetensors"
_SPARE = "spare.safetensors"
SPARE_LOG = "spare.log"
_PARTS = ("model", "moments")
_MAY_CHANGE: dict[str, Any] = {"engine": True, "aggregation": {"timeout"}}


class Checkpoint(BaseModel, frozen=True):
    """All that the round loop needs to go on: the model, the optimiser and the rounds done."""

    format: Literal[1] = 1
    order: list[str] = []  # of the stored tensors: safetensors does not keep it, and sites sign it
    rounds: list[RoundReport] = []
    unscored: RoundReport | None = None  # a round whose model the sites have yet to score
    statistics: Statistics = Statistics()
    protocol_round: int = 0  # which also counts tallies, and rounds that were repeated
    links_bytes: int = 0
    model: Mapping[str, Any] = Field({}, exclude=True)
    moments: Mapping[str, Any] = Field({}, exclude=True)  # the strategy's

    def write(self, state: Path) -> None:
        arrays = {
            f"{part}/{name}": np.asarray(values, order="C")
            for part in _PARTS
            for name, values in getattr(self, part).items()
        }
        header = self.model_copy(update={"order": list(arrays)}).model_dump_json()
        metadata = {"secagg": header, "digest": _digest(header, arrays)}
        pieces = file_pieces(arrays, metadata)
        # An older checkpoint would be no spare: going back would open a second sum of one model.
        for name in (_SPARE, _CHECKPOINT):
            write_private(state / name, *pieces)


def read_checkpoint(state: Path, tell: Callable[[str], None]) -> Checkpoint | None:
    """Return the last checkpoint, if there is one. A damaged one is replaced by its spare."""
    path = state / _CHECKPOINT
    if whole := _read(path):
        return whole
    if spare := _read(state / _SPARE):
        fault = "damaged" if path.exists() else "missing"
        spare.write(state)
        tell(f"{path} was {fault}: going on after round {len(spare.rounds)}, from its spare copy")
        return spare
    if found := [each for each in (path, state / _SPARE) if each.exists()]:
        raise ConfigError(
            f"{found[0]} is damaged and has no whole copy, so this run cannot go on: start again "
            "with a new --out"
        )
    return None


def _read(path: Path) -> Checkpoint | None:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
            header = Checkpoint.model_validate_json(metadata["secagg"])
            arrays: dict[str, Array] = {name: file.get_tensor(name) for name in header.order}
            whole = _digest(metadata["secagg"], arrays) == metadata["digest"]
    except (SafetensorError, ValidationError, KeyError, TypeError, FileNotFoundError):
        whole = False
    if not whole:
        return None
    parts = {
        part: {k.removeprefix(f"{part}/"): v for k, v in arrays.items() if k.startswith(f"{part}/")}
        for part in _PARTS
    }
    return header.model_copy(update=parts)


def _digest(header: str, arrays: Tensors) -> str:
    return digest("checkpoint", header, model_digest(arrays)).hex()


def federation_in(state: Path) -> Path:
    return state / "federation"


def has_begun(state: Path) -> bool:
    return (state / _CONFIG).exists()


def require_no_results(out: Path, *more: str) -> None:
    if taken := [
        name
        for name in (SUMMARY, MODEL, BEST, AUDIT_LOG, REPORT, ROUNDS, *more)
        if (out / name).exists()
    ]:
        raise ConfigError(f"{out} already holds {taken[0]}: choose another folder with --out")


def run_in(state: Path) -> bytes:
    """The protocol's id for this run."""
    return read_file(state / _RUN) if (state / _RUN).exists() else b""


def begin(state: Path, config: Config, coordinator: Path) -> None:
    _, party, store = open_role(coordinator, COORDINATOR)
    write_private(state / _RUN, start_run(party, store))
    write_provenance(state.parent, config)
    write_private(state / _CONFIG, config.model_dump_json(indent=2).encode())


def require_same_run(state: Path, coordinator: Path) -> None:
    _, party, store = open_role(coordinator, COORDINATOR)
    if not (store.root / RUN).exists():
        raise ConfigError(
            f"the coordinator has no record of the run in {state.parent}, as after a restore from "
            "a backup, so that run cannot go on: cancel its job, or start again with a new --out"
        )
    directory = Directory.read(store)
    if (directory.run, directory.plan) != (run_in(state), party.plan_digest):
        raise ConfigError(
            f"the coordinator has begun another run or taken another plan since the run in "
            f"{state.parent}, so that one cannot go on: start again with a new --out"
        )


def first_config(state: Path) -> Config:
    """Return the config with which an unfinished run began."""
    try:
        return Config.model_validate_json(read_file(state / _CONFIG))
    except ValidationError:
        raise ConfigError(f"{state / _CONFIG} is damaged, so this run cannot go on") from None


def require_same_config(state: Path, config: Config) -> None:
    require_same_settings(first_config(state), config)


def require_same_settings(first: Config, config: Config) -> None:
    before, now = (each.model_dump(exclude=_MAY_CHANGE) for each in (first, config))
    if changed := [key for key in now if now[key] != before[key]]:
        key = changed[0]
        raise ConfigError(
            f"{key}: this run began with {before[key]}, and cannot go on with {now[key]}"
        )
