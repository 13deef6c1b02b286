"""Predictions as a CSV file that is safe to open in a spreadsheet."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from secagg.federation.disk_store import write_public

_FORMULA = r"\s*[=+\-@]|[\t\r]"
_NEGATIVE_NUMBER = r"-[0-9]+(?:\.[0-9]+)?"


def write_predictions(
    path: Path, identifiers: pd.DataFrame, columns: Mapping[str, NDArray[Any]]
) -> None:
    parts = [cells.reset_index(drop=True) for _, cells in identifiers.items()]
    parts += [pd.Series(cells) for cells in columns.values()]
    header = _inert(pd.Series([*identifiers.columns, *columns]))
    frame = pd.concat([_inert(cells) for cells in parts], axis=1)
    # With this line ending, a cell that holds either of its characters is quoted.
    text = frame.to_csv(index=False, header=list(header), lineterminator="\r\n")
    # Without the mark, Excel takes UTF-8 for the system's code page.
    write_public(path, text.encode("utf-8-sig"))


def _inert(cells: "pd.Series[Any]") -> "pd.Series[Any]":
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells
    text = cells.astype("string").fillna("")
    runs = text.str.match(f"(?:{_FORMULA})") & ~text.str.fullmatch(_NEGATIVE_NUMBER)
    return text.mask(runs, "'" + text)
