"""A site as a juror: what it checks before it computes on its shares, and what it lets out.

A juror need not have trained. It learns of the round from the case that every dealer signed.
"""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from secagg.crypto import field
from secagg.crypto.field import Elements
from secagg.crypto.hashing import Bytes, sha256
from secagg.crypto.shared_vectors import blinded_products
from secagg.errors import PeerError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.judges.jury.trial import Trial
from secagg.protocol.plan import COORDINATOR, SITES
from secagg.protocol.steps import Step
from secagg.protocol.store import intact, put_unflushed
from secagg.protocol.turn import Answer, Turn
from secagg.protocol.wire import Record, Statement
from secagg.tensors import sketch

SHARES = "jury"  # the key of its share of each sketch, which it keeps until its next round


class Seat(Record):
    """The one case that a juror hears in a round, and what it has answered of it."""

    case: say.Case
    held: tuple[str, ...] = ()  # the dealers whose shares it has
    shares: bytes = b""  # their digest, since they are not flushed
    accepted: tuple[str, ...] = ()  # once a quorum has confirmed them
    answers: dict[str, Answer] = {}


class Juror(Turn[Seat]):
    """Answers `jury` and `reveal`, and adds its share of the accepted sketches to `unmask`."""

    @cached_property
    def _trial(self) -> Trial:
        return Trial(self.party.plan, self.state.case)

    def answer(self, request: Statement, digest: bytes, bulk: Bytes, kept: bytes) -> Statement:
        """`kept` is the envelope that this site dealt to itself, if any."""
        match request:
            case say.ProductsRequest():
                return self._products(request, digest, bulk, kept)
            case say.CoordinateRequest():
                return self._reveal(request, digest)
            case say.Quorum():
                return self.say(say.Seeds, seeds={}, total=self.total(request))
        raise PeerError(COORDINATOR, "asked a juror for what only a site that trained can give")

    def total(self, quorum: say.Quorum) -> bytes:
        """Return its share of the sum of the accepted sketches, or nothing if it lacks one."""
        party, case = self.party, self.state.case
        if quorum.verdict is None:
            raise PeerError(COORDINATOR, "asked a juror to unmask, and showed it no verdict")
        verdict = self.session.verify_coordinator(party, say.Verdict, quorum.verdict, self.scope)
        # Two sums over different sets would give one site's sketch, so a quorum must fix the set.
        transcript = derivations.transcript(case.context, quorum.verdict.digest)
        self.require_quorum(quorum, case.cohort, transcript)
        self.change(accepted=verdict.accepted)
        return self._total(verdict.accepted)

    def locked_total(self, verdict: say.Verdict) -> bytes:
        """Return the same, to go under the lock that a quorum on this verdict opens."""
        # That quorum fixes the accepted set of its own context, and not of another case's.
        return self._total(verdict.accepted) if verdict.context == self.state.case.context else b""

    def _total(self, accepted: Collection[str]) -> bytes:
        if (shares := self._shares_of(accepted)) is None:
            return b""
        return field.total(shares).tobytes()

    def _products(
        self, request: say.ProductsRequest, digest: bytes, bulk: Bytes, kept: bytes
    ) -> say.Products:
        trial, case, site = self._trial, self.state.case, self.party.name
        if trial.plan.judge != SITES or site not in case.jurors:
            raise PeerError(COORDINATOR, "asked this site to judge, though it is on no jury")
        if len(request.trend) != case.groups * sketch.BYTES:
            raise PeerError(COORDINATOR, "sent a trend of the wrong size")
        # Under another roster an honest dealer's share would not open, and its key would be shown.
        if case.roster != self.session.roster:
            raise PeerError(COORDINATOR, "brought a case on another roster")
        given = self._given(request, bulk, kept)
        held, products = trial.good_shares(site, given), b""
        if held:
            values, blinds = trial.sharing.parts(np.stack(list(held.values())))
            put_unflushed(self.store, SHARES, packed := values.tobytes())
            self.change(held=tuple(held), shares=sha256(packed))
            products = self._blinded(values, blinds, request.trend)
        # With a different vector from a colluder at each juror, the answers would give a sketch.
        locked = trial.lock(Step.JURY, digest).shut(site, self.session.links, products)
        shown = {each: self.session.juror_seed(site, each) for each in given if each not in held}
        return self.say(say.Products, request=digest, shown=shown, locked=locked)

    def _given(
        self, request: say.ProductsRequest, bulk: Bytes, kept: bytes
    ) -> dict[str, tuple[say.Dealt, Bytes, bytes]]:
        """Return each dealer's word, its envelope and the seed to that, in the case's order."""
        trial, site, given = self._trial, self.party.name, {}
        # Products with a sketch under another map would give that site's update away.
        said = {
            dealer: trial.dealt_in(self.verify_peer(say.SketchReport, signed, dealer))
            for dealer, signed in request.reports.items()
        }
        envelopes = {site: kept, **trial.for_juror(site, said, bulk)}
        for dealer in filter(said.__contains__, trial.case.dealers):
            # Or the coordinator could spoil a share, and be shown the seed to the true one.
            if not trial.is_committed(dealer, said[dealer], site, envelopes[dealer]):
                raise PeerError(COORDINATOR, f"forwarded a share that {dealer} did not sign")
            given[dealer] = said[dealer], envelopes[dealer], self.session.juror_seed(site, dealer)
        return given

    def _blinded(self, values: Elements, blinds: Elements, trend: bytes) -> bytes:
        case, seat = self.state.case, self._trial.seat(self.party.name)
        trends = field.from_ints(sketch.from_bytes(trend).tolist(), case.groups, sketch.SIZE)
        # A blind goes by the name of its entry, so that it is the same whichever shares are held.
        columns = [*map(case.dealers.index, self.state.held), len(case.dealers)]
        groups = zip(*(np.split(each, case.groups, 1) for each in (values, blinds)), strict=True)
        return b"".join(
            blinded_products(
                seat, own[:, sketch.COUNTED], public[sketch.COUNTED], noise[:, columns]
            ).tobytes()
            for (own, noise), public in zip(groups, trends, strict=True)
        )

    def _reveal(self, request: say.CoordinateRequest, digest: bytes) -> say.Coordinate:
        if not self.party.plan.traits.blame:
            raise PeerError(COORDINATOR, "asked for a number of the sketches, with no blame to lay")
        if not self.state.accepted:
            raise PeerError(COORDINATOR, "sent reveal before unmask")
        if request.coordinate >= self._trial.sharing.values:
            raise PeerError(COORDINATOR, "asked for a number that the sketches do not have")
        shares = self._shares_of(self.state.accepted)
        answer = b"" if shares is None else shares[:, request.coordinate].tobytes()
        # Each t + 1 jurors could otherwise be made to open another number.
        lock = self._trial.lock(Step.REVEAL, digest)
        locked = lock.shut(self.party.name, self.session.links, answer)
        return self.say(say.Coordinate, request=digest, locked=locked)

    def _shares_of(self, accepted: Collection[str]) -> Elements | None:
        """A sum over only some of the accepted sites could be subtracted from the whole one."""
        held = self.state.held
        if not set(accepted) <= set(held):
            return None
        if (packed := intact(self.store, SHARES, self.state.shares)) is None:
            return None  # torn shares would make it a liar
        return field.from_bytes(packed, len(held), -1)[[dealer in accepted for dealer in held]]
