"""What a run writes: model.safetensors and summary.json, each replaced whole after every round."""

import json
import math
import platform
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal

import tomli_w
from pydantic import BaseModel, Field, ValidationError

from secagg.protocol.reasons import Cause
from secagg.protocol.wire import is_unset
from secagg.storage.disk import copy_public, write_private, write_public
from secagg.storage.model_file import LOCAL, MODEL, RESOLVED
from secagg.training.scores import CalibrationPoint

REPORT = "report.html"
ROUNDS = "rounds.csv"
SWEEP = "sweep.json"
SUMMARY = "summary.json"
LINKS = "links.jsonl"
LOG = "engine.log"
SITES = "sites"  # each simulated site's comparison, and its model if it has local tensors


class RoundReport(BaseModel):
    """One round of training, as summary.json holds it."""

    round: int
    status: Literal["completed", "void"]
    failure: str | None = None
    accepted: list[str]
    excluded: dict[str, str]
    causes: dict[str, Cause] = {}  # of those exclusions
    flagged: dict[str, str] = {}
    warnings: list[str] = []
    metrics: dict[str, float]
    model_sha256: str | None  # none if each site trains alone
    scores: dict[str, dict[str, float]] = {}  # what the filter saw of each site, with no referee
    epsilon: float | None = None  # the most that any site has spent in this run
    calibration: list[CalibrationPoint] = Field([], exclude_if=is_unset)
    scored_by: list[str] = Field([], exclude_if=is_unset)  # in a run that keeps its best model

    def cause(self, site: str) -> Cause:
        """Return why an excluded site was. An older summary holds only the reason's text."""
        return self.causes.get(site) or Cause.of_text(self.excluded[site])


class Summary(BaseModel):
    """The content of summary.json: how the run stands, and each of its rounds."""

    format: Literal[1] = 1
    status: Literal["running", "completed", "failed", "interrupted"] = "running"
    deployed: bool = False  # or else one person held every key
    relays: list[str] = Field([], exclude_if=is_unset)  # whose trips are not a site's
    failure: str | None = None
    model_sha256: str | None = None
    best_round: int | None = None  # whose model is best.safetensors
    rounds: list[RoundReport] = []

    @classmethod
    def find(cls, out: Path) -> "Summary | None":
        try:
            return cls.model_validate_json((out / SUMMARY).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, out: Path) -> None:
        write_public(out / SUMMARY, f"{self.model_dump_json(indent=2)}\n".encode())


def write_provenance(out: Path, config: BaseModel) -> None:
    """The config with every default filled in, which can be run again, and what it ran on."""
    write_public(out / RESOLVED, tomli_w.dumps(config.model_dump(exclude_none=True)).encode())
    versions = {"format": 1, "python": platform.python_version(), "packages": _packages()}
    write_public(
        out / "versions.json", f"{json.dumps(versions, indent=2, sort_keys=True)}\n".encode()
    )


def keep_site_model(out: Path, site: str, local: Path) -> None:
    """Give a simulated site a folder with the last model and its file of local tensors."""
    copy_public(out / MODEL, out / SITES / site / MODEL)
    write_private(out / SITES / site / LOCAL, local.read_bytes())


@cache
def _packages() -> dict[str, str]:
    return {about["Name"]: about["Version"] for about in (d.metadata for d in distributions())}


def finite(metrics: Mapping[str, object]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in metrics.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }
