"""Predictions as a CSV file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from secagg.storage.spreadsheet import write_csv


def write_predictions(
    path: Path, identifiers: pd.DataFrame, columns: Mapping[str, NDArray[Any]]
) -> None:
    copied = (cells.astype(object).where(cells.notna(), "") for _, cells in identifiers.items())
    rows = zip(*copied, *(cells.tolist() for cells in columns.values()), strict=True)
    write_csv(path, [*identifiers.columns, *columns], rows)
