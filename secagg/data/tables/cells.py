"""Says what a table's cells mean: a name, a category, a number or nothing.

Arrow converts numbers, but a pattern checks how they are written. Told that a comma groups
thousands, pandas.read_csv would read 1,5 as 15 without a word.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa  # type: ignore[import-untyped, unused-ignore]
import pyarrow.compute as pc  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

from secagg.errors import ConfigError, printable
from secagg.protocol.policy import Reading

Cells: TypeAlias = pd.Series  # part of one column, named after it and indexed by line or row
Mask = NDArray[np.bool_]

TEXT = pd.StringDtype("pyarrow")
# These are empty only among numbers: as text, each may be a real category.
NOT_AVAILABLE = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
MAX_QUOTED = 40
MAX_LISTED = 30

_CORRECT = "Correct it, or add it to data.reading.missing"
_SPACERS = " '\u2019\u00a0\u2009\u202f"
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
# The minus sign, and the full-width forms that East Asian keyboards type.
_NARROW = {ord("−"): "-"} | {0xFEE0 + code: chr(code) for code in range(33, 127)} | _INVISIBLE
_OTHER = {".": ",", ",": "."}
_WRITTEN_WITH = {
    mark: rf"[+-]?(?:(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_SPACERS}][0-9]{{3}})+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?|(?i:inf|infinity))"
    for mark, other in _OTHER.items()
}
NUMBER = re.compile("|".join(_WRITTEN_WITH.values()))
_SURELY_A_POINT = re.compile(r"-?(0\.[0-9]+|[0-9]+\.([0-9]{1,2}|[0-9]{4,}))")
_PEEK = 32  # cells in which that is looked for, before the slower patterns are tried
_DECIMAL = re.compile(r"(-?[0-9]+)(?:\.|,(?![0-9]{3}$))([0-9]+)")


class CellError(ConfigError):
    """A table has a fault. `open_sheet` puts the file's name in front of the message."""


def normalise(text: str) -> str:
    """Return a name without the differences of letter case, spacing and Unicode form."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(folded.translate(_INVISIBLE).split())


def category(text: str) -> str:
    """Return the one spelling of a category or a class, in which 1.0 is the same as 1."""
    text = normalise(text).replace("−", "-")
    if parts := _DECIMAL.fullmatch(text):
        return f"{parts[1]}.{parts[2]}" if parts[2].strip("0") else parts[1]
    return text


def in_order(categories: Iterable[str]) -> list[str]:
    """Return the categories sorted: by value if all are numbers, and otherwise as text."""
    ordered = sorted(categories)
    if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", each) for each in ordered):
        ordered.sort(key=float)
    return ordered


def quoted(cell: object) -> str:
    text = str(cell)
    return f'"{printable(text[:MAX_QUOTED])}{"..." if len(text) > MAX_QUOTED else ""}"'


def listed(names: Iterable[str]) -> str:
    shown = [quoted(name) for name in islice(names, MAX_LISTED + 1)]
    return ", ".join(shown[:MAX_LISTED]) + (", ..." if len(shown) > MAX_LISTED else "")


def locate(cells: Cells, where: Mask) -> str:
    """Return the line, the column and the text of the first cell that the mask selects."""
    first = int(where.argmax())
    place = f"{cells.index.name} {cells.index[first]}, column {quoted(cells.name)}"
    return f"{place}: {quoted(as_text(cells).iloc[first])}"


def refuse(cells: Cells, wrong: Mask, fault: str) -> None:
    """Raise an error that points to the first wrong cell, if there is one."""
    if wrong.any():
        raise CellError(f"{locate(cells, wrong)} {fault}")


def as_text(cells: Cells) -> Cells:
    return cells.astype(TEXT).fillna("")


def as_categories(cells: Cells, reading: Reading) -> Cells:
    """Return each cell in its one spelling, which is "" for a cell that has no value."""
    spelt = _respell(as_text(cells), category)
    return spelt.mask(spelt.isin([category(each) for each in reading.missing]), "")


def _respell(text: Cells, change: Callable[[str], str]) -> Cells:
    """Return what `text.map(change)` would, with one call for each distinct spelling."""
    codes, spellings = pd.factorize(text)
    return pd.Series(pd.array(list(map(change, spellings.tolist())), TEXT).take(codes), text.index)


def numbers_and_texts(cells: Cells, reading: Reading) -> tuple[Mask, Mask]:
    """Return which cells are numbers, and which are text. Among numbers, the rest are empty."""
    if _is_typed(cells):
        return ~np.isnan(_typed(cells, reading)), np.zeros(len(cells), bool)
    text, filled = _trimmed(cells, reading)
    numbers = filled if _plain(text, filled) is not None else filled & _match(text, NUMBER.pattern)
    return numbers, _unexplained(text, filled & ~numbers, reading)


class NumberReader:
    """A number reader turns one column into floats, a chunk at a time.

    What 1,234 means may only be shown by a later cell or by another column. Such a cell is read as
    a fraction, and `settle` corrects it at the end.
    """

    def __init__(self, reading: Reading, advice: str) -> None:
        self.mark: str | None = reading.decimal
        self._reading = reading
        self._advice = advice  # what to do if the column holds text
        self._because = "data.reading.decimal"
        self._rows = 0
        self._open: list[tuple[int, str, Mask]] = []  # first row, mark, cells read as fractions
        self._first_open = ""

    def read(self, cells: Cells) -> NDArray[np.float64]:
        """Return the next chunk's cells as floats, with NaN for an empty one."""
        values = _typed(cells, self._reading) if _is_typed(cells) else self._parse(cells)
        refuse(cells, np.isinf(values), f"is infinite. {_CORRECT}")
        self._rows += len(cells)
        return values

    def settle(self, values: NDArray[np.float64], marks: set[str], separator: str | None) -> None:
        """Correct the whole column in place, given the decimal marks of the file's columns."""
        if separator == "," and any(mark == "." for _, mark, _ in self._open):
            marks = marks | {"."}  # where the comma is the decimal mark, it is not the separator
        if self._open and self.mark is None and len(marks) != 1:
            raise CellError(
                f"{self._first_open} may have a decimal mark or a thousands mark. Set "
                'data.reading.decimal to "." or ","'
            )
        for start, mark, where in self._open:
            if mark != (self.mark or min(marks)):
                part = values[start : start + len(where)]
                part[where] = np.rint(part[where] * 1000)

    def _parse(self, cells: Cells) -> NDArray[np.float64]:
        text, filled = _trimmed(cells, self._reading)
        if (values := _plain(text, filled)) is not None:
            first = zip(text.iloc[:_PEEK].tolist(), filled, strict=False)
            telling = np.array([has and bool(_SURELY_A_POINT.fullmatch(t)) for t, has in first])
            if self.mark is None and telling.any():
                self.mark, self._because = ".", locate(cells, telling)
            if self.mark == "." or not text.str.contains(".", regex=False).any():
                return values
        fits = {mark: filled & _match(text, form) for mark, form in _WRITTEN_WITH.items()}
        numbers = fits["."] | fits[","]
        texts = _unexplained(text, filled & ~numbers, self._reading)
        refuse(cells, texts, f"is not a number. {_CORRECT} if it means no value. {self._advice}")
        if self.mark is None and (telling := fits["."] != fits[","]).any():
            self.mark = "." if fits["."][telling.argmax()] else ","
            self._because = locate(cells, telling)
        if self.mark is None:
            self._leave_open(cells, text, numbers)
        else:
            refuse(
                cells,
                numbers & ~fits[self.mark],
                f'does not fit the decimal mark "{self.mark}" (from {self._because}). Write the '
                "column one way, as data.reading.decimal says if set",
            )
            text = text.str.replace(_OTHER[self.mark], "")
        return _floats(
            text.str.replace(",", ".").str.replace(f"[{_SPACERS}]", "", regex=True), numbers
        )

    def _leave_open(self, cells: Cells, text: Cells, numbers: Mask) -> None:
        """Note the cells that may have a decimal mark or a thousands mark, for `settle`."""
        for mark in _OTHER:
            if (where := numbers & text.str.contains(mark, regex=False).to_numpy(bool)).any():
                self._open.append((self._rows, mark, where))
                self._first_open = self._first_open or locate(cells, where)


def _is_typed(cells: Cells) -> bool:
    return cells.dtype.kind in "iuf"


def _typed(cells: Cells, reading: Reading) -> NDArray[np.float64]:
    values = cells.to_numpy(np.float64, na_value=np.nan, copy=True)
    missing = pd.to_numeric(pd.Series([category(each) for each in reading.missing]), "coerce")
    values[np.isin(values, missing.to_numpy(np.float64))] = np.nan
    return values


def _trimmed(cells: Cells, reading: Reading) -> tuple[Cells, Mask]:
    """Return the cells as plain text, and which are not blank or a number listed as missing."""
    text = as_text(cells).str.strip()
    # Numbers are not normalised in full, which would turn 10² into 102.
    if not pc.all(pc.string_is_ascii(pa.array(text))).as_py():
        text = _respell(text, lambda each: each.translate(_NARROW))
    filled = (text != "").to_numpy(bool)
    for spelling in filter(NUMBER.fullmatch, map(category, reading.missing)):
        zeros = r"(?:\.0+|,00?)?" if spelling.lstrip("-").isdigit() else ""
        form = re.escape(spelling).replace(r"\.", "[.,]")
        filled = filled & ~_match(text, f"(?i:{form}){zeros}")
    return text, filled


def _unexplained(text: Cells, others: Mask, reading: Reading) -> Mask:
    """Return those of the `others` that are no spelling of an empty cell."""
    odd = others.copy()
    if odd.any():
        spelt = as_categories(text[others], reading)
        odd[others] = ~spelt.isin(["", *NOT_AVAILABLE]).to_numpy(bool)
    return odd


def _match(text: Cells, pattern: str) -> Mask:
    return np.asarray(text.str.fullmatch(f"(?:{pattern})"), bool)


def _plain(text: Cells, filled: Mask) -> NDArray[np.float64] | None:
    """Return the floats quickly if all are written as a program writes them, or else None."""
    try:
        _floats(text.iloc[:16], filled[:16])  # Arrow is slow to fail on a whole column of text
        values = _floats(text, filled)
    except pa.ArrowInvalid:
        return None
    return None if np.isnan(values[filled]).any() else values


def _floats(text: Cells, where: Mask) -> NDArray[np.float64]:
    # Arrow rounds correctly, which pandas.to_numeric does not, and makes no Python strings.
    values = np.full(len(text), np.nan)
    values[where] = pa.array(text).filter(pa.array(where)).cast(pa.float64()).to_numpy()
    return values
