"""The config's keys for what is made of the data: a network, trees, or statistics."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, JsonValue

from secagg.filters.catalogue import NO_FILTER
from secagg.filters.histograms import HISTOGRAMS
from secagg.identity.revocation import Fingerprint
from secagg.validation import StrictModel

NETWORK, TREES, STATS = "network", "trees", "stats"
MAX_BINS = 255
TREE_PASSES, STATS_PASSES = 3, 6  # the most that their censuses take
_OF_TRAINING = {
    "trees",
    "task",
    "training",
    "strategy",
    "evaluation",
    "attack",
    "faults",
    "baseline",
}


def _names_a_class(name: str) -> str:
    if not re.fullmatch(r".+:[\w.]+", name):
        raise ValueError('expected "file.py:Class" or "package.module:Class"')
    return name


class Model(StrictModel):
    """The config's [model]: its kind, the default network's layers, and a checkpoint."""

    kind: Literal["network", "trees", "stats"] = Field(
        "network", exclude_if=lambda kind: kind == NETWORK
    )
    hidden: list[Annotated[int, Field(gt=0)]] = [64]
    init: str | None = None
    init_sha256: Fingerprint | None = None


class Task(StrictModel):
    """The config's [task]: the user's own subclass of `secagg.Task`, with its options."""

    name: Annotated[str, AfterValidator(_names_a_class)] | None = None
    options: dict[str, JsonValue] = {}

    @property
    def file(self) -> Path | None:
        place = (self.name or "").rpartition(":")[0]
        return Path(place) if place.endswith(".py") else None

    @property
    def import_string(self) -> str | None:
        file, name = self.file, self.name
        return f"{file.stem}:{name.rpartition(':')[2]}" if file and name else name


class Trees(StrictModel):
    """The config's [trees]: how boosted trees are grown."""

    depth: Annotated[int, Field(ge=1, le=10)] = 6
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    min_rows: Annotated[int, Field(ge=1)] = 10
    bins: Annotated[int, Field(ge=2, le=MAX_BINS)] = 64
    column_share: Annotated[float, Field(gt=0, le=1)] = 0.4
    l2: Annotated[float, Field(gt=0)] = 1.0

    def rate(self, rounds: int) -> float:
        """Return the learning rate. By default a short run takes longer steps."""
        return self.learning_rate or min(max(1.2 / math.sqrt(rounds), 0.05), 0.3)


class Stats(StrictModel):
    """The config's [stats]: what `secagg stats` may show."""

    min_count: Annotated[int, Field(ge=1)] = 10


def fitted_to_kind(tables: Any) -> Any:
    """Return a config's tables with the settings of its kind of model filled in.

    Statistics ignore all that is about training, so that one config serves a whole study.
    """
    kind = _table(tables.get("model")).get("kind") if isinstance(tables, dict) else None
    if kind == TREES:
        filter_ = tables.get("filter", {})
        if _table(filter_).get("rule", "auto") == "auto" and isinstance(filter_, dict | BaseModel):
            filter_ = _table(filter_) | {"rule": HISTOGRAMS}
        return {**tables, "trees": tables.get("trees") or {}, "filter": filter_}
    if kind == STATS:
        kept = {name: table for name, table in tables.items() if name not in _OF_TRAINING}
        return kept | {
            "rounds": 1,
            "model": {"kind": STATS},
            "stats": tables.get("stats") or {},
            "filter": {"rule": NO_FILTER},
            "aggregation": _table(tables.get("aggregation")) | {"bits": 32, "judge": None},
        }
    return tables


def _table(given: object) -> dict[str, Any]:
    return dict(given) if isinstance(given, dict | BaseModel) else {}
