"""The bound on distance: what a site signs, and how far away a round trip leaves room for."""

import math

from secagg.crypto.signing import VerifyingKey
from secagg.protocol.party import Party
from secagg.protocol.plan import Plan

CHALLENGE_BYTES = 32
TRIES = 8  # in a burst
WINDOW_SECONDS = 60.0  # for which a try counts
SHORTEST_PAUSE = 3.0

_LABEL = "distance"
# In a vacuum. Fibre is a third slower, but radio and hollow fibre are not.
_LIGHT_KM_PER_MICROSECOND = 0.299_792_458


def respond(site: Party, challenge: bytes) -> bytes:
    """Sign with both halves of the key. One half could be lent out, as it signs no statement."""
    return site.key.sign(_LABEL, site.plan_digest + challenge)


def verify_response(key: VerifyingKey, plan: bytes, challenge: bytes, response: bytes) -> None:
    key.verify(response, _LABEL, plan + challenge)


def pause_seconds(plan: Plan) -> float:
    """Return the time between a site's bursts. Where no round waits for them, few will do."""
    longest = WINDOW_SECONDS / 3
    return min(SHORTEST_PAUSE + len(plan.sites) / 10, longest) if plan.max_km else longest


def farthest_km(microseconds: int) -> int:
    """Return how far light goes in half a round trip. Nothing is taken off for signing."""
    return math.ceil(microseconds * _LIGHT_KM_PER_MICROSECOND / 2)


def is_within(max_km: int | None, microseconds: int | None) -> bool:
    """Return whether a round trip meets a plan's limit. A site with none meets no limit."""
    return max_km is None or (microseconds is not None and farthest_km(microseconds) <= max_km)


def in_words(microseconds: int | None) -> str:
    if microseconds is None:
        return "distance not measured"
    return (
        f"at most {farthest_km(microseconds):,} km away (round trip {microseconds / 1000:.1f} ms)"
    )
