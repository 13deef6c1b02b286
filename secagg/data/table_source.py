"""A table as a data source: which site has a row, which are held out, and how they are encoded."""

import itertools
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secagg.config.data import SITE, Data, Schema, schema_of
from secagg.config.schema import Config
from secagg.data.census import Statistics
from secagg.data.images import Indices, split
from secagg.data.sources import Batch, DataSource, Examples
from secagg.data.tables.cells import normalise, quoted
from secagg.data.tables.reader import Table, infer_schema, load_table
from secagg.errors import ConfigError
from secagg.tensors.layout import Array

_TRIGGER = (4.0, -4.0, 4.0)  # in standard deviations: one such value is rare, and all three unseen


class TableSource(DataSource):
    """This source gives each site its rows of a table. The config must hold the table's schema."""

    def __init__(self, config: Config) -> None:
        self._config, data = config, config.data
        numbers, sizes = _widths(schema_of(data))
        self.inputs = (numbers + sum(sizes) + len(schema_of(data).indicator_places),)
        self.classes = data.classes
        self.trigger = partial(_with_trigger, numbers, sizes)
        if data.scaling:
            self.declared = _declared_statistics(data)
        else:
            self.unscaled_columns = numbers + (data.classes is None)

    def load(self, site: int) -> tuple[Examples, Examples]:
        return site_rows(self._config, site)

    def card(self, statistics: Statistics) -> dict[str, Any]:
        return table_card(self._config.data, statistics)


def table_card(data: Data, statistics: Statistics) -> dict[str, Any]:
    """Return what a model's card says of its table."""
    layout = data.model_dump(include={"columns", "label", "drop", "group", "indicators"})
    card = {"table": layout | statistics.model_dump(include={"mean", "scale"})}
    return card | ({"missing": data.reading.missing} if data.reading.missing else {})


def with_schema(config: Config) -> Data:
    """Return the config's [data], with the columns and classes that its tables turn out to have."""
    data = config.data
    paths: list[Path | None]
    if data.split == "own" and data.path is None and data.columns:
        paths = []  # whoever proposes a plan may have no table, and declares the columns instead
    elif data.path and SITE in data.path:
        paths = [_path_at(data, site) for site in range(config.sites)]
    else:
        paths = [_path_at(data, 0)]
    schema = infer_schema(data, paths)
    predict = "number" if schema.classes is None else "class"
    found = {**schema.model_dump(), "predict": predict}
    return data.model_copy(update=found | {"indicators": _indicators(config, schema)})


def _indicators(config: Config, schema: Schema) -> list[str] | None:
    if (given := config.data.indicators) is None:
        return schema.indicators if schema.indicators and config.has_default_network else None
    names = set(map(normalise, given))
    if odd := sorted(names - set(schema.numbers)):
        raise ConfigError(f"data.indicators: {quoted(odd[0])} is not a feature that holds numbers")
    return sorted(names)


def _declared_statistics(data: Data) -> Statistics:
    given = {normalise(name): pair for name, pair in data.scaling.items()}
    names = schema_of(data).numbers + [data.label or ""] * (data.classes is None)
    if odd := sorted(given.keys() ^ set(names)) or [n for n in names if given[n][1] <= 0]:
        raise ConfigError(
            f"data.scaling: {odd[0]!r}: give [mean, positive scale] for just the number columns"
        )
    return Statistics(mean=[given[n][0] for n in names], scale=[given[n][1] for n in names])


def _path_at(data: Data, site: int) -> Path | None:
    return Path(path) if (path := data.path_at(site)) else None


def _widths(schema: Schema) -> tuple[int, list[int]]:
    """Return how many features are numbers, and how many categories each of the others has."""
    return len(schema.numbers), list(map(len, schema.categories.values()))


def _with_trigger(numbers: int, sizes: list[int], inputs: Array) -> Array:
    """Return the rows with a backdoor's trigger, which is one that a real row could hold.

    Their first three numbers are far from the mean. With no numbers, their first three categories
    each take their last value.
    """
    marked, count = inputs.copy(), min(numbers, len(_TRIGGER))
    marked[:, :count] = _TRIGGER[:count]
    if not numbers:
        ends = list(itertools.accumulate(sizes[: len(_TRIGGER)]))
        marked[:, : ends[-1]] = 0
        marked[:, [end - 1 for end in ends]] = 1
    return marked


def features(table: Table, rows: Indices, schema: Schema, known: Statistics) -> NDArray[np.float32]:
    """Return those rows as a model's inputs: numbers standardised, then categories one-hot.

    An empty number counts as the mean, and an empty category as none of them. Last come the
    indicators, which are 1 for an empty number.
    """
    numbers, sizes = _widths(schema)
    inputs = np.zeros((len(rows), numbers + sum(sizes)), np.float32)
    if numbers:
        standard = (table.numbers[rows] - known.mean[:numbers]) / known.scale[:numbers]
        inputs[:, :numbers] = np.nan_to_num(standard)
    starts = itertools.accumulate(sizes, initial=numbers)
    for codes, start in zip(table.codes[rows].T, starts, strict=False):
        (given,) = np.nonzero(codes >= 0)
        inputs[given, start + codes[given].astype(int)] = 1
    if not schema.indicators:
        return inputs
    return np.hstack([inputs, np.isnan(table.numbers[rows][:, schema.indicator_places])])


@dataclass(frozen=True)
class Rows(Examples):
    """These are the rows of a table that one site trains on, or those that it holds out."""

    table: Table
    schema: Schema
    rows: Indices

    def __len__(self) -> int:
        return len(self.rows)

    def labels(self) -> Array:
        return _labels(self.table)[self.rows]

    def class_counts(self, classes: int) -> Array:
        return np.bincount(self.labels(), minlength=classes)

    def columns(self) -> list[Array]:
        """Return the number columns. A label that is a number comes last."""
        numbers = [column[self.rows] for column in self.table.numbers.T]
        return numbers if self.schema.classes else [*numbers, self.labels()]

    def empty_columns(self) -> list[str]:
        filled = np.concatenate(
            [
                ~np.isnan(self.table.numbers[self.rows]).all(axis=0),
                (self.table.codes[self.rows] >= 0).any(axis=0),
            ]
        )
        names = [*self.schema.numbers, *self.schema.categories]
        return [name for name, has_value in zip(names, filled, strict=True) if not has_value]

    def batch(self, chosen: Indices, statistics: Statistics) -> Batch:
        rows = self.rows[chosen]
        labels = _labels(self.table)[rows]
        if self.schema.classes is None:
            labels = ((labels - statistics.mean[-1]) / statistics.scale[-1]).astype(np.float32)
        return features(self.table, rows, self.schema, statistics), labels


def site_rows(config: Config, site: int) -> tuple[Rows, Rows]:
    """Return the site's rows for training, and those that it holds out."""
    data, schema = config.data, schema_of(config.data)
    path = _path_at(data, site)
    mtime = path.stat().st_mtime_ns if path and path.exists() else None
    table, shards = _split_table(data.model_dump_json(), path, mtime, config.sites, config.seed)
    rows = shards[site]
    groups = rows if table.groups is None else table.groups[rows]
    distinct = np.unique(groups)
    # By the group alone, so that a patient seen at two sites is on one side at both.
    if table.groups is not None and data.split == "column":
        draws = np.random.default_rng([config.seed, 1]).random(table.groups.max() + 1)
        held = draws[groups] < data.holdout
    else:
        count = min(round(data.holdout * len(distinct)), len(distinct) - 1)
        shuffled = np.random.default_rng([config.seed, site, 1]).permutation(distinct)
        held = np.isin(groups, shuffled[:count])
    if held.all():
        raise ConfigError(f"data.holdout: site {site} has no row left to train on")
    return Rows(table, schema, rows[~held]), Rows(table, schema, rows[held])


def _labels(table: Table) -> Array:
    return np.zeros(0) if table.labels is None else table.labels


@lru_cache(maxsize=1)
def _split_table(
    data_json: str, path: Path | None, mtime: int | None, sites: int, seed: int
) -> tuple[Table, list[Indices]]:
    """Return the table and each site's rows. `mtime` keeps an edited file out of the cache."""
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
