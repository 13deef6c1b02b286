"""What follows from a site's conduct: strikes, quarantine, suspension and expulsion."""

from typing import Self

from secagg.errors import printable
from secagg.protocol.plan import Quarantine
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.wire import Record

_FOR_GOOD = 2**62


class Penalties(Record):
    """One site's strikes, and whether it is kept out, until when and why."""

    strikes: tuple[int, ...] = ()  # the rounds in which the filter rejected it
    returns: int = 0  # the first round in which it may take part again
    term: int = 0  # how many rounds it was last kept out for
    notice: Reason = Reason("", Cause.REJECTED)
    told: bool = True

    def is_out(self, round_: int) -> bool:
        return round_ < self.returns

    def struck(self, terms: Quarantine, round_: int, reason: str) -> Self:
        if not terms.strikes:
            return self
        strikes = (*(each for each in self.strikes if each > round_ - terms.window), round_)
        if self._on_probation(terms, round_):
            return self._out(Cause.QUARANTINED, terms, round_, f"rejected on probation ({reason})")
        if len(strikes) >= terms.strikes:
            why = f"rejected {len(strikes)} times ({reason})"
            return self._out(Cause.QUARANTINED, terms, round_, why)
        return self.replace(strikes=strikes)

    def suspended(self, terms: Quarantine, round_: int, why: str) -> Self:
        """For a site that holds rounds up, and may still be honest."""
        return self._out(Cause.SUSPENDED, terms, round_, why)

    def expelled(self, round_: int, lie: str) -> Self:
        notice = Reason(printable(f"expelled for a lie in round {round_}: {lie}"), Cause.EXPELLED)
        return self.replace(returns=_FOR_GOOD, notice=notice, told=False)

    def _on_probation(self, terms: Quarantine, round_: int) -> bool:
        return self.term > 0 and round_ < self.returns + terms.probation

    def _out(self, cause: Cause, terms: Quarantine, round_: int, why: str) -> Self:
        term = 2 * self.term if self._on_probation(terms, round_) else terms.rounds
        returns = round_ + term + 1
        state = "in quarantine" if cause is Cause.QUARANTINED else "suspended"
        notice = Reason(printable(f"{state} until round {returns}: {why}"), cause)
        return self.replace(strikes=(), returns=returns, term=term, notice=notice, told=False)
