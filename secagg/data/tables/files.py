"""Opens a table of any format as named columns, some thousand rows at a time."""

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
import pyarrow.parquet as pq  # type: ignore[import-untyped, unused-ignore]

from secagg.data.images import sklearn_file
from secagg.data.tables.cells import CellError, as_text, listed, normalise, quoted, refuse
from secagg.data.tables.text import IF_HEADLESS, open_text, read_text
from secagg.errors import ConfigError, printable
from secagg.protocol.policy import Reading

SAMPLE_LABEL = "diagnosis"
CHUNK_ROWS = 20_000
MAX_COLUMNS = 16_000  # a census has a tensor for each, and a message lists 16,384 at most

_WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"}
_INDEX = re.compile(r"unnamed: [0-9]+(\.[0-9]+)?|__index_level_[0-9]+__")  # as pandas names it
_MEASURES = (
    *("radius", "texture", "perimeter", "area", "smoothness", "compactness", "concavity"),
    *("concave points", "symmetry", "fractal dimension"),
)

Parts = tuple[list[str], Iterable[pd.DataFrame]]  # the header, and the rows under it


@dataclass(frozen=True)
class Sheet:
    """A sheet gives a file's rows as they were saved, before any cell is given a meaning."""

    names: dict[str, str]  # from each column's normalised name to the one in the file
    chunks: Iterator[pd.DataFrame]  # by normalised name, and indexed by line or row
    separator: str | None


def file_name(path: Path | None) -> str:
    return "the breast cancer set" if path is None else printable(str(path))


@contextmanager
def open_sheet(
    path: Path | None, reading: Reading, needed: dict[str, str], optional: Iterable[str] = ()
) -> Iterator[Sheet]:
    """Open a file, and put its name in front of any fault that is found inside the `with` block.

    `needed` gives the columns that it must have, each with the reason to show if it does not.
    Those and the `optional` names tell which row of a text file is the header.
    """
    try:
        if path is None:
            yield _sheet(*_breast_cancer(), None, needed)
        elif (suffix := path.suffix.lower()) in _WORKBOOKS:
            raise CellError('it is a workbook. Save its sheet as "CSV UTF-8"')
        elif read := {".parquet": _parquet, ".pq": _parquet, ".npz": _npz}.get(suffix):
            with path.open("rb") as binary:
                yield _sheet(*read(binary), None, needed)
        else:
            with open_text(path, reading) as text:
                layout, chunks = read_text(text, reading, {*needed, *optional})
                yield _sheet(layout.header, chunks, layout.separator, needed)
    except CellError as error:
        raise ConfigError(f"{file_name(path)}: {error}") from None
    except UnicodeError:
        raise ConfigError(
            f"{file_name(path)}: it is not {quoted(reading.encoding)} text. Save it as CSV in "
            'UTF-8, or set data.reading.encoding (Windows often writes "cp1252" or "utf-16")'
        ) from None
    except (OSError, pa.ArrowException) as error:
        cause = printable(getattr(error, "strerror", None) or str(error))
        raise ConfigError(f"{file_name(path)}: it cannot be read: {cause}") from None


def _sheet(
    header: list[str], chunks: Iterable[pd.DataFrame], separator: str | None, needed: dict[str, str]
) -> Sheet:
    """Return the sheet, once its header is known to name each needed column and none twice."""
    places: dict[str, int] = {}
    if len(header) > MAX_COLUMNS:
        raise CellError(f"it has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}")
    for place, name in enumerate(map(normalise, header)):
        if name in places:
            raise CellError(
                f"columns {places[name] + 1} and {place + 1} are both called {quoted(name)}. "
                "Rename one, or set data.reading.header if that row is not the header"
                f"{IF_HEADLESS if separator else ''}"
            )
        if name and not _INDEX.fullmatch(name):
            places[name] = place
    names = {name: header[place].strip() for name, place in places.items()}
    advice = ". If those are not its columns, set data.reading.separator or data.reading.header"
    advice += IF_HEADLESS
    for name, reason in needed.items():
        if name not in names:
            near = get_close_matches(name, names, 1, 0.8)
            meant = f"Did you mean {quoted(names[near[0]])}? " if near else ""
            has = f"It has {listed(names.values())}{advice if separator else ''}"
            raise CellError(f"it has no column {quoted(name)} ({reason}). {meant}{has}")
    return Sheet(names, _named(chunks, header, places, separator), separator)


def _named(
    chunks: Iterable[pd.DataFrame], header: list[str], places: dict[str, int], separator: str | None
) -> Iterator[pd.DataFrame]:
    """Yield the chunks with just their named columns. The others must be empty."""
    fault = "is in a column with no name. Name it"
    fault += ", or check the row and data.reading.separator" if separator else ""
    rows = 0
    for chunk in filter(len, chunks):
        if not separator:  # only text has lines
            chunk.index = pd.RangeIndex(rows + 1, rows + len(chunk) + 1, name="row")
        rows += len(chunk)
        # A first column without a name is the row index that pandas and R write.
        for place in range(1, chunk.shape[1]):
            if place >= len(header) or not header[place].strip():
                cells = as_text(chunk.iloc[:, place]).rename(place + 1)
                refuse(cells, (cells.str.strip() != "").to_numpy(bool), fault)
        yield chunk.iloc[:, list(places.values())].set_axis(list(places), axis=1)
    if not rows:
        raise CellError("it has a header but no rows")


def _parquet(file: BinaryIO) -> Parts:
    parquet = pq.ParquetFile(file)
    return parquet.schema_arrow.names, (
        pd.DataFrame(dict(enumerate(map(_series, batch.columns))))
        for batch in parquet.iter_batches(CHUNK_ROWS)
    )


def _series(column: Any) -> Any:
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string()).cast(pa.float64())
    # NumPy's integers have no empty value, and as floats long identifiers would lose digits.
    return column.to_pandas(
        types_mapper=pd.ArrowDtype if pa.types.is_integer(column.type) else None
    )


def _npz(file: BinaryIO) -> Parts:
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except (ValueError, EOFError, BadZipFile, zlib.error):
        raise CellError(
            "it is damaged, or holds pickled objects. Save arrays of numbers or strings with "
            "numpy.savez"
        ) from None
    header: list[str] = []
    columns: list[Any] = []
    for name, array in arrays.items():
        if array.ndim not in (1, 2) or array.dtype.kind not in "biufUSM":
            raise CellError(f"{quoted(name)} is not a 1-D or 2-D array of numbers or strings")
        if columns and len(array) != len(columns[0]):
            raise CellError(
                f"{quoted(name)} has {len(array)} rows, and {quoted(header[0])} has "
                f"{len(columns[0])}"
            )
        if array.dtype.kind == "S":
            array = np.char.decode(array, "utf-8")
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        header += [name] if array.ndim == 1 else [f"{name}{n}" for n in range(array.shape[1])]
        columns += [array] if array.ndim == 1 else list(array.T)
    if not columns:
        raise CellError("it is empty")
    frame = pd.DataFrame(dict(enumerate(columns)), copy=False)
    return header, (frame[at : at + CHUNK_ROWS] for at in range(0, len(frame), CHUNK_ROWS))


def _breast_cancer() -> Parts:
    # The file's first line has its size and its classes, and no names.
    frame = pd.read_csv(sklearn_file("breast_cancer.csv"), header=None, skiprows=1)
    forms = ("mean {}", "{} error", "worst {}")
    header = [form.format(measure) for form in forms for measure in _MEASURES]
    frame[len(header)] = frame[len(header)].map({0: "malignant", 1: "benign"})
    return [*header, SAMPLE_LABEL], [frame]
