"""Hiding small counts, and enough others that no subtraction in the table gives one back."""

import numpy as np

from secagg.tensors.layout import Array


def hidden_in(table: Array, least: int, whole_rows: Array | None = None) -> Array:
    """Return which counts to hide. The first row and the first column hold the others' totals."""
    hidden = (table > 0) & (table < least)
    if whole_rows is not None:
        hidden[whole_rows] = True
    lines = [*zip(table, hidden, strict=True), *zip(table.T, hidden.T, strict=True)]
    while any([_hide_another(counts, mask, least) for counts, mask in lines]):  # noqa: C419
        pass
    return np.asarray(hidden)


def _hide_another(counts: Array, hidden: Array, least: int) -> bool:
    """Hide the smallest other count of a line whose total would show a small one."""
    shows = hidden.sum() == 1 or (not hidden[0] and 0 < counts[hidden].sum() < least)
    others = np.flatnonzero(~hidden & (counts > 0))[::-1]  # the total last
    if shows and len(others):
        hidden[others[counts[others].argmin()]] = True
    return bool(shows and len(others))


def merged(counts: Array, least: int) -> list[range]:
    """Return runs of a histogram's bins, each empty or with at least `least`, and no empty end."""
    filled, runs = np.flatnonzero(counts), list[range]()
    start = first = int(filled.min(initial=len(counts)))
    for place in range(first, int(filled.max(initial=-1)) + 1):
        if not 0 < counts[start : place + 1].sum() < least:
            runs, start = [*runs, range(start, place + 1)], place + 1
    if not counts[start:].any():
        return runs
    while runs and counts[start:].sum() < least:
        start = runs.pop().start
    return [*runs, range(start, filled[-1] + 1)]
