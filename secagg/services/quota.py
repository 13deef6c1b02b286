"""How much a node may push through Flower, which holds it all in memory."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from secagg.protocol.steps import MOVES, REFEREE_STEPS
from secagg.protocol.wire import KIB
from secagg.transports.flower.waybill import SHORT_BYTES
from secagg.transports.streams.shelf import Shelf

_LEAST_BYTES = KIB  # what a part costs to keep, however short
_WRAPPING = 1.05  # Flower's own, around each part


class Quota:
    """A node may push one reply of the longest kind for each message that it has pulled."""

    def __init__(self, folder: Path) -> None:
        self._shelf = Shelf(folder)
        self._pushed: Counter[str] = Counter()

    def payer(self, names: Iterable[str]) -> str:
        """Of the parties with one node key, the one allowed most: the rest may have copied it."""
        return max(names, key=lambda name: self._shelf.allowance.inside.get(name, 0), default="")

    def renew(self, party: str) -> None:
        del self._pushed[party]

    def charge(self, party: str, size: int, parties: int) -> bool:
        """Count a request that is about to be read, unless it would be too much."""
        replies = (move.reply for step, move in MOVES.items() if step not in REFEREE_STEPS)
        longest = max(reply.max_packet_bytes(parties) for reply in replies)
        most = 2 * longest + SHORT_BYTES  # with a passenger, and a short bulk
        most += self._shelf.allowance.inside.get(party, 0)
        if fits := self._pushed[party] + max(size, _LEAST_BYTES) <= most * _WRAPPING:
            self._pushed[party] += max(size, _LEAST_BYTES)
        return fits

    def refund(self, party: str, size: int) -> None:
        """For a request that broke off, and left nothing."""
        self._pushed[party] = max(self._pushed[party] - max(size, _LEAST_BYTES), 0)
