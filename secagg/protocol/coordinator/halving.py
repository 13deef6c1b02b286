"""Where a failed check names nobody, later rounds leave out halves until one site is left."""

import secrets
from collections.abc import Collection

from secagg.protocol.wire import Record


class Search(Record):
    suspects: tuple[str, ...] = ()  # the latest spoiled round's sites that are not cleared
    cleared: tuple[str, ...] = ()  # those in a round that opened since the search began

    def choose(self, available: Collection[str], fewest: int) -> set[str]:
        """The cleared and half of the suspects, so that a failure points at that half alone."""
        suspects = _shuffled(set(self.suspects).intersection(available))
        if not suspects:
            return set(available)
        cleared = set(self.cleared).intersection(available)
        tried = suspects[: (len(suspects) + 1) // 2]
        if len(cleared) + len(tried) < fewest:
            # Too few are cleared to go on, so look for a smallest set without a spoiler.
            tried = _shuffled(set(available) - cleared)[: fewest - len(cleared)]
        return cleared.union(tried)

    def after_success(self, accepted: Collection[str]) -> "Search":
        suspects = tuple(site for site in self.suspects if site not in accepted)
        return (
            Search(suspects=suspects, cleared=(*{*self.cleared, *accepted},))
            if suspects
            else Search()
        )

    def after_failure(self, accepted: Collection[str]) -> tuple["Search", str | None]:
        """The search, and the site that it has found, if any."""
        suspects = tuple(site for site in accepted if site not in self.cleared)
        if len(suspects) == 1:
            return Search(), suspects[0]
        if not suspects:  # a site that was cleared has begun to spoil
            return Search(suspects=tuple(accepted)), None
        return self.replace(suspects=suspects), None


def _shuffled(sites: Collection[str]) -> list[str]:
    return secrets.SystemRandom().sample(sorted(sites), len(sites))
