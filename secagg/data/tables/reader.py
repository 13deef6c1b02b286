"""A site's table as arrays, read by a schema that says what its columns are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from secagg.config.data import Columns, Data, Schema
from secagg.data.tables.cells import (
    CellError,
    Cells,
    Mask,
    NumberReader,
    as_categories,
    as_text,
    category,
    in_order,
    listed,
    locate,
    normalise,
)
from secagg.data.tables.files import Sheet, open_sheet
from secagg.data.tables.schema import infer_schema
from secagg.protocol.policy import Reading

__all__ = ["Table", "infer_schema", "load_table"]

_NO_LABEL = "is no label. Fill it in, or delete the row if it has totals, a note or no outcome"


@dataclass(frozen=True)
class Table:
    numbers: NDArray[np.float64]  # rows by the schema's number columns; NaN for an empty cell
    codes: NDArray[np.int16]  # rows by its categorical columns; -1 for an empty cell
    labels: NDArray[np.int64] | NDArray[np.float64] | None  # the class's index, or the number
    groups: NDArray[np.int64] | None  # a row with an empty data.group is a group of its own
    parts: NDArray[np.int64] | None  # data.by, numbered in the order of its values
    identifiers: pd.DataFrame | None  # without labels: `row`, and data.drop and data.group as text


def load_table(data: Data, schema: Schema, path: Path | None, *, labelled: bool = True) -> Table:
    features = {normalise(name): kind for name, kind in schema.columns.items()}
    label, group, by = (normalise(name or "") for name in (schema.label, data.group, data.by))
    needed = dict.fromkeys(features, "a feature")
    if labelled:
        keys = {label: "data.label", group: "data.group", by: "data.by"}
        needed = {name: key for name, key in keys.items() if name} | needed
    with open_sheet(path, data.reading, needed.keys()) as sheet:
        for name, role in needed.items():
            sheet.require(name, role)
        rows = _Features(features, data.reading)
        if not labelled:
            shown = {group, *map(normalise, data.drop)}
            identifiers = []
            for chunk in sheet.chunks:
                rows.add(chunk)
                identifiers.append(_identifiers(chunk, sheet, shown))
            numbers, codes = rows.finish(rows.marks, sheet.separator)
            return Table(
                numbers, codes, None, None, None, pd.concat(identifiers, ignore_index=True)
            )
        labels = _Labels(schema.classes, data.reading)
        groups, parts = [], []
        for chunk in sheet.chunks:
            labels.add(chunk[label])
            rows.add(chunk)
            if group:
                groups.append(as_categories(chunk[group], data.reading).reset_index(drop=True))
            if by:
                parts.append(as_categories(chunk[by], data.reading).reset_index(drop=True))
                empty = (parts[-1] == "").to_numpy(bool)
                _refuse(chunk[by], empty, "names no site, and data.by needs one in every row")
        marks = rows.marks | labels.marks
        return Table(
            *rows.finish(marks, sheet.separator),
            labels.finish(marks, sheet.separator),
            _number_groups(pd.concat(groups)) if group else None,
            _number_parts(pd.concat(parts)) if by else None,
            None,
        )


class _Features:
    def __init__(self, columns: Columns, reading: Reading) -> None:
        otherwise = ". If the column holds categories, list them in data.columns"
        self._reading = reading
        self._readers = {
            name: NumberReader(reading, otherwise)
            for name, kind in columns.items()
            if kind == "number"
        }
        self._categories = {name: kind for name, kind in columns.items() if kind != "number"}
        # These grow in place, where joining chunks at the end would hold the table twice.
        self._numbers, self._codes = bytearray(), bytearray()
        self._rows = 0

    @property
    def marks(self) -> set[str]:
        return {reader.mark for reader in self._readers.values() if reader.mark}

    def add(self, chunk: pd.DataFrame) -> None:
        numbers = [reader.read(chunk[name]) for name, reader in self._readers.items()]
        codes = [
            _encode(chunk[name], categories, self._reading, "data.columns")
            for name, categories in self._categories.items()
        ]
        self._numbers += np.array(numbers, np.float64).T.tobytes()
        self._codes += np.array(codes, np.int16).T.tobytes()
        self._rows += len(chunk)

    def finish(
        self, marks: set[str], separator: str | None
    ) -> tuple[NDArray[np.float64], NDArray[np.int16]]:
        numbers = np.frombuffer(self._numbers, np.float64).reshape(self._rows, len(self._readers))
        codes = np.frombuffer(self._codes, np.int16).reshape(self._rows, len(self._categories))
        for column, reader in zip(numbers.T, self._readers.values(), strict=True):
            reader.settle(column, marks, separator)
        return numbers, codes


class _Labels:
    def __init__(self, classes: list[str] | None, reading: Reading) -> None:
        self._classes = classes
        self._reading = reading
        self._reader = NumberReader(reading, ". If the label is a class, set data.predict")
        self._numbers: list[NDArray[np.float64]] = []
        self._codes: list[NDArray[np.int64]] = []

    @property
    def marks(self) -> set[str]:
        return {self._reader.mark} if self._reader.mark else set()

    def add(self, cells: Cells) -> None:
        if self._classes is None:
            self._numbers.append(self._reader.read(cells))
            _refuse(cells, np.isnan(self._numbers[-1]), _NO_LABEL)
        else:
            self._codes.append(_encode(cells, self._classes, self._reading, "data.classes"))
            _refuse(cells, self._codes[-1] < 0, _NO_LABEL)

    def finish(
        self, marks: set[str], separator: str | None
    ) -> NDArray[np.int64] | NDArray[np.float64]:
        if self._classes is not None:
            return np.concatenate(self._codes)
        numbers = np.concatenate(self._numbers)
        self._reader.settle(numbers, marks, separator)
        return numbers


def _refuse(cells: Cells, wrong: Mask, fault: str) -> None:
    if wrong.any():
        raise CellError(f"{locate(cells, wrong)} {fault}")


def _encode(cells: Cells, known: Sequence[str], reading: Reading, key: str) -> NDArray[np.int64]:
    places = {category(each): place for place, each in enumerate(known)} | {"": -1}
    rows, values = pd.factorize(as_categories(cells, reading))
    _refuse(
        cells,
        np.array([value not in places for value in values])[rows],
        f"is none of {listed(known)}. Correct it, list it in {key}, or add it to "
        "data.reading.missing if it means no value",
    )
    return np.array([places[value] for value in values], np.int64)[rows]


def _identifiers(chunk: pd.DataFrame, sheet: Sheet, shown: set[str]) -> pd.DataFrame:
    names = [name for name in sheet.names if name in shown]
    columns = [as_text(chunk[name]).rename(sheet.names[name]) for name in names]
    return pd.concat([chunk.index.to_series(name="row"), *columns], axis=1)


def _number_groups(values: Cells) -> NDArray[np.int64]:
    codes, named = pd.factorize(values.mask(values == ""), sort=True)
    alone = codes < 0
    codes[alone] = len(named) + np.arange(alone.sum())
    return codes.astype(np.int64, copy=False)


def _number_parts(values: Cells) -> NDArray[np.int64]:
    codes, names = pd.factorize(values)
    places = {name: place for place, name in enumerate(in_order(names))}
    return np.array([places[name] for name in names], np.int64)[codes]
