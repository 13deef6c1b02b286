"""Finds classes and categories that sites spell in two ways, and says who has which."""

from collections import defaultdict
from collections.abc import Iterable

from secagg.data.tables.cells import MAX_LISTED, listed
from secagg.errors import printable

Holders = dict[str, set[str]]  # for each value, the files or sites that have it


def spelt_twice(holders: Holders) -> str | None:
    """Describe the values that differ only by a stop or by quotes, if there are any."""
    alike = defaultdict(list)
    for value in holders:
        alike[value.rstrip(".,;:!").strip("'\" ")].append(value)
    twins = [value for values in alike.values() if len(values) > 1 for value in values]
    return f"values that differ only in punctuation: {_who_has(twins, holders)}" if twins else None


def unshared(holders: Holders) -> str | None:
    """Describe the values if sites have equally many and none in common, as y/n and yes/no."""
    everyone = set[str]().union(*holders.values())
    sets = {frozenset(value for value in holders if site in holders[value]) for site in everyone}
    widest = [own for own in sets if not any(own < other for other in sets)]
    size = len(holders) / len(widest)
    if len(widest) > 1 and size > 1 and all(len(own) == size for own in widest):
        return f"other values at some sites than at the rest: {_who_has(holders, holders)}"
    return None


def _who_has(values: Iterable[str], holders: Holders) -> str:
    by_holders = defaultdict(list)
    for value in sorted(values):
        by_holders[tuple(sorted(holders[value]))].append(value)
    return "; ".join(
        f"{listed(own)} in {', '.join(map(printable, who[:MAX_LISTED]))}"
        for who, own in by_holders.items()
    )
