"""Each site's reply times, bytes and round trips, and lasting jumps. A flag excludes nobody."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from functools import partial
from statistics import median
from typing import Literal, Self

from pydantic import BaseModel

from secagg.protocol.coordinator.exchange import Reply
from secagg.protocol.wire import Packet

LASTING = 3  # rounds
FACTOR = 3

_REMEMBERED = 20 + LASTING
# The least of many round trips hardly varies, so a smaller rise than in a reply's time matters.
_RISE_FACTOR, _RISE_MICROSECONDS = 1.25, 10_000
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
    round_trip_microseconds: dict[str, int] = {}  # each site's least, where the engine measures it


class LinkWatch:
    """Remembers recent trips, and flags a site whose replies have become slower or larger."""

    def __init__(self) -> None:
        self._history: dict[tuple[str, str], deque[Trip]] = defaultdict(
            partial(deque, maxlen=_REMEMBERED)
        )
        self._least: dict[str, deque[int]] = defaultdict(partial(deque, maxlen=_REMEMBERED))
        self._flagged: set[str] = set()
        self.newly_flagged: list[str] = []

    def report(
        self, round_: int, trips: Iterable[Trip], round_trips: Mapping[str, int] | None = None
    ) -> LinkReport:
        trips, least = list(trips), dict(round_trips or {})
        flags = {}
        # A round that was repeated counts once. A missing reply is reported as an exclusion.
        answered = {(trip.site, trip.step): trip for trip in trips if trip.reply_bytes}
        for (site, step), trip in answered.items():
            self._history[site, step].append(trip)
            if jump := _jump(list(self._history[site, step])):
                flags[site] = f"its replies to {step} have {jump}"
        for site, microseconds in least.items():
            self._least[site].append(microseconds)
            if risen := _rise(list(self._least[site]), _RISE_FACTOR, _RISE_MICROSECONDS):
                before, now = (f"{each / 1000:.1f} ms" for each in risen)
                flags[site] = f"its least round trip has {_lasted(f'been {now}', before)}"
        self.newly_flagged = sorted(flags.keys() - self._flagged)
        self._flagged = set(flags)
        return LinkReport(round=round_, trips=trips, flags=flags, round_trip_microseconds=least)


def _jump(history: list[Trip]) -> str | None:
    for measure, smallest, now_words, before_words in _MEASURES:
        if risen := _rise([getattr(trip, measure) for trip in history], FACTOR, smallest):
            return _lasted(now_words.format(risen[1]), before_words.format(risen[0]))
    return None


def _rise(values: list[float], factor: float, smallest: float) -> tuple[float, float] | None:
    """Return the levels before and after a lasting rise. It lapses once the new one is usual."""
    if len(values) < 2 * LASTING:
        return None
    before, now = median(values[:-LASTING]), min(values[-LASTING:])
    return (before, now) if now > max(factor * before, before + smallest) else None


def _lasted(now: str, before: str) -> str:
    return f"{now} or more for {LASTING} rounds, against {before} before"
