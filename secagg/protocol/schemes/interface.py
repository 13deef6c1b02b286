"""What a scheme must do at a site, at the coordinator and at the referee.

Every round has `train`, `upload`, `judge` and `close`, and a filter adds `sketch`. The other steps
in `steps.MOVES` belong to a scheme, and are handed to its part at each party.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import Words
from secagg.errors import PeerError, RoundAborted
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.lock import Lock
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.protocol.referee.state import RefereeRound, Sealed, Unsealed
from secagg.protocol.site.round import HiddenUpdate, SiteRound
from secagg.protocol.steps import Step
from secagg.protocol.terms import RoundSetup, Terms
from secagg.protocol.wire import Packet, Signed, Statement

# Gives a round's verified statements of one kind from the audit log, by sender.
Logged = Callable[[type[Statement]], Mapping[str, Any]]


class CheckFailed(RoundAborted):
    """The sum is not what the accepted sites said it would be, so one of them spoiled it."""


class SitePart(ABC):
    """How a site hides its update, and what it answers in the scheme's own steps."""

    def __init__(self, round_: SiteRound) -> None:
        self.round = round_

    def take_key(self, request: say.Announcements) -> None:  # noqa: B027
        """Verify and note the referee's key for the round, if the scheme has one."""

    def working_ahead(self) -> AbstractContextManager[None]:
        """Do what can be done of an early upload, while the site trains in this block."""
        return nullcontext()

    @abstractmethod
    def hide(self) -> tuple[HiddenUpdate, dict[str, object]]:
        """Return the hidden update, and the scheme's fields of the upload statement."""

    @abstractmethod
    def hidden_again(self) -> Bytes:
        """Return the very bytes that `hide` gave, for a request that is repeated."""

    def answer(self, step: Step, request: Statement, digest: bytes) -> Statement:
        """Return the reply to a verified request in one of the scheme's own steps."""
        raise _no_such_step(step, self.round.party.plan)

    def early_seeds(self) -> tuple[say.Seeds, Lock] | None:
        """Return what may ride with its confirmation, and the lock that it must go under."""
        return None

    def after_answer(self, request: Statement) -> None:  # noqa: B027
        """Act on an answer that is stored, before it leaves. A repeat calls this again."""


class CoordinatorPart(ABC):
    """How the coordinator gets from hidden updates to the sum of the accepted ones."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    @abstractmethod
    def whom_to_ask(self, step: Step) -> Sequence[str] | None:
        """Prepare one of the scheme's steps. Return None if this round does not need it."""

    @abstractmethod
    def requests(self, step: Step, parties: Sequence[str]) -> Mapping[str, Statement | Signed]:
        """Return what each of those parties is asked in one of the scheme's steps."""

    def work_ahead(self, step: Step) -> None:  # noqa: B027
        """Begin what can be done while the replies to a step are awaited."""

    def bulk(self, step: Step) -> Bytes:
        """Return the long bytes that travel beside a step's requests."""
        return b""

    def uploads_for_the_judge(self) -> dict[str, Signed]:
        """Return the upload statements that hold something sealed to the referee."""
        return {}

    @abstractmethod
    def check_reply(self, reply: Statement, packet: Packet) -> None:
        """Raise a VerificationError for a bad upload, or a bad reply in the scheme's steps."""

    @abstractmethod
    def require_enough(self, step: Step) -> None:
        """End the round if too few sites answered `step` for a sum to be opened."""

    @abstractmethod
    def have_erased(self) -> Sequence[str]:
        """Return the sites that erased their update when they answered, and need no `close`."""

    def at_odds(self) -> Sequence[str]:
        """Return sites that must sit out, since their uploads show that the sum would fail."""
        return ()

    def unlocked(self) -> Mapping[str, Packet]:
        """Return the replies to `unmask` that rode with the confirmations. None is verified yet."""
        return {}

    @abstractmethod
    def end(self, step: Step) -> Words | None:
        """Conclude one of the scheme's steps. Return the sum, if this step opened it."""

    @property
    def can_blame(self) -> bool:
        """Whether the scheme's steps can find out who made the check of the sum fail."""
        return False


class RefereePart(ABC):
    """What the referee does for the scheme, beyond judging."""

    def __init__(self, round_: RefereeRound) -> None:
        self.round = round_

    def sealed_by(self, site: str, request: say.VerdictRequest, terms: Terms) -> list[Sealed]:
        """Verify and return what a site has sealed to the referee for the scheme."""
        return []

    @abstractmethod
    def allow(self, setup: RoundSetup, terms: Terms, verdict: say.Verdict, plain: Unsealed) -> None:
        """Note what the later steps will need, after a verdict whose sum may be opened."""

    def answer(self, step: Step, request: Statement, digest: bytes, bulk: Bytes) -> Statement:
        """Return the reply to a verified request in one of the scheme's own steps."""
        raise _no_such_step(step, self.round.party.plan)


class Scheme(ABC):
    """A way to hide updates: each party's part in it, and how it is described and audited."""

    max_values: ClassVar[int | None] = None  # in a model, if fewer than any round allows
    method: ClassVar[str]  # in a report's heading
    participle: ClassVar[str]  # as in "each update was masked"
    promise: ClassVar[str]  # in a plan's plain words

    @abstractmethod
    def site(self, round_: SiteRound) -> SitePart: ...

    @abstractmethod
    def coordinator(self, ledger: Ledger) -> CoordinatorPart: ...

    @abstractmethod
    def referee(self, round_: RefereeRound) -> RefereePart: ...

    @abstractmethod
    def upload_bytes(self, terms: Terms) -> int:
        """Return the size of a site's hidden update."""

    @abstractmethod
    def must_remain(self, plan: Plan, cohort: int) -> int:
        """Return how many sites of a cohort must stay for its sum to be opened."""

    @abstractmethod
    def require_proof(self, terms: Terms, transcript: bytes, logged: Logged) -> None:
        """Raise a VerificationError unless the audit log shows that the sum was duly opened."""


def _no_such_step(step: Step, plan: Plan) -> PeerError:
    return PeerError(
        COORDINATOR, f"sent {step}, which a round under {plan.traits.title} does not have"
    )
