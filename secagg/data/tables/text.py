"""Finds the table in a CSV or TSV file, and hands over its rows as text.

The csv module splits the rows. pandas.read_csv would fill up a short row without a word, and it
does not say on which line a row was.
"""

import codecs
import csv
import re
from collections.abc import Iterator, Set
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import pandas as pd
import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]

from secagg.data.tables.cells import NUMBER, TEXT, CellError, normalise, quoted
from secagg.protocol.policy import Reading

SEPARATORS = ",;\t|"
HEAD_LINES = 100  # how far down the header is looked for
CHUNK_CELLS = 400_000

_TOTALS = r"(?:grand )?(?:totals?|sum|average|mean):?"


@dataclass(frozen=True)
class Layout:
    separator: str
    line: int
    header: list[str]


def open_text(path: Path, reading: Reading) -> TextIO:
    try:
        name = codecs.lookup(reading.encoding).name
        return path.open(encoding="utf-8-sig" if name == "utf-8" else name, newline="")
    except LookupError:
        raise CellError(f"data.reading.encoding: {quoted(reading.encoding)} is unknown") from None


def read_text(
    file: TextIO, reading: Reading, expected: Set[str]
) -> tuple[Layout, Iterator[pd.DataFrame]]:
    """The header is the row that has most of the expected names."""
    head = list(islice(file, HEAD_LINES + (reading.header or 0)))
    if any("\0" in line for line in head):
        raise CellError(
            f"it is not {quoted(reading.encoding)} text. Save it as CSV in UTF-8, or set "
            "data.reading.encoding"
        )
    layout = _find_layout(head, reading, expected)
    rows = _rows(chain(head[layout.line - 1 :], file), layout)
    return layout, _chunks(rows, layout)


def _find_layout(head: list[str], reading: Reading, expected: Set[str]) -> Layout:
    hint = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0], re.IGNORECASE) if head else None
    separators = reading.separator or (hint[1] if hint else SEPARATORS)
    if set(separators) & set('"\r\n'):
        raise CellError("data.reading.separator cannot be a quote or a line break")
    skip = reading.header - 1 if reading.header else int(bool(hint))
    rows = [
        row
        for separator in separators
        for row in islice(_head_rows(head, skip, separator), 1 if reading.header else None)
        if _filled(row.header)
    ]
    if not rows:
        raise CellError(
            f"line {reading.header}, which data.reading.header names, is empty"
            if reading.header
            else "it is empty"
        )

    def likeness(row: Layout) -> tuple[int, int, int]:
        names = [name for name in map(normalise, row.header) if name]
        words = sum(not NUMBER.fullmatch(name) for name in names)
        if known := len(expected & set(names)):
            return known, words, -row.line
        # The read will fail, and its message should list what the user takes for the header.
        return 0, min(words, 2), -row.line

    best = max(rows, key=likeness)
    for row in rows:
        above = row.separator == best.separator and row.line < best.line
        if above and _filled(row.header) >= max(_filled(best.header), 2):
            raise CellError(
                f"line {row.line} or line {best.line} may be the header. Set data.reading.header"
            )
    return best


def _head_rows(head: list[str], skip: int, separator: str) -> Iterator[Layout]:
    reader = csv.reader(head[skip:], delimiter=separator, skipinitialspace=True)
    line = skip + 1
    try:
        for row in reader:
            yield Layout(separator, line, row)
            line = skip + reader.line_num + 1
    except csv.Error:
        return  # a wrong separator can do this, and a real fault is met again in the full read


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _rows(lines: Iterator[str], layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row under the header with its first line, but for blank ones."""
    first = next(lines)
    spaced = f"{layout.separator} " in first
    reader = csv.reader(
        chain([first], lines), delimiter=layout.separator, skipinitialspace=spaced, strict=True
    )
    line = layout.line
    try:
        header = next(reader)
        line = layout.line + reader.line_num
        for row in reader:
            if row == header:
                raise CellError(f"line {line} repeats the header. Delete it")
            if any(map(str.strip, row)):
                yield line, row
            line = layout.line + reader.line_num
    except csv.Error:
        raise CellError(
            f"line {line} has a quote that is not closed where its cell ends, or an overlong "
            "cell. Correct it, or check data.reading.separator"
        ) from None


def _chunks(rows: Iterator[tuple[int, list[str]]], layout: Layout) -> Iterator[pd.DataFrame]:
    named = [place for place, name in enumerate(layout.header) if name.strip()]
    needed = named[-1] + 1
    if (model := next(rows, None)) is None:
        return
    # Rows may differ from the header by empty cells at the end, but only if all do. In one row
    # alone, a separator too many may have moved its cells.
    width = len(model[1])
    if width < needed or _filled(model[1][len(layout.header) :]):
        raise _ragged(*model, layout)
    rows = chain([model], rows)
    totals: list[int] = []
    last = 0
    while True:
        starts: list[int] = []
        cells: list[str] = []  # flat, since a list for each row keeps the garbage collector busy
        for line, row in islice(rows, max(CHUNK_CELLS // width, 1)):
            if len(row) != width:
                raise _ragged(*(model if len(row) == len(layout.header) else (line, row)), layout)
            starts.append(line)
            cells += row
        if not starts:
            break
        flat = pd.array(pa.array(cells, pa.large_string()), TEXT)
        lines = pd.Index(starts, name="line")
        frame = pd.DataFrame({place: flat[place::width] for place in range(width)}, lines)
        for place in range(needed, width):
            if len(stray := lines[frame[place].str.strip() != ""]):
                raise CellError(
                    f"line {stray[0]} has a cell in column {place + 1}, which has no name. Name "
                    "the column, or check the row and data.reading.separator"
                )
        leading = frame[named[0]].str.strip().str.lower()
        totals += lines[leading.str.fullmatch(_TOTALS)][:2].tolist()
        last = lines[-1]
        yield frame.iloc[:, :needed]
    # A category called "total" is unlikely to be in the last row and in no other.
    if totals == [last]:
        raise CellError(f"line {last} looks like a row of totals. Delete it, or move it up if not")


def _ragged(line: int, row: list[str], layout: Layout) -> CellError:
    return CellError(
        f"line {line} has {len(row)} cells, and the header on line {layout.line} has "
        f"{len(layout.header)}. Correct or delete the row, or set data.reading.separator or "
        "data.reading.header"
    )
