"""A run, and what is known of each verified member of it."""

import secrets
from typing import Self

from secagg.identity.tokens import Identity
from secagg.protocol.messages import Join
from secagg.protocol.revocations import Revocations
from secagg.protocol.wire import RUN_BYTES, Record

_TIME_BYTES = 8
_EXPIRY_MARGIN = 600


def new_run(now: float, previous: bytes | None) -> bytes:
    """A run id begins with its time in microseconds, so that later runs sort later."""
    earliest = int.from_bytes(previous[:_TIME_BYTES]) + 1 if previous else 0
    started = max(int(now * 1e6), earliest)
    return started.to_bytes(_TIME_BYTES) + secrets.token_bytes(RUN_BYTES - _TIME_BYTES)


def run_started(run: bytes) -> float:
    return int.from_bytes(run[:_TIME_BYTES]) / 1e6


class Member(Record):
    """A verified site or referee: its public keys, and until when it is vouched for."""

    key: bytes
    expires: int
    sealing_key: bytes

    @classmethod
    def of(cls, join: Join, identity: Identity) -> Self:
        return cls(key=identity.key.raw, expires=identity.expires, sealing_key=join.sealing_key)

    def checked(self, name: str, revocations: Revocations) -> Self:
        return self.replace(expires=revocations.vouched_until(name, self.key, self.expires))

    @property
    def public_keys(self) -> bytes:
        return self.key + self.sealing_key

    def lasts(self, now: float) -> bool:
        # Peers check the token later, by their own clocks, and would refuse the whole request.
        return self.expires > now + _EXPIRY_MARGIN
