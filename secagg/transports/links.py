"""Each site's reply times and bytes, and the lasting jumps in them. A flag excludes nobody."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial
from statistics import median
from typing import Literal, Self

from pydantic import BaseModel

from secagg.protocol.coordinator.exchange import Reply
from secagg.protocol.wire import Packet

LASTING = 3  # rounds
FACTOR = 3

_REMEMBERED = 20 + LASTING
# Each measure, the smallest jump in it that matters, and its words.
_MEASURES = (
    ("seconds", 1.0, "taken {:.1f} s", "{:.1f} s"),
    ("reply_bytes", 65_536, "had {:,.0f} bytes", "{:,.0f}"),
)


class Trip(BaseModel):
    """One request and its reply: how long it took, and how many bytes went each way."""

    site: str
    step: str
    seconds: float
    request_bytes: int
    reply_bytes: int  # 0 if no reply came

    @classmethod
    def of(cls, site: str, request: Packet, reply: Reply, started: float) -> Self:
        return cls(
            site=site,
            step=str(request.step),
            seconds=round(time.monotonic() - started, 3),
            request_bytes=request.size,
            reply_bytes=reply.size if isinstance(reply, Packet) else 0,
        )


class LinkReport(BaseModel):
    """One round's trips and flags, as a line of links.jsonl."""

    format: Literal[1] = 1
    round: int
    seconds: float = 0.0  # of the whole round, with its training and scoring
    trips: list[Trip]
    flags: dict[str, str]


class LinkWatch:
    """Remembers recent trips, and flags a site whose replies have become slower or larger."""

    def __init__(self) -> None:
        self._history: dict[tuple[str, str], deque[Trip]] = defaultdict(
            partial(deque, maxlen=_REMEMBERED)
        )
        self._flagged: set[str] = set()
        self.newly_flagged: list[str] = []

    def report(self, round_: int, trips: Iterable[Trip]) -> LinkReport:
        trips = list(trips)
        flags = {}
        # A round that was repeated counts once. A missing reply is reported as an exclusion.
        answered = {(trip.site, trip.step): trip for trip in trips if trip.reply_bytes}
        for (site, step), trip in answered.items():
            self._history[site, step].append(trip)
            if jump := _jump(list(self._history[site, step])):
                flags[site] = f"its replies to {step} have {jump}"
        self.newly_flagged = sorted(flags.keys() - self._flagged)
        self._flagged = set(flags)
        return LinkReport(round=round_, trips=trips, flags=flags)


def _jump(history: list[Trip]) -> str | None:
    """It lapses once the new level is the usual one."""
    if len(history) < 2 * LASTING:
        return None
    for measure, smallest, now_words, before_words in _MEASURES:
        values = [getattr(trip, measure) for trip in history]
        before, now = median(values[:-LASTING]), min(values[-LASTING:])
        if now > max(FACTOR * before, before + smallest):
            return (
                f"{now_words.format(now)} or more for {LASTING} rounds, "
                f"against {before_words.format(before)} before"
            )
    return None
