"""Who sits on a round's jury, and the form in which each site deals its sketch to the jurors."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from secagg.crypto import field
from secagg.crypto.field import ELEMENT_BYTES, Elements
from secagg.crypto.hashing import DIGEST_BYTES, Bytes
from secagg.crypto.shared_vectors import Sharing, entries
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.judges.jury import envelope
from secagg.protocol.lock import Lock
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.protocol.session import Session
from secagg.protocol.steps import Step
from secagg.protocol.terms import Terms
from secagg.tensors import sketch


def seated(plan: Plan, seed: bytes, candidates: Collection[str]) -> tuple[str, ...]:
    """Return the jury: one of each organisation's candidates, in as many seats as it has."""
    by_organisation: dict[str, str] = {}
    for site in sorted(candidates, key=lambda site: derivations.jury_place(seed, site)):
        by_organisation.setdefault(plan.sites[site].organisation, site)
    return plan.ordered(set(list(by_organisation.values())[: plan.most_jurors]))


@dataclass(frozen=True)
class Trial:
    """One case before the jury, with all that follows from it and the plan."""

    plan: Plan
    case: say.Case

    @classmethod
    def of(cls, terms: Terms, roster: bytes, draw: say.Draw, digest: bytes) -> "Trial":
        plan, seed = terms.plan, derivations.sketch_seed(terms.context, draw.nonce, draw.uploads)
        case = say.Case(
            context=terms.context,
            draw=digest,
            roster=roster,
            cohort=terms.voters,
            dealers=plan.ordered(draw.uploads),
            jurors=seated(plan, seed, {*draw.uploads, *draw.reserves}),
            groups=len(terms.layout.groups),
        )
        return cls(plan, case)

    @cached_property
    def digest(self) -> bytes:
        return derivations.case(self.case.pack())

    @property
    def degree(self) -> int:
        return self.plan.jury_degree(len(self.case.jurors))

    @property
    def quorum(self) -> int:
        """Two quorums share more than t jurors, so t cannot have two questions answered."""
        return (len(self.case.jurors) + self.degree) // 2 + 1

    @cached_property
    def sharing(self) -> Sharing:
        """In each group, a dealer has a blind for every dealer and one for the trend."""
        groups, blinds = self.case.groups, len(self.case.dealers) + 1
        return Sharing(self.degree, groups * sketch.SIZE, groups * blinds)

    def envelope_bytes(self, *, is_sealed: bool) -> int:
        return self.sharing.share_size * ELEMENT_BYTES + envelope.overhead(is_sealed=is_sealed)

    def products_bytes(self, dealers: int) -> int:
        return self.case.groups * len(entries(dealers)[0]) * ELEMENT_BYTES

    def seat(self, juror: str) -> int:
        return self.case.jurors.index(juror)

    def lock(self, step: Step, request: bytes) -> Lock:
        transcript = derivations.jury_request(self.digest, request)
        return Lock(step, transcript, self.case.jurors, self.quorum)

    def deal(
        self, session: Session, dealer: str, values: sketch.Sketch
    ) -> tuple[say.Dealt, dict[str, bytes]]:
        """Return what a dealer signs of its shares, and each juror's envelope."""
        if unknown := set(self.case.jurors) - session.juror_keys.keys():
            raise PeerError(COORDINATOR, f"seated {min(unknown)}, and has not forwarded its key")
        sealed_to = tuple(juror for juror in self.case.jurors if juror not in session.juror_seeds)
        while True:
            polynomials = self.sharing.polynomials(values.tolist())
            rows = self.sharing.shares(polynomials, len(self.case.jurors))
            envelopes = {
                juror: self._enclosed(session, dealer, juror, row)
                for juror, row in zip(self.case.jurors, rows, strict=True)
            }
            commitments = b"".join(self.commitment(dealer, *each) for each in envelopes.items())
            proof = self.sharing.proof(polynomials, self.challenge(dealer, commitments))
            if self.sharing.hides(proof):
                said = {"commitments": commitments, "proof": proof.tobytes()}
                return say.Dealt(case=self.digest, sealed_to=sealed_to, **said), envelopes

    def _enclosed(self, session: Session, dealer: str, juror: str, share: Elements) -> bytes:
        public, seed = session.juror_keys[juror], session.juror_seeds.get(juror)
        return envelope.enclose(public, seed, share.tobytes(), self.binding(dealer, juror))

    def from_dealer(self, dealer: str, dealt: say.Dealt, bulk: Bytes) -> dict[str, Bytes]:
        """Return the envelopes that a dealer sent, by juror. It keeps its own."""
        return self._cut(bulk, {j: j in dealt.sealed_to for j in self.case.jurors if j != dealer})

    def for_juror(self, juror: str, said: Mapping[str, say.Dealt], bulk: Bytes) -> dict[str, Bytes]:
        """Return the envelopes that a juror was sent, by dealer."""
        return self._cut(bulk, {d: juror in own.sealed_to for d, own in said.items() if d != juror})

    def _cut(self, bulk: Bytes, are_sealed: Mapping[str, bool]) -> dict[str, Bytes]:
        ends = [0, *accumulate(self.envelope_bytes(is_sealed=is_) for is_ in are_sealed.values())]
        if len(bulk) != ends[-1]:
            raise VerificationError("its shares have the wrong size")
        pieces = (memoryview(bulk)[start:stop] for start, stop in pairwise(ends))
        return dict(zip(are_sealed, pieces, strict=True))

    def dealt_in(self, report: say.SketchReport) -> say.Dealt:
        """Return a report's word on its shares, if they are for this very case."""
        dealt = report.dealt
        if dealt is None or dealt.case != self.digest or report.sender not in self.case.dealers:
            raise VerificationError("it was not dealt under this map, or not to this jury")
        sizes = len(self.case.jurors) * DIGEST_BYTES, self.sharing.proof_size * ELEMENT_BYTES
        if (len(dealt.commitments), len(dealt.proof)) != sizes or report.sketch:
            raise VerificationError("its commitments, its proof or its sketch have the wrong size")
        return dealt

    def is_committed(self, dealer: str, dealt: say.Dealt, juror: str, enclosed: Bytes) -> bool:
        signed = dealt.commitments[self.seat(juror) * DIGEST_BYTES :][:DIGEST_BYTES]
        return self.commitment(dealer, juror, enclosed) == signed

    def good_shares(
        self, juror: str, given: Mapping[str, tuple[say.Dealt, Bytes, bytes]]
    ) -> dict[str, Elements]:
        """Return each dealer's share that opens with its seed, and lies on that dealer's proof.

        A juror and the coordinator both go by this, so a complaint is true for both or for neither.
        """
        opened = {}
        for dealer, (own, enclosed, seed) in given.items():
            binding, is_sealed = self.binding(dealer, juror), juror in own.sealed_to
            with suppress(VerificationError):
                opened[dealer] = envelope.opened(
                    seed, bytes(enclosed), binding, is_sealed=is_sealed
                )
        if not opened:
            return {}
        dealt = {dealer: given[dealer][0] for dealer in opened}
        shares = field.from_bytes(b"".join(opened.values()), len(opened), -1)
        proofs = field.from_bytes(b"".join(own.proof for own in dealt.values()), len(opened), -1)
        challenges = [self.challenge(dealer, own.commitments) for dealer, own in dealt.items()]
        fit = self.sharing.fit(self.seat(juror), shares, proofs, challenges)
        return {d: share for d, share, fits in zip(opened, shares, fit, strict=True) if fits}

    def commitment(self, dealer: str, juror: str, enclosed: Bytes) -> bytes:
        return derivations.sketch_share(self.digest, dealer, juror, enclosed)

    def challenge(self, dealer: str, commitments: bytes) -> bytes:
        return derivations.dealing_challenge(self.digest, dealer, commitments)

    def binding(self, dealer: str, juror: str) -> bytes:
        return derivations.juror_binding(self.digest, dealer, juror)
