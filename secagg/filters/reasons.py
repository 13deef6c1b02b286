"""The figures in a reason. They are coarse, since a coordinator reads them even with a referee."""


def times(ratio: float) -> str:
    return f"{ratio:.1f}×" if ratio <= 100 else "over 100×"


def too_long(ratio: float) -> str:
    return f"update {times(ratio)} the median length"
