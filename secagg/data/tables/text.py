"""Finds the table in a CSV or TSV file, and hands over its rows as text.

The csv module splits the rows. pandas.read_csv would fill up a short row without a word. Both it
and pyarrow.csv would join the rows between two stray quotes, and neither gives a row's line.
"""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]

from secagg.data.tables.cells import NUMBER, TEXT, CellError, normalise, quoted
from secagg.protocol.policy import Reading

SEPARATORS = ",;\t|"
HEAD_LINES = 100  # how far down the header is looked for
CHUNK_CELLS = 400_000
FEWEST_ROWS = 2000  # in a chunk, since each of its columns has a fixed cost
IF_HEADLESS = ". If it has no header, list its columns in data.reading.names"

_TOTALS = r"(?:grand )?(?:totals?|sum|average|mean):?"

Row = tuple[int, list[str]]  # its first line, and its cells


@dataclass(frozen=True)
class Layout:
    """A layout says how a file's rows are split, and which line is its header."""

    separator: str
    line: int  # of the header, or of the first row if the config gives the names
    header: list[str]
    in_file: bool = True  # whether the header is


def open_text(path: Path, reading: Reading) -> TextIO:
    """Open a file in the encoding that the config names, skipping UTF-8's byte-order mark."""
    try:
        name = codecs.lookup(reading.encoding).name
        return path.open(encoding="utf-8-sig" if name == "utf-8" else name, newline="")
    except LookupError:
        raise CellError(f"data.reading.encoding: {quoted(reading.encoding)} is unknown") from None


def read_text(
    file: TextIO, reading: Reading, expected: Set[str]
) -> tuple[Layout, Iterator[pd.DataFrame]]:
    """Return the file's layout, and the rows under its header, some thousand at a time."""
    head = list(islice(file, HEAD_LINES + (reading.header or 0)))
    if any("\0" in line for line in head):
        raise CellError(
            f"it is not {quoted(reading.encoding)} text. Save it as CSV in UTF-8, or set "
            "data.reading.encoding"
        )
    layout = _find_layout(head, reading, expected)
    lines = chain(head[layout.line - 1 :], file)
    spaced = f"{layout.separator} " in head[layout.line - 1]
    rows = _split(
        lines, layout.line, delimiter=layout.separator, skipinitialspace=spaced, strict=True
    )
    if not layout.in_file:
        rows = chain([(0, layout.header)], rows)
    elif reading.names and reading.header:
        layout = replace(layout, header=reading.names)
    return layout, _chunks(_checked(rows, layout), layout)


def _find_layout(head: list[str], reading: Reading, expected: Set[str]) -> Layout:
    """Try each separator on each of the first lines, and return the likeliest header.

    That is the row with the most of the expected names. csv.Sniffer cannot skip a title.
    """
    hint = re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', head[0], re.IGNORECASE) if head else None
    separators = reading.separator or (hint[1] if hint else SEPARATORS)
    if set(separators) & set('"\r\n'):
        raise CellError("data.reading.separator cannot be a quote or a line break")
    skip = reading.header - 1 if reading.header else int(bool(hint))
    rows = []
    for separator in separators:
        split = _split(head[skip:], skip + 1, delimiter=separator, skipinitialspace=True)
        # A wrong separator can cause an error, and a real fault is met again in the full read.
        with suppress(CellError):
            for line, cells in islice(split, 1 if reading.header else None):
                if _filled(cells):
                    rows.append(Layout(separator, line, cells))
    if not rows:
        raise CellError(
            f"line {reading.header}, which data.reading.header names, is empty"
            if reading.header
            else "it is empty"
        )
    given = set(map(normalise, reading.names))
    if given and not reading.header:
        rows = [
            row for row in rows if 2 * len(given & set(map(normalise, row.header))) > len(given)
        ] or [_with_names(rows, reading.names)]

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
                f"{IF_HEADLESS}"
            )
    return best


def _with_names(rows: list[Layout], names: list[str]) -> Layout:
    """Return the layout of a file with no header: it begins at the first row below any title."""
    widest = max(rows, key=lambda row: _filled(row.header))
    own = [row for row in rows if row.separator == widest.separator]
    first = next(row for row in own if _filled(row.header) > 1 or row is widest)
    if len(first.header) < len(names) or _filled(first.header[len(names) :]):
        raise CellError(
            f"line {first.line} has {len(first.header)} cells, and data.reading.names has "
            f"{len(names)}. Name each column, in order, or check data.reading.separator"
        )
    return replace(first, header=names, in_file=False)


def _split(lines: Iterable[str], first: int, **dialect: Any) -> Iterator[Row]:
    """Yield each row with the line on which it starts. A quoted cell may span several lines."""
    reader = csv.reader(lines, **dialect)
    line = first
    try:
        for row in reader:
            yield line, row
            line = first + reader.line_num
    except csv.Error:
        raise CellError(
            f"line {line} has a quote that is not closed where its cell ends, or an overlong "
            "cell. Correct it, or check data.reading.separator"
        ) from None


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _checked(rows: Iterator[Row], layout: Layout) -> Iterator[Row]:
    """Yield the rows under the header but for blank ones, and refuse one that does not fit it."""
    _, header = next(rows)
    first: Row | None = None
    for line, row in rows:
        if row == header:
            raise CellError(f"line {line} repeats the header. Delete it")
        if not any(map(str.strip, row)):
            continue
        # Rows may differ from the header by empty cells at the end, but only if all do. In one row
        # alone, a separator too many may have moved its cells.
        if first is None:
            first = line, row
            if _filled(layout.header[len(row) :] + row[len(layout.header) :]):
                raise _ragged(line, row, layout)
        elif len(row) != len(first[1]):
            raise _ragged(*(first if len(row) == len(layout.header) else (line, row)), layout)
        yield line, row


def _chunks(rows: Iterator[Row], layout: Layout) -> Iterator[pd.DataFrame]:
    """Yield the rows as frames of text that are indexed by line, and refuse a row of totals."""
    leading = next(place for place, name in enumerate(layout.header) if name.strip())
    totals: list[int] = []
    for first in rows:
        lines, width = [], len(first[1])
        cells: list[str] = []  # flat, since a list for each row keeps the garbage collector busy
        packed: list[Any] = []
        for line, row in chain([first], islice(rows, max(CHUNK_CELLS // width, FEWEST_ROWS))):
            lines.append(line)
            cells += row
            if len(cells) > CHUNK_CELLS:
                packed, cells = [*packed, pa.array(cells, pa.large_string())], []
        joined = pa.concat_arrays([*packed, pa.array(cells, pa.large_string())])
        flat = pd.array(joined, TEXT)  # faster than pandas alone
        index = pd.Index(lines, name="line")
        frame = pd.DataFrame({place: flat[place::width] for place in range(width)}, index)
        totals += list(index[frame[leading].str.strip().str.lower().str.fullmatch(_TOTALS)][:2])
        yield frame
    # A category called "total" is unlikely to be in the last row and in no other.
    if totals and totals[0] == line:
        raise CellError(f"line {line} looks like a row of totals. Delete it, or move it up if not")


def _ragged(line: int, row: list[str], layout: Layout) -> CellError:
    header = f"the header on line {layout.line}" if layout.in_file else "data.reading.names"
    return CellError(
        f"line {line} has {len(row)} cells, and {header} has {len(layout.header)}. Correct or "
        "delete the row, or set data.reading.separator or data.reading.header"
    )
