"""Reads a site's table into arrays, by a schema that says what its columns are."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from secagg.config.data import Data, Schema
from secagg.data.tables.cells import (
    TEXT,
    Cells,
    NumberReader,
    as_categories,
    category,
    in_order,
    listed,
    normalise,
    refuse,
)
from secagg.data.tables.files import Sheet, open_sheet
from secagg.data.tables.schema import infer_schema
from secagg.protocol.policy import Reading

__all__ = ["UNKNOWN", "Table", "infer_schema", "load_table"]

UNKNOWN = -2  # a category that the schema lacks, in rows to predict
_NO_LABEL = "is no label. Fill it in, or delete the row if it has totals, a note or no outcome"
_IF_FEATURE = "If the column holds categories, list them in data.columns"
_IF_LABEL = "If the label is a class, set data.predict"


@dataclass(frozen=True)
class Table:
    """A table holds one file's rows as arrays, with the features in the schema's order."""

    numbers: NDArray[np.float64]  # rows by the schema's number columns; NaN for an empty cell
    codes: NDArray[np.int16]  # rows by its categorical columns; -1 for an empty cell, or UNKNOWN
    labels: NDArray[np.int64] | NDArray[np.float64] | None  # the class's index, or the number
    groups: NDArray[np.int64] | None  # a row with an empty data.group is a group of its own
    parts: NDArray[np.int64] | None  # data.by, numbered in the order of its values
    identifiers: pd.DataFrame | None  # without labels: `row`, and data.drop and data.group as text


def load_table(data: Data, schema: Schema, path: Path | None, *, labelled: bool = True) -> Table:
    """Return the rows of a file, or of the breast cancer set if there is no path.

    Rows to predict are not `labelled`: they need only the features, and keep their identifiers.
    """
    features = {normalise(name): kind for name, kind in schema.columns.items()}
    label, group, by = (
        normalise(name or "") if labelled else "" for name in (schema.label, data.group, data.by)
    )
    keys = {label: "data.label", group: "data.group", by: "data.by"}
    needed = {name: key for name, key in keys.items() if name}
    reading = data.reading
    categorical = {name: kind for name, kind in features.items() if kind != "number"}
    readers = {
        name: NumberReader(reading, _IF_FEATURE) for name in features if name not in categorical
    }
    if label and schema.classes is None:
        readers[label] = NumberReader(reading, _IF_LABEL)
    with open_sheet(path, reading, needed | dict.fromkeys(features, "a feature")) as sheet:
        kept = needed if labelled else set(map(normalise, [data.group or "", *data.drop]))
        numbers, codes, text = _read(sheet, readers, categorical, kept, reading, strict=labelled)
        if not labelled:
            lines = text.index.to_series(name="row")
            identifiers = pd.concat([lines, text.rename(columns=sheet.names)], axis=1)
            return Table(numbers, codes, None, None, None, identifiers.reset_index(drop=True))
        labels: NDArray[np.int64] | NDArray[np.float64]
        if schema.classes is None:
            numbers, labels = numbers[:, :-1], numbers[:, -1]
            refuse(text[label], np.isnan(labels), _NO_LABEL)
        else:
            labels = _encode(text[label], schema.classes, reading, "data.classes")
            refuse(text[label], labels < 0, _NO_LABEL)
        groups = _groups(text[group], reading) if group else None
        parts = _parts(text[by], reading) if by else None
        return Table(numbers, codes, labels, groups, parts, None)


def _read(
    sheet: Sheet,
    readers: dict[str, NumberReader],
    categorical: dict[str, list[str]],
    kept: Container[str],
    reading: Reading,
    *,
    strict: bool,
) -> tuple[NDArray[np.float64], NDArray[np.int16], pd.DataFrame]:
    """Return the number columns as floats, the categorical as codes, and the `kept` as text."""
    # These grow in place, where joining chunks at the end would hold the table twice.
    floats, places, texts = bytearray(), bytearray(), []
    for chunk in sheet.chunks:
        read = [reader.read(chunk[name]) for name, reader in readers.items()]
        floats += np.array(read, np.float64).T.tobytes()
        encoded = [
            _encode(chunk[name], known, reading, "data.columns" if strict else None)
            for name, known in categorical.items()
        ]
        places += np.array(encoded, np.int16).T.tobytes()
        texts.append(chunk[[name for name in sheet.names if name in kept]].astype(TEXT).fillna(""))
    text = pd.concat(texts)
    numbers = np.frombuffer(floats, np.float64).reshape(len(text), len(readers))
    marks = {reader.mark for reader in readers.values() if reader.mark}
    for column, reader in zip(numbers.T, readers.values(), strict=True):
        reader.settle(column, marks, sheet.separator)
    return numbers, np.frombuffer(places, np.int16).reshape(len(text), len(categorical)), text


def _encode(
    cells: Cells, known: Sequence[str], reading: Reading, key: str | None
) -> NDArray[np.int64]:
    """Return each cell's place among the known categories, or -1 for an empty one.

    With no `key` under which to list another category, that is no error, and gives UNKNOWN.
    """
    places = {category(each): place for place, each in enumerate(known)} | {"": -1}
    codes = as_categories(cells, reading).astype("category").map(places)
    if key is None:
        return codes.astype(float).fillna(UNKNOWN).to_numpy().astype(np.int64)
    refuse(
        cells,
        codes.isna().to_numpy(),
        f"is none of {listed(known)}. Correct it, list it in {key}, or add it to "
        "data.reading.missing if it means no value",
    )
    return codes.to_numpy(np.int64)


def _groups(cells: Cells, reading: Reading) -> NDArray[np.int64]:
    values = as_categories(cells, reading)
    codes, named = pd.factorize(values.mask(values == ""), sort=True)
    alone = codes < 0
    codes[alone] = len(named) + np.arange(alone.sum())
    return codes.astype(np.int64, copy=False)


def _parts(cells: Cells, reading: Reading) -> NDArray[np.int64]:
    values = as_categories(cells, reading)
    refuse(
        cells, (values == "").to_numpy(bool), "names no site, and data.by needs one in every row"
    )
    return pd.Categorical(values, in_order(values.unique())).codes.astype(np.int64)
