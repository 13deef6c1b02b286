"""Where a failed check names nobody, later rounds narrow the suspects down to one.

This is evidence, not proof: a site that spoils only the rounds it chooses can put it on another.
"""

import secrets
from collections.abc import Collection

from secagg.protocol.wire import Record

_ROUNDS_PER_HALVING = 3


class Bisection(Record):
    """The search for a site that spoils rounds, as it stands between two of them."""

    suspects: tuple[str, ...] = ()  # the latest spoiled round's sites that are not cleared
    cleared: tuple[str, ...] = ()  # those in a round that opened since the search began
    age: int = 0

    def choose(self, available: Collection[str], fewest: int) -> set[str]:
        """Return the sites to ask: the cleared, and half of the suspects."""
        suspects = _shuffled(set(self.suspects).intersection(available))
        if not suspects:
            return set(available)
        cleared = set(self.cleared).intersection(available)
        tried = suspects[: (len(suspects) + 1) // 2]
        if len(cleared) + len(tried) < fewest:
            # Too few are cleared to go on, so look for a smallest set without a spoiler.
            tried = _shuffled(set(available) - cleared)[: fewest - len(cleared)]
        return cleared.union(tried)

    def after_success(self, accepted: Collection[str]) -> "Bisection":
        suspects = tuple(site for site in self.suspects if site not in accepted)
        return (
            self.replace(suspects=suspects, cleared=(*{*self.cleared, *accepted},))
            if suspects
            else Bisection()
        )

    def after_failure(self, accepted: Collection[str]) -> tuple["Bisection", str | None]:
        """The search, and the site that it has found, if any."""
        suspects = tuple(site for site in accepted if site not in self.cleared)
        if len(suspects) == 1:
            return Bisection(), suspects[0]
        if not suspects:  # a site that was cleared has begun to spoil
            return self.replace(suspects=tuple(accepted), cleared=()), None
        return self.replace(suspects=suspects), None

    def after_round(self, absent: Collection[str], sites: int) -> "Bisection":
        """Drop absent suspects, and end a search that has gone on too long."""
        suspects = tuple(site for site in self.suspects if site not in absent)
        if not suspects or self.age >= _ROUNDS_PER_HALVING * sites.bit_length():
            return Bisection()
        return self.replace(suspects=suspects, age=self.age + 1)


def _shuffled(sites: Collection[str]) -> list[str]:
    return secrets.SystemRandom().sample(sorted(sites), len(sites))
