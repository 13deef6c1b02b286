"""Uploads that went to relays: how the coordinator gets their sum, and does without a bad relay.

A relay delivers the sum of all its uploads before the sketch's map is drawn, so that the check of
the opened sum holds it to them. Single uploads are fetched only to take them out of that sum, or
to do without it.
"""

from collections.abc import Callable, Collection, Mapping
from typing import NoReturn

import numpy as np

from secagg.crypto.hashing import Bytes, sha256
from secagg.crypto.masks import WORD, Words
from secagg.errors import RoundAborted, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import RELAYED, Ledger
from secagg.protocol.coordinator.penalties import Penalties
from secagg.protocol.reasons import Cause
from secagg.protocol.steps import Step
from secagg.protocol.wire import Record

_SUM = ""  # in the place of a site's name, in an errand for the sum of a relay's uploads
_ERRANDS = f"{RELAYED}/errands"


class ErrandsDue(Exception):
    """The step cannot end until `Relaying.errands` have been run."""


class _Rest(Record):
    """Where a site left its upload, and the words of it that no relay may add up."""

    relay: str
    words: bytes


class _Done(Record):
    """How the round's errands have gone."""

    due: dict[str, str] = {}  # the site whose upload each party is to be asked for
    summed: dict[str, tuple[str, ...]] = {}  # by relay, the sites that it signed for
    failed: dict[str, dict[str, str]] = {}  # by the party that was asked, and then by site: why
    doubted: bool = False  # whether the sum has failed its check


class Relaying:
    """The coordinator's dealings with relays in one round. It asks by raising `ErrandsDue`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._done = _Done.find(ledger.store, _ERRANDS) or _Done()

    @property
    def errands(self) -> Mapping[str, str]:
        return self._done.due

    def keep_rest(self, site: str, relay: str, words: Bytes) -> None:
        _Rest(relay=relay, words=bytes(words)).save(self._ledger.store, _rest_of(site))

    def gather(self) -> None:
        """Get each relay's sum, and any upload that is in none. A site with neither is left out."""
        ledger, away, failed = self._ledger, self._away(), self._done.failed
        relays = set(away.values()) & set(ledger.state.relays)
        heard = self._done.summed.keys() | {each for each in failed if _SUM in failed[each]}
        if unasked := relays - heard:
            self._ask(dict.fromkeys(unasked, _SUM))
        summed = {site for sites in self._done.summed.values() for site in sites}
        missing = self._fetch(away.keys() - summed)
        for relay in sorted(heard - self._done.summed.keys()):
            self._suspend(relay, f"it gave no sum: {failed[relay][_SUM]}")
        for site in filter(ledger.has_hidden, ledger.answered(Step.UPLOAD)):
            rest = _Rest.find(ledger.store, _rest_of(site))
            if rest and rest.relay in self._done.summed:
                ledger.warn(f"{rest.relay} lacked the upload of {site}, which came directly")
        for site in missing:
            why = f"its upload is not at {away[site]}, and it did not send it: {failed[site][site]}"
            ledger.exclude({site: why}, Cause.ABSENT)
        ledger.forget(Step.UPLOAD, missing)

    def open(self, open_sum: Callable[[Collection[str]], Words]) -> Words:
        """Return the sum of the accepted uploads, given how to add up and unmask some sites'."""
        ledger, accepted = self._ledger, set(self._ledger.accepted)
        sums = {r: set(sites) for r, sites in self._done.summed.items() if accepted & set(sites)}
        wanted = {r: sites if self._done.doubted else sites - accepted for r, sites in sums.items()}
        missing = self._fetch(set().union(*wanted.values()))
        used = {r: sums[r] for r in sums if not self._done.doubted and not wanted[r] & missing}
        singles = accepted.difference(*used.values())
        lost = self._fetch(singles)
        self._hold_to_account(sums, lost)
        if lost:
            raise RoundAborted(f"neither {min(lost)} nor its relay gave its upload a second time")
        total = open_sum(singles)
        head, tail = np.split(total, [ledger.terms.relayed_words])
        for relay, sites in used.items():
            head += self._head(relay)
            for site in sites:
                if site in accepted:
                    tail += np.frombuffer(_Rest.load(ledger.store, _rest_of(site)).words, WORD)
                else:
                    head -= self._head(site)
        return total

    def doubt(self) -> None:
        """After a failed check, have the sum opened again from single uploads, if it was not."""
        if self._done.summed and not self._done.doubted:
            self._note(doubted=True)
            self._ask({})

    def request(self, relay: str) -> say.Gather:
        """Return the request for a relay's sum, or for one upload: the sum of that alone."""
        ledger, terms, site = self._ledger, self._ledger.terms, self.errands[relay]
        sites = [site] if site else [each for each, at in self._away().items() if at == relay]
        return ledger.say(
            say.Gather,
            context=terms.upload_context,
            uploads={each: ledger.reply(say.Upload, each).hidden for each in sites},
            size=terms.size,
            words=terms.size if site else terms.relayed_words,
        )

    def keep_gathered(self, said: say.Gathered, total: Bytes) -> None:
        asked = self.request(said.sender)
        if said.request != asked.digest or not said.uploads.items() <= asked.uploads.items():
            raise VerificationError("it answers another request")
        if site := self.errands[said.sender]:
            self.keep_upload(site, total)
            return
        size = asked.words * WORD.itemsize * bool(said.uploads)
        if len(total) != size or sha256(total) != said.sum:
            raise VerificationError("its sum is not the one that it signed")
        self._ledger.keep_hidden(said.sender, total)
        self._note(summed={**self._done.summed, said.sender: tuple(said.uploads)})

    def keep_upload(self, site: str, hidden: Bytes) -> None:
        """Whoever brings it, it must be the upload that the site signed before the draw."""
        said, size = self._ledger.reply(say.Upload, site), self._ledger.terms.size * WORD.itemsize
        if (
            len(hidden) != size
            or derivations.bulk_digest(said.context, site, hidden) != said.hidden
        ):
            raise VerificationError(f"it is not the upload that {site} signed")
        self._ledger.keep_hidden(site, hidden)

    def end_errand(self, party: str, failure: str | None) -> None:
        due, failed = dict(self.errands), dict(self._done.failed)
        site = due.pop(party)
        if failure:
            failed[party] = {**failed.get(party, {}), site: failure}
        self._note(due=due, failed=failed)

    def _ask(self, due: Mapping[str, str]) -> NoReturn:
        self._note(due=due)
        raise ErrandsDue

    def _away(self) -> dict[str, str]:
        """Return the relay of each site whose whole upload is not here."""
        ledger = self._ledger
        sites = (site for site in ledger.answered(Step.UPLOAD) if not ledger.has_hidden(site))
        return {site: _Rest.load(ledger.store, _rest_of(site)).relay for site in sites}

    def _fetch(self, sites: Collection[str]) -> set[str]:
        """Ask the relay that signed for each upload, and then its site. Give those still absent."""
        done, wanted = self._done, {}
        missing = {site for site in sites if not self._ledger.has_hidden(site)}
        for site in sorted(missing):
            # A relay that has failed once is not waited for again.
            relays = [r for r, own in done.summed.items() if site in own and r not in done.failed]
            if relays or site not in done.failed:
                wanted[relays[0] if relays else site] = site
        if wanted:
            self._ask(wanted)
        return missing

    def _hold_to_account(self, sums: Mapping[str, set[str]], lost: set[str]) -> None:
        ledger = self._ledger
        for relay, sites in sums.items():
            checkable = self._done.doubted and all(map(ledger.has_hidden, sites))
            if checkable and not self._adds_up(relay, sites):
                self._expel(relay, "the uploads that it signed for do not add up to its sum")
            elif voiding := sites & lost:  # or it could void a round whenever it came back
                self._expel(relay, f"it signed for the upload of {min(voiding)}, and withheld it")
            elif failures := self._done.failed.get(relay):
                site, why = min(failures.items())
                self._suspend(relay, f"it withheld the upload of {site}: {why}")

    def _adds_up(self, relay: str, sites: Collection[str]) -> bool:
        left = self._head(relay).copy()
        for site in sites:
            left -= self._head(site)
        return not left.any()

    def _head(self, party: str) -> Words:
        return np.frombuffer(self._ledger.hidden(party), WORD, self._ledger.terms.relayed_words)

    def _suspend(self, relay: str, why: str) -> None:
        reputation = self._ledger.state.reputation
        earlier = reputation.relays.get(relay, Penalties())
        terms = self._ledger.party.plan.filter.quarantine
        self._bar(relay, earlier.suspended(terms, reputation.rounds, why))

    def _expel(self, relay: str, lie: str) -> None:
        self._bar(relay, Penalties().expelled(self._ledger.state.reputation.rounds, lie))

    def _bar(self, relay: str, penalties: Penalties) -> None:
        ledger = self._ledger
        ledger.remember(relays={**ledger.state.reputation.relays, relay: penalties})
        ledger.warn(f"{relay} is {penalties.notice}; its sites go direct")

    def _note(self, **changes: object) -> None:
        self._done = self._done.replace(**changes)
        self._done.save(self._ledger.store, _ERRANDS)


def _rest_of(site: str) -> str:
    return f"{RELAYED}/rest/{site}"
