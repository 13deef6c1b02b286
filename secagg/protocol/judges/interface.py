"""What a judge must do at a site and at the coordinator, and how it is described."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.site.round import SiteRound
from secagg.protocol.terms import Terms
from secagg.protocol.wire import Signed, Statement

AddsUp = Callable[[say.Claims, bytes], bool]  # of a site's claims and its sketch, both in the clear


class Judge(ABC):
    """Takes the sites' sketches, and gives the verdict. All judges use `verdict.decide`."""

    signer: ClassVar[str]  # of the verdict
    asked: ClassVar[tuple[str, ...]]  # in the steps `judge` and `arbitrate`
    overhead: ClassVar[int]  # the bytes that `wrap` adds
    # What people are told of it:
    in_plan: ClassVar[str]  # it completes "512 measurements of each update go to the ..."
    trusted: ClassVar[str]  # who is trusted, and with what
    must_be_honest: ClassVar[str]  # for the check of the sum to mean anything
    caveat: ClassVar[str]  # in a report, under "The ... saw a sketch of each update"

    @abstractmethod
    def wrap(self, round_: SiteRound, what: str, data: bytes) -> bytes:
        """Return a site's sketch or claims in the form in which they go to the judge."""

    def requests(self, ledger: Ledger, uploads: dict[str, Signed]) -> dict[str, Statement]:
        """Return what each party is asked in `judge`. `uploads` is what the scheme encloses."""
        return {}

    @abstractmethod
    def verdict(self, ledger: Ledger) -> Signed:
        """Return the round's verdict, once `judge` has ended."""

    @abstractmethod
    def liars(self, ledger: Ledger, adds_up: AddsUp) -> list[str]:
        """Return the sites whose claims contradict their sketches, once `arbitrate` has ended."""

    def warnings(self, terms: Terms) -> list[str]:
        """Return what users should know about judging this round's model."""
        return []


def readable(terms: Terms, reader: str, most: int) -> list[str]:
    """Return a warning if the model, or one of its records, has at most `most` parameters."""
    parameters = min(each.size for each in terms.layout.records)
    warning = (
        f"with only {parameters} parameters, a sketch shows the {reader} much or all of a site's "
        'update: with judge = "sites", nobody sees a sketch'
    )
    return [warning] if parameters <= most else []
