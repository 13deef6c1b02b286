"""What a table's cells mean: a name, a category, a number or nothing."""

import re
import unicodedata
from collections.abc import Iterable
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

_SPACERS = " '\u2019\u00a0\u2009\u202f"
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
# The minus sign, and the full-width forms that East Asian keyboards type.
_NARROW = {ord("−"): "-"} | {0xFEE0 + code: chr(code) for code in range(33, 127)} | _INVISIBLE
_OTHER = {".": ",", ",": "."}
_WRITTEN_WITH = {
    mark: rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_SPACERS}][0-9]{{3}})+)"
    rf"(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    for mark, other in _OTHER.items()
}
NUMBER = re.compile(rf"(?:{_WRITTEN_WITH['.']}|{_WRITTEN_WITH[',']}|[+-]?(?i:inf|infinity))")
_DECIMAL = re.compile(r"(-?[0-9]+)(?:\.|,(?![0-9]{3}$))([0-9]+)")


class CellError(ConfigError):
    """A fault in a table. Whoever knows the file puts its name in front."""


def normalise(text: str) -> str:
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(folded.translate(_INVISIBLE).split())


def category(text: str) -> str:
    """One spelling for a category or a class. A program that saves 1 as 1.0 means the same."""
    text = normalise(text).replace("−", "-")
    if parts := _DECIMAL.fullmatch(text):
        return f"{parts[1]}.{parts[2]}" if parts[2].strip("0") else parts[1]
    return text


def in_order(categories: Iterable[str]) -> list[str]:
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
    """Point to the first of these cells."""
    first = int(where.argmax())
    place = f"{cells.index.name} {cells.index[first]}, column {quoted(cells.name)}"
    return f"{place}: {quoted(as_text(cells).iloc[first])}"


def as_text(cells: Cells) -> Cells:
    return cells.astype(TEXT).fillna("")


def as_categories(cells: Cells, reading: Reading) -> Cells:
    """Each cell in its one spelling, which is "" for an empty one."""
    missing = {category(each) for each in reading.missing}
    codes, spellings = pd.factorize(as_text(cells))
    distinct = ["" if each in missing else each for each in map(category, spellings.tolist())]
    return pd.Series(pd.array(distinct, TEXT).take(codes), cells.index, name=cells.name)


def kinds(cells: Cells, reading: Reading) -> tuple[Mask, Mask]:
    """Which cells are numbers, and which are text. The rest would be empty among numbers."""
    if _is_typed(cells):
        return ~np.isnan(_typed(cells, reading)), np.zeros(len(cells), bool)
    text, filled = _trimmed(cells, reading)
    numbers = filled if _plain(text, filled) is not None else filled & _match(text, NUMBER.pattern)
    return numbers, _unexplained(text, filled & ~numbers, reading)


class NumberReader:
    """Reads one column. What 1,234 means may only be settled by a later cell or another column."""

    def __init__(self, reading: Reading, otherwise: str) -> None:
        self.mark: str | None = reading.decimal
        self._reading = reading
        self._otherwise = otherwise  # what to do if the column does not hold numbers
        self._because = "data.reading.decimal"
        self._rows = 0
        self._open: list[tuple[int, str, Mask]] = []  # first row, mark, cells read as fractions
        self._first_open = ""

    def read(self, cells: Cells) -> NDArray[np.float64]:
        values = _typed(cells, self._reading) if _is_typed(cells) else self._parse(cells)
        if (infinite := np.isinf(values)).any():
            raise CellError(
                f"{locate(cells, infinite)} is infinite. Correct it, or add it to "
                "data.reading.missing"
            )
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
        whole = self.mark != "." and not text.str.contains(".", regex=False).any()
        if (self.mark == "." or whole) and (values := _plain(text, filled)) is not None:
            return values
        fits = {mark: filled & _match(text, form) for mark, form in _WRITTEN_WITH.items()}
        numbers = fits["."] | fits[","]
        if (odd := _unexplained(text, filled & ~numbers, self._reading)).any():
            infinite = NUMBER.fullmatch(text.iloc[int(odd.argmax())])
            raise CellError(
                f"{locate(cells, odd)} is {'infinite' if infinite else 'not a number'}. Correct "
                f"it, or add it to data.reading.missing if it means no value{self._otherwise}"
            )
        if self.mark is None and (telling := fits["."] != fits[","]).any():
            self.mark = "." if fits["."][telling.argmax()] else ","
            self._because = locate(cells, telling)
        if self.mark is None:
            self._leave_open(cells, text, numbers)
            text = text.str.replace(",", ".", regex=False)
        elif (wrong := numbers & ~fits[self.mark]).any():
            raise CellError(
                f'{locate(cells, wrong)} does not fit the decimal mark "{self.mark}" (from '
                f"{self._because}). Write the column one way, as data.reading.decimal says if set"
            )
        else:
            text = text.str.replace(_OTHER[self.mark], "", regex=False)
            text = text.str.replace(",", ".", regex=False)
        return _floats(text.str.replace(f"[{_SPACERS}]", "", regex=True), numbers)

    def _leave_open(self, cells: Cells, text: Cells, numbers: Mask) -> None:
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
    """Numbers are not normalised in full, which would turn 10² into 102."""
    text = as_text(cells).str.strip()
    if not pc.all(pc.string_is_ascii(pa.array(text))).as_py():
        codes, spellings = pd.factorize(text)
        narrow = pd.array([each.translate(_NARROW) for each in spellings.tolist()], TEXT)
        text = pd.Series(narrow.take(codes), text.index, name=text.name)
    filled = (text != "").to_numpy(bool)
    for spelling in map(category, reading.missing):
        if NUMBER.fullmatch(spelling):
            zeros = r"(?:\.0+|,00?)?" if spelling.lstrip("-").isdigit() else ""
            form = re.escape(spelling).replace(r"\.", "[.,]")
            filled = filled & ~_match(text, f"(?i:{form}){zeros}")
    return text, filled


def _unexplained(text: Cells, others: Mask, reading: Reading) -> Mask:
    """Those of the cells that are no spelling of an empty one."""
    odd = others.copy()
    if odd.any():
        spelt = as_categories(text[others], reading)
        odd[others] = ~spelt.isin(["", *NOT_AVAILABLE]).to_numpy(bool)
    return odd


def _match(text: Cells, pattern: str) -> Mask:
    return np.asarray(text.str.fullmatch(f"(?:{pattern})"), bool)


def _plain(text: Cells, filled: Mask) -> NDArray[np.float64] | None:
    """The quick way, for cells that are all written as a program writes numbers."""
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
