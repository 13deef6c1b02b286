"""Which sites are near enough for a round, by the round trips that the coordinator has timed."""

import time
from collections.abc import Callable, Mapping

from pydantic import BaseModel

from secagg.crypto.signing import fingerprint
from secagg.errors import ConfigError
from secagg.protocol.distance import WINDOW_SECONDS, farthest_km, is_within, pause_seconds
from secagg.protocol.plan import Plan
from secagg.protocol.reasons import Cause, Reason

CANNOT_MEASURE = (
    'aggregation.max_km: only engine = "local" and a deployment can measure how far away sites are'
)

_GLANCE_SECONDS = 0.2
_GRACE_SECONDS = 15.0


class RoundTrip(BaseModel):
    """The least recent time in which a site's key has answered a challenge."""

    key: str  # its fingerprint
    microseconds: int


RoundTrips = Callable[[], Mapping[str, RoundTrip]]  # by site


class DistanceLimit:
    """Holds the sites of each round to the plan's limit, if it has one."""

    def __init__(self, plan: Plan, timed: RoundTrips | None) -> None:
        if plan.max_km and timed is None:
            raise ConfigError(CANNOT_MEASURE)
        self._plan, self._timed = plan, timed
        self._beyond: dict[str, Reason] = {}
        self.microseconds: dict[str, int] = {}  # what the latest round went by

    def beyond(self, keys: Mapping[str, bytes]) -> dict[str, Reason]:
        """Return the sites to leave out, given the key with which each would sign its round."""
        # A site that has just started, or was busy, gets time for more bursts. One that was out of
        # the last round has been idle, and must not hold up every round.
        deadline = time.monotonic() + pause_seconds(self._plan) + _GRACE_SECONDS
        while (found := self._look(keys)).keys() - self._beyond and time.monotonic() < deadline:
            time.sleep(_GLANCE_SECONDS)
        self._beyond = found
        return found

    def _look(self, keys: Mapping[str, bytes]) -> dict[str, Reason]:
        # An organisation can vouch for two keys in one name, and could keep the idle one near.
        self.microseconds = {
            site: trip.microseconds
            for site, trip in (self._timed() if self._timed else {}).items()
            if site in keys and trip.key == fingerprint(keys[site])
        }
        sites = self._plan.ordered(keys)
        reasons = {site: why_beyond(self._plan, self.microseconds.get(site)) for site in sites}
        return {site: Reason(why, Cause.ABSENT) for site, why in reasons.items() if why}


def why_beyond(plan: Plan, microseconds: int | None) -> str | None:
    """Return why a site with that least round trip is left out, if it is."""
    if is_within(plan.max_km, microseconds):
        return None
    start = f"not shown to be within {plan.max_km:,} km"
    if microseconds is None:
        return f"{start}: its key has answered no challenge in the last {WINDOW_SECONDS:g} s"
    return (
        f"{start}: its least round trip is {microseconds / 1000:.1f} ms, "
        f"which leaves room for {farthest_km(microseconds):,} km"
    )
