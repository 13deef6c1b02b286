"""A table's rows: which site has which, which are held out, and how they become a model's input."""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secagg.config.data import SITE, Data, Schema
from secagg.config.schema import Config
from secagg.data.census import Statistics
from secagg.data.images import Indices, split
from secagg.data.sources import Source
from secagg.data.tables.cells import normalise
from secagg.data.tables.reader import Table, infer_schema, load_table
from secagg.errors import ConfigError
from secagg.tensors.layout import Array


def declared(config: Config) -> Data:
    data = config.data
    if data.split == "own" and data.path is None and data.columns:
        paths: list[
            Path | None
        ] = []  # whoever proposes a plan may have no table, and declares the columns instead
    elif data.path and SITE in data.path:
        paths = [path_at(data, site) for site in range(config.sites)]
    else:
        paths = [path_at(data, 0)]
    schema = infer_schema(data, paths)
    predict = "number" if schema.classes is None else "class"
    return data.model_copy(update={**dict(schema), "predict": predict})


def schema_of(data: Data) -> Schema:
    return Schema(columns=data.columns, label=data.label or "", classes=data.classes)


def declared_statistics(data: Data) -> Statistics:
    given = {normalise(name): pair for name, pair in data.scaling.items()}
    names = [name for name, kind in data.columns.items() if kind == "number"]
    names += [data.label or ""] * (data.classes is None)
    if odd := sorted(given.keys() ^ set(names)) or [n for n in names if given[n][1] <= 0]:
        raise ConfigError(
            f"data.scaling: {odd[0]!r}: give [mean, positive scale] for just the number columns"
        )
    return Statistics(mean=[given[n][0] for n in names], scale=[given[n][1] for n in names])


def path_at(data: Data, site: int) -> Path | None:
    return Path(path) if (path := data.path_at(site)) else None


def widths(schema: Schema) -> tuple[int, list[int]]:
    """How many features are numbers, and how many categories each of the others has."""
    sizes = [len(kind) for kind in schema.columns.values() if kind != "number"]
    return len(schema.columns) - len(sizes), sizes


def features(table: Table, rows: Indices, schema: Schema, known: Statistics) -> NDArray[np.float32]:
    """Numbers standardised, an empty one at the mean; then categories, an empty one as none."""
    numbers, sizes = widths(schema)
    inputs = np.zeros((len(rows), numbers + sum(sizes)), np.float32)
    if numbers:
        standard = (table.numbers[rows] - known.mean[:numbers]) / known.scale[:numbers]
        inputs[:, :numbers] = np.nan_to_num(standard)
    for codes, start in zip(
        table.codes[rows].T, itertools.accumulate(sizes, initial=numbers), strict=False
    ):
        (given,) = np.nonzero(codes >= 0)
        inputs[given, start + codes[given].astype(int)] = 1
    return inputs


@dataclass(frozen=True)
class Rows(Source):
    table: Table
    schema: Schema
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def labels(self) -> Array:
        return _labels(self.table)[self.rows]

    def columns(self) -> list[Array]:
        """Those that are standardised. A label that is a number comes last."""
        numbers = [column[self.rows] for column in self.table.numbers.T]
        return numbers if self.schema.classes else [*numbers, self.labels()]

    def batch(self, chosen: Indices, known: Statistics) -> tuple[Array, Array]:
        rows = self.rows[chosen]
        labels = _labels(self.table)[rows]
        if self.schema.classes is None:
            labels = ((labels - known.mean[-1]) / known.scale[-1]).astype(np.float32)
        return features(self.table, rows, self.schema, known), labels


def site_rows(config: Config, site: int) -> tuple[Rows, Rows]:
    """Its rows for training, and those that it holds out."""
    data, schema = config.data, schema_of(config.data)
    path = path_at(data, site)
    table, shards = _shared_out(
        data.model_dump_json(), path, _stamp(path), config.sites, config.seed
    )
    rows = shards[site]
    groups = rows if table.groups is None else table.groups[rows]
    distinct = np.unique(groups)
    # By the group alone, so that a patient seen at two sites is on one side at both.
    if table.groups is not None and data.split == "column":
        held = (
            np.random.default_rng([config.seed, 1]).random(table.groups.max() + 1)[groups]
            < data.holdout
        )
    else:
        count = min(round(data.holdout * len(distinct)), len(distinct) - 1)
        held = np.isin(
            groups, np.random.default_rng([config.seed, site, 1]).permutation(distinct)[:count]
        )
    if held.all():
        raise ConfigError(f"data.holdout: site {site} has no row left to train on")
    return Rows(table, schema, rows[~held]), Rows(table, schema, rows[held])


def _labels(table: Table) -> Array:
    return np.zeros(0) if table.labels is None else table.labels


def _stamp(path: Path | None) -> Any:
    return path.stat().st_mtime_ns if path and path.exists() else None


@lru_cache(maxsize=1)
def _shared_out(
    data_json: str, path: Path | None, stamp: Any, sites: int, seed: int
) -> tuple[Table, list[Indices]]:
    data = Data.model_validate_json(data_json)
    table = load_table(data, schema_of(data), path)
    labels = _labels(table)
    if data.split == "own":
        return table, [np.arange(len(labels))] * sites
    if table.parts is not None and data.split == "column":
        if (found := table.parts.max() + 1) != sites:
            raise ConfigError(
                f"sites: the column {data.by!r} has {found} values; set sites={found}"
            )
        return table, [np.flatnonzero(table.parts == site) for site in range(sites)]
    if data.classes is None:  # skewing a number means skewing its tenths
        labels = np.searchsorted(np.quantile(labels, np.linspace(0, 1, 11)[1:-1]), labels)
    rng = np.random.default_rng(seed)
    if table.groups is None:
        return table, split(labels, sites, data, rng)
    groups, firsts = np.unique(table.groups, return_index=True)
    shards = split(labels[firsts], sites, data, rng)
    return table, [np.flatnonzero(np.isin(table.groups, groups[shard])) for shard in shards]
