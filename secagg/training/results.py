"""What a run writes: model.safetensors and summary.json, each replaced whole after every round."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from secagg.federation.disk_store import write_public

SUMMARY = "summary.json"
LINKS = "links.jsonl"
LOG = "engine.log"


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
        write_public(out / SUMMARY, f"{self.model_dump_json(indent=2)}\n".encode())
