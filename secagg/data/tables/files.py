"""Opens a table of any format as named columns, some thousand rows at a time."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
import pyarrow.parquet as pq  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

from secagg.data.tables.cells import CellError, as_text, listed, locate, normalise, quoted
from secagg.data.tables.text import open_text, read_text
from secagg.errors import ConfigError, printable
from secagg.protocol.policy import Reading

SAMPLE_LABEL = "diagnosis"
CHUNK_ROWS = 20_000

_WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"}
_INDEX = re.compile(r"unnamed: [0-9]+(\.[0-9]+)?|__index_level_[0-9]+__")  # as pandas names it
_MEASURES = (
    *("radius", "texture", "perimeter", "area", "smoothness", "compactness", "concavity"),
    *("concave points", "symmetry", "fractal dimension"),
)

Parts = tuple[list[str], Iterable[pd.DataFrame]]  # the header, and the rows under it


@dataclass(frozen=True)
class Sheet:
    names: dict[str, str]  # from each column's normalised name to the one in the file
    chunks: Iterator[pd.DataFrame]  # by normalised name, and indexed by line or row
    separator: str | None

    def require(self, name: str, role: str) -> None:
        if name not in self.names:
            near = get_close_matches(name, self.names, 1, 0.8)
            meant = f"Did you mean {quoted(self.names[near[0]])}? " if near else ""
            advice = ". If those are not its columns, set data.reading.separator or "
            raise CellError(
                f"it has no column {quoted(name)} ({role}). {meant}"
                f"It has {listed(self.names.values())}"
                + (f"{advice}data.reading.header" if self.separator else "")
            )


def file_name(path: Path | None) -> str:
    return "the breast cancer set" if path is None else printable(str(path))


@contextmanager
def open_sheet(path: Path | None, reading: Reading, expected: Set[str]) -> Iterator[Sheet]:
    """Any fault that is found while the sheet is open gets the file's name."""
    try:
        with ExitStack() as stack:
            separator = None
            chunks: Iterable[pd.DataFrame]
            if path is None:
                header, chunks = _breast_cancer()
            elif (suffix := path.suffix.lower()) in _WORKBOOKS:
                raise CellError('it is a workbook. Save its sheet as "CSV UTF-8"')
            elif suffix in {".parquet", ".pq"}:
                header, chunks = _parquet(stack.enter_context(path.open("rb")))
            elif suffix == ".npz":
                header, chunks = _npz(stack.enter_context(path.open("rb")))
            else:
                file = stack.enter_context(open_text(path, reading))
                layout, chunks = read_text(file, reading, expected)
                header, separator = layout.header, layout.separator
            places = _places(header)
            names = {name: header[place].strip() for name, place in places.items()}
            yield Sheet(names, _named(chunks, header, places), separator)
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


def _places(header: Sequence[str]) -> dict[str, int]:
    places: dict[str, int] = {}
    for place, name in enumerate(map(normalise, header)):
        if name in places:
            raise CellError(
                f"columns {places[name] + 1} and {place + 1} are both called {quoted(name)}. "
                "Rename one, or set data.reading.header if that row is not the header"
            )
        if name and not _INDEX.fullmatch(name):
            places[name] = place
    return places


def _named(
    chunks: Iterable[pd.DataFrame], header: Sequence[str], places: dict[str, int]
) -> Iterator[pd.DataFrame]:
    rows = 0
    for chunk in chunks:
        # A first column without a name is the row index that pandas and R write.
        for place in range(1, chunk.shape[1]):
            if not header[place].strip():
                cells = as_text(chunk.iloc[:, place]).rename(place + 1)
                if (filled := (cells.str.strip() != "").to_numpy(bool)).any():
                    raise CellError(f"{locate(cells, filled)} is in a column with no name. Name it")
        rows += len(chunk)
        if len(chunk):
            yield chunk.iloc[:, list(places.values())].set_axis(list(places), axis=1)
    if not rows:
        raise CellError("it has a header but no rows")


def _numbered(frame: pd.DataFrame, before: int) -> pd.DataFrame:
    return frame.set_axis(pd.RangeIndex(before + 1, before + len(frame) + 1, name="row"))


def _parquet(file: BinaryIO) -> Parts:
    parquet = pq.ParquetFile(file)

    def chunks() -> Iterator[pd.DataFrame]:
        before = 0
        for batch in parquet.iter_batches(CHUNK_ROWS):
            columns = {place: _series(column) for place, column in enumerate(batch.columns)}
            yield _numbered(pd.DataFrame(columns), before)
            before += len(batch)

    return parquet.schema_arrow.names, chunks()


def _series(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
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
    columns: list[NDArray[Any]] = []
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
    return header, (
        _numbered(pd.DataFrame(dict(enumerate(c[at : at + CHUNK_ROWS] for c in columns))), at)
        for at in range(0, len(columns[0]), CHUNK_ROWS)
    )


def _breast_cancer() -> Parts:
    from secagg.data.images import (
        sklearn_file,  # here, so that the data sets' module may import this one
    )

    # The file's first line has its size and its classes, and no names.
    path = sklearn_file("breast_cancer.csv")
    frame = pd.read_csv(path, header=None, skiprows=1)
    forms = ("mean {}", "{} error", "worst {}")
    header = [form.format(measure) for form in forms for measure in _MEASURES]
    frame[len(header)] = frame[len(header)].map({0: "malignant", 1: "benign"})
    return [*header, SAMPLE_LABEL], [_numbered(frame, 0)]
