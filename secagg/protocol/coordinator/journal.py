"""What a run tells its audit log, and what it needs back."""

from dataclasses import dataclass

from secagg.crypto.hashing import DIGEST_BYTES
from secagg.protocol import derivations
from secagg.protocol.coordinator.ledger import Ledger, RoundState
from secagg.protocol.coordinator.round import Outcome
from secagg.protocol.wire import Signed


@dataclass(frozen=True)
class Instructions:
    """What the sites are given to work on in a round."""

    model: bytes  # its digest
    settings: bytes  # the digest of all that goes with it
    label: str = ""  # for people
    tally: bool = False

    @property
    def digest(self) -> bytes:
        return derivations.instructions(self.model, self.settings)


class Journal:
    """The interface of the audit log, and a stand-in for it that keeps nothing.

    A call that is repeated after a crash must change nothing.
    """

    head = bytes(DIGEST_BYTES)  # the digest of the last record
    model = bytes(DIGEST_BYTES)  # of the latest model
    rounds = 0

    def require_covers(self, last: RoundState | None, done: int) -> None:
        """Before a run is resumed: the log must hold all that came before it stopped."""

    def before_round(self, roster: Signed, model: bytes) -> None:
        pass

    def after_round(self, ledger: Ledger, instructions: Instructions, outcome: Outcome) -> None:
        pass
