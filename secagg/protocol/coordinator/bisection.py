"""Where a failed check names nobody, later rounds narrow the suspects down to one.

Only failures convict. A lone spoiler is in every sum that fails, so it is never cleared, however
well it behaves between them. Who sits out is drawn once the uploads are in, so a site cannot choose
the company in which it spoils. Several spoilers that take turns can still put it on another site.
"""

import secrets
from collections.abc import Collection
from typing import Any

from pydantic import model_validator

from secagg.protocol.wire import Record

_EAGER_ROUNDS = 4  # after so many without a failure, sites sit out ever more seldom
_FORGOTTEN_AFTER = 100
_MOST_HALVINGS = 10
_RANDOM = secrets.SystemRandom()


class Bisection(Record):
    """The search for a site that spoils rounds, as it stands between two of them."""

    suspects: tuple[str, ...] = ()  # the sites that were in every failed sum
    passed: tuple[str, ...] = ()  # in a sum that opened since it began
    age: int = 0  # the sums that have opened since the last failure
    halvings: int = 1  # of the sites in doubt; more where failures follow each other

    @model_validator(mode="before")
    @classmethod
    def _begun_anew(cls, stored: Any) -> Any:
        """The first release cleared any site in a good round, and so perhaps the spoiler."""
        return {} if isinstance(stored, dict) and "cleared" in stored else stored

    def to_bench(self, present: Collection[str]) -> tuple[str, ...]:
        """Draw the sites that sit this round out, in the order in which they should."""
        if not self.suspects or _RANDOM.random() * (self.age + 1) > _EAGER_ROUNDS:
            return ()
        doubted = self._in_doubt(present)
        tried = int(len(doubted) / 2**self.halvings + _RANDOM.random())
        return tuple(_RANDOM.sample(doubted, len(doubted) - max(tried, len(doubted) > 1)))

    def after_success(self, accepted: Collection[str]) -> "Bisection":
        if not self.suspects or self.age >= _FORGOTTEN_AFTER:
            return Bisection()
        return self.replace(
            passed=(*sorted({*self.passed, *accepted}),),
            age=self.age + 1,
            halvings=max(self.halvings - 1, 1),
        )

    def after_failure(self, accepted: Collection[str]) -> tuple["Bisection", str | None]:
        """Return the search, and the site that it has found, if any."""
        if not (self.suspects and (doubted := self._in_doubt(accepted))):
            return Bisection(suspects=tuple(accepted)), None
        if len(doubted) == 1:  # it stays the suspect, so its next failure convicts it at once
            return self.replace(suspects=tuple(doubted), age=0, halvings=1), doubted[0]
        suspects = tuple(site for site in self.suspects if site in doubted) or tuple(doubted)
        halvings = min(self.halvings + 1, _MOST_HALVINGS)
        return self.replace(suspects=suspects, age=0, halvings=halvings), None

    def _in_doubt(self, sites: Collection[str]) -> list[str]:
        """A site is cleared once a sum has failed without it, and one has opened with it."""
        cleared = set(self.passed) - set(self.suspects)
        return sorted(set(sites) - cleared)
