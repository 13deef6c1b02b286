"""Replies to `evaluate` and `query`, which travel in the clear and so may hold very little."""

import math
from collections import Counter
from collections.abc import Mapping

from flwr.app import ArrayRecord, RecordDict

_SCALAR_BYTES = 8
_MAX_NAME = 64


def excess(content: RecordDict, limit: int) -> str | None:
    """What makes a reply more than a few scalars, if anything does."""
    count = 0
    for key, record in content.items():
        if isinstance(record, ArrayRecord):
            return "its reply holds arrays, which leave a site only through training"
        if any(len(name) > _MAX_NAME for name in (key, *record)):
            return f"its reply has a name longer than {_MAX_NAME} characters"
        count += max(1, sum(map(_scalars, record.values())))
    if count > limit:
        return f"its reply holds {count} scalars, and the plan's max_scalars is {limit}"
    return None


def scalars_with_names(content: RecordDict) -> int:
    """Return the size of a reply with no arrays. A name can carry as much as any other text."""
    parts = ([key, *record, *record.values()] for key, record in content.items())
    return sum(map(_scalars, parts))


def _scalars(value: object) -> int:
    if isinstance(value, list):
        return max(1, sum(map(_scalars, value)))
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        return max(1, math.ceil(len(value) / _SCALAR_BYTES))
    return max(1, math.ceil(value.bit_length() / 64)) if isinstance(value, int) else 1


def odd_scores(replies: Mapping[int, RecordDict], weight_key: str) -> dict[int, str]:
    """Replies to `evaluate` on which a strategy would raise, ending the run for everyone."""
    odd = {}
    for node, content in replies.items():
        weights = [record.get(weight_key, 1) for record in content.metric_records.values()]
        if any(isinstance(weight, list) or not 0 < weight < math.inf for weight in weights):
            odd[node] = f"its {weight_key!r} is not a positive number"
    # Sites with no test rows may be the most, and have no say in what the scores are called.
    outlines = {node: _outline(content) for node, content in replies.items() if node not in odd}
    usual = Counter(outlines.values()).most_common(1)
    misfits = [node for node, outline in outlines.items() if outline != usual[0][0]]
    return odd | dict.fromkeys(misfits, "its scores are not named and shaped like the other sites'")


def _outline(content: RecordDict) -> frozenset[object]:
    return frozenset(
        (
            key,
            frozenset((name, len(v) if isinstance(v, list) else None) for name, v in each.items()),
        )
        for key, each in content.metric_records.items()
    )
