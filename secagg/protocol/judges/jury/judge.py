"""The jury as judge, as a dealer and the coordinator see it."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from secagg.crypto import field
from secagg.crypto.field import ELEMENT_BYTES
from secagg.crypto.hashing import Bytes
from secagg.crypto.sealing import ENCRYPT_OVERHEAD, SealingKey
from secagg.errors import PeerError, RoundAborted, Stalled, VerificationError
from secagg.protocol import messages as say
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.coordinator.enrolment import signed_half
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.trend import scaled_trends
from secagg.protocol.judges.interface import AddsUp, Judge, decide_here
from secagg.protocol.judges.jury.findings import Agreement, Products, agreed_products, agreement
from secagg.protocol.judges.jury.trial import Trial
from secagg.protocol.judges.verdict import Submission
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.protocol.reasons import Cause
from secagg.protocol.site.round import SiteRound
from secagg.protocol.steps import Step
from secagg.protocol.wire import Packet, Signed, Statement
from secagg.tensors import sketch

_STILL_SERVE = (Cause.UNFIT, Cause.REJECTED, Cause.QUARANTINED, Cause.SUSPENDED, Cause.BENCHED)
_OTHER_JUDGE = 'or sign a plan with judge = "coordinator" or a referee'


class JuryJudge(Judge):
    """Sites deal shares of their sketches to a jury of sites. The coordinator decodes the jurors'
    answers to the inner products, and runs the rule on those."""

    signer, asked, overhead = COORDINATOR, (), 0
    trusted = "coordinator, to judge fairly; jurors, not to pool their shares or lie together"
    must_be_honest = "coordinator and a jury with few enough liars"
    seen = "The coordinator learned the updates' lengths and angles"
    caveat = (
        "Nobody was sent a sketch: a jury of the sites computed on secret shares. Jurors that pool "
        "their shares can read every sketch, if they are more than the plan's colluders and about "
        "a quarter of the jury. A colluding site or a crafted trend can draw up to 127 bits from "
        "each sketch in a round. In a jury of fewer than 3 × colluders + 2 (five by default), one "
        "hostile juror can stall or skew a round."
    )

    def in_plan(self, plan: Plan) -> Iterator[str]:
        size = min(plan.seats, plan.most_jurors)
        readers, fewest = plan.jury_degree(size) + 1, plan.jury_degree(0) + 1
        yield "512 measurements of each update go as secret shares to a jury: one site from each"
        yield f"of {size} organisations. The coordinator learns the updates' lengths and angles."
        yield f"Any {readers} jurors together can READ all those measurements, with no other help."
        if fewest < readers:
            yield f"In a round with few sites, which the coordinator can bring about, {fewest} can."
        yield "A colluding site or a dishonest coordinator can learn a few of them in each round."
        if size < plan.steady_jurors:
            yield f"WARNING: with fewer than {plan.steady_jurors} organisations, one hostile juror"
            yield "may be able to stall the run or skew a round, and not be named."
        else:
            yield f"If all answer, the jury outvotes up to {plan.outvoted(size)} that lie."
            yield "More can stall or skew a round, or have an honest site expelled."

    def wrap(self, round_: SiteRound, what: str, data: bytes) -> bytes:
        return data  # claims, which under a jury are about one number

    def report(
        self, round_: SiteRound, draw: say.Draw, digest: bytes, values: sketch.Sketch
    ) -> tuple[say.SketchReport, bytes]:
        plan, context = round_.party.plan, round_.terms.context
        if not draw.uploads.keys() <= set(round_.terms.cohort):
            raise PeerError(COORDINATOR, "listed an upload from outside the cohort")
        trial = Trial.of(round_.terms, round_.session.roster, draw, digest)
        if (size := len(trial.case.jurors)) < plan.fewest_jurors:
            raise PeerError(COORDINATOR, f"seated {size} jurors, and not {plan.fewest_jurors}")
        dealt, envelopes = trial.deal(round_.session, round_.site, values)
        round_.change(own_envelope=envelopes.pop(round_.site, b""))
        said = round_.say(say.SketchReport, context=context, draw=digest, sketch=b"", dealt=dealt)
        return said, b"".join(envelopes.values())

    def before_draw(self, ledger: Ledger) -> None:
        """Name the reserves. Or hostile sites could shrink the jury by getting others rejected."""
        plan, state = ledger.party.plan, ledger.state
        idle = [site for site in _able_to_serve(ledger) if site not in state.uploads]
        reserves = [s for s in idle if (why := state.excluded.get(s)) and why.cause in _STILL_SERVE]
        seats = {plan.sites[site].organisation for site in (*state.uploads, *reserves)}
        for site in (site for site in idle if site not in state.excluded):  # not asked to train
            if len(seats) < plan.steady_jurors and plan.sites[site].organisation not in seats:
                seats.add(plan.sites[site].organisation)
                reserves.append(site)
        ledger.note_of_jury(reserves=plan.ordered(reserves))
        ledger.note_of_jury(case=_trial(ledger).case)
        if len(seats) < plan.fewest_jurors:
            raise Stalled(
                f"too few sites: {len(seats)} organisations can sit on the jury, and it needs "
                f"{plan.fewest_jurors}",
                f"bring more organisations' sites back, {_OTHER_JUDGE}",
            )

    def jurors_to_ask(self, ledger: Ledger, step: Step) -> Sequence[str] | None:
        jurors, excluded = _trial(ledger).case.jurors, ledger.state.excluded
        if step is Step.JURY:
            trends = ((sketch.to_bytes(own), scale) for own, scale in scaled_trends(ledger).take())
            ledger.note_of_jury(trends=tuple(trends))
        ledger.note_of_jury(request=_request(ledger).digest)
        if step is Step.REVEAL:
            return [juror for juror in jurors if ledger.has_answered(Step.UNMASK, juror)]
        gone = {site for site, why in excluded.items() if why.cause is Cause.ABSENT}
        return [juror for juror in jurors if juror not in gone]

    def requests(self, ledger: Ledger, uploads: dict[str, Signed]) -> dict[str, Statement]:
        return dict.fromkeys(ledger.state.asked, _request(ledger))

    def report_bytes(self, ledger: Ledger) -> int:
        trial = _trial(ledger)
        return len(trial.case.jurors) * trial.envelope_bytes(is_sealed=True)

    def bulks(self, ledger: Ledger, step: Step) -> Mapping[str, Bytes]:
        if step is not Step.JURY:
            return {}
        trial = _trial(ledger)
        shares = {juror: bytearray() for juror in trial.case.jurors}
        for dealer in ledger.present():
            for juror, enclosed in _dealing(ledger, trial, dealer)[1].items():
                shares[juror] += enclosed
        return shares

    def check_reply(self, ledger: Ledger, reply: Statement, packet: Packet) -> None:
        match reply:
            case say.SketchReport():
                _check_dealing(_trial(ledger), reply, packet.bulk)
            case say.Products() | say.Coordinate() if reply.request != ledger.state.jury.request:
                raise VerificationError("it answers another request")
            case say.Products():
                _check_products(ledger, reply)
            case say.Seeds() if reply.sender in ledger.state.jury.panel:
                if len(reply.total) != _trial(ledger).sharing.values * ELEMENT_BYTES:
                    raise VerificationError("it lacks its share of the accepted sketches")

    def verdict(self, ledger: Ledger) -> Signed:
        trial, said, present = _trial(ledger), ledger.replies(say.Products), ledger.present()
        faulty = {
            dealer: f"it dealt {juror} a share that does not open, or does not fit its proof"
            for juror, own in said.items()
            for dealer in own.shown
        }
        for dealer, lie in faulty.items():
            ledger.name_liar(dealer, lie)
        _require_enough(ledger, trial, len(said))
        lock = trial.lock(Step.JURY, ledger.state.jury.request)
        answers = lock.open({juror: own.locked for juror, own in said.items()})
        if shut := [juror for juror in said if juror not in answers]:
            ledger.warn(f"the locked answers of these jurors did not open: {', '.join(shut)}")
        held = {juror: [s for s in present if s not in own.shown] for juror, own in said.items()}
        dealers = [site for site in present if site not in faulty]
        if not dealers or not (agreed := agreed_products(trial, dealers, held, answers)):
            raise _stalled(trial, "the jurors' answers do not agree")
        seen = Products(ledger.terms, dealers, agreed.values, ledger.state.jury.trends)
        if not seen.are_possible():
            raise _stalled(trial, "no sketches have the inner products that the jurors gave")
        faulty |= _named(ledger, agreed, "inner products")
        faulty = {site: faulty[site] for site in present if site in faulty}
        doubted = {site for site in dealers if not agreed.is_sure and seen.is_too_long(site)}
        sound = set(present) - faulty.keys() - doubted
        if len(sound) < ledger.party.plan.min_sites <= len(present):
            raise _stalled(trial, f"the jurors' answers leave only {len(sound)} sites to judge")
        verdict = decide_here(ledger, Submission(ledger.state.uploads, present, seen, faulty))
        squares = tuple(map(str, seen.squares_of_sum(verdict.accepted)))
        ledger.note_of_jury(panel=agreed.jurors, is_sure=agreed.is_sure, squares=squares)
        return verdict.sign(ledger.party.key)

    def can_check(self, ledger: Ledger) -> bool:
        heard = set(ledger.state.jury.panel) & set(ledger.answered(Step.UNMASK))
        return len(heard) > 2 * _trial(ledger).degree

    def is_sum_of_accepted(self, ledger: Ledger, opened: sketch.Sketch) -> bool:
        trial, jury = _trial(ledger), ledger.state.jury
        shares = {
            juror: field.from_bytes(ledger.reply(say.Seeds, juror).total, -1)
            for juror in jury.panel
            if ledger.has_answered(Step.UNMASK, juror)
        }
        if len(shares) <= trial.degree:
            raise RoundAborted(
                f"too few jurors are left: {len(shares)} answered unmask, and it takes "
                f"{trial.degree + 1} to check the sum"
            )
        needed = min(2 * trial.degree + 1, len(shares))
        if (agreed := agreement(trial, shares, trial.degree, needed)) is None:
            raise _stalled(trial, "the jurors' shares of the accepted sketches do not agree")
        lies = _named(ledger, agreed, "accepted sketches")
        errors = [own - summed for own, summed in zip(opened.tolist(), agreed.values, strict=True)]
        if any(errors):
            # Blame works modulo 2³², so it needs a place where the error shows there.
            worst = max(range(len(errors)), key=lambda k: (errors[k] % 2**32 != 0, abs(errors[k])))
            ledger.note_of_jury(coordinate=worst)
            return False
        # This bounds the sum by the lengths that were judged, whatever dealers and jurors did.
        squares = (sketch.counted_square(each) for each in np.split(opened, trial.case.groups))
        if tuple(map(str, squares)) != jury.squares:
            raise _stalled(trial, "the opened sum does not have the length that the jurors gave")
        for site in lies.keys() & set(ledger.accepted):  # whose update stays in this sum
            excluded = dict(ledger.state.excluded)
            ledger.warn(f"{site} is {excluded.pop(site)}")
            ledger.change(excluded=excluded)
        return True

    def liars(self, ledger: Ledger, adds_up: AddsUp) -> list[str]:
        trial, said, accepted = _trial(ledger), ledger.replies(say.Coordinate), ledger.accepted
        lock = trial.lock(Step.REVEAL, ledger.state.jury.request)
        shares = {
            juror: field.from_bytes(answer, -1)
            for juror, answer in lock.open({s: own.locked for s, own in said.items()}).items()
            if len(answer) == len(accepted) * ELEMENT_BYTES
        }
        # With fewer, hostile jurors could put a false number on an honest site.
        if (agreed := agreement(trial, shares, trial.degree, 2 * trial.degree + 1)) is None:
            raise _stalled(trial, "too few jurors agree on the number that would show who lied")
        _named(ledger, agreed, "number at which the check failed")
        claims = ledger.replies(say.Claims)
        group = (ledger.state.jury.coordinate or 0) // sketch.SIZE

        def is_true(site: str, value: int) -> bool:
            longest = ledger.terms.longest_sketch(site, group) * math.sqrt(sketch.REPETITIONS)
            return abs(value) <= longest + 1 and (
                site not in claims or adds_up(claims[site], sketch.to_bytes(np.array([value])))
            )

        return [
            s for s, value in zip(accepted, agreed.values, strict=True) if not is_true(s, value)
        ]


def _able_to_serve(ledger: Ledger) -> tuple[str, ...]:
    """Return who could sit on a jury now. Every dealer would refuse one whose token has expired."""
    directory, now = Directory.read(ledger.store), ledger.party.clock()
    lasting = {site for site in directory.ready.values() if directory.sites[site].member.lasts(now)}
    liars = {site for site in lasting if ledger.penalties(site).notice.cause is Cause.EXPELLED}
    return ledger.party.plan.ordered(lasting - liars)


def _trial(ledger: Ledger) -> Trial:
    if case := ledger.state.jury.case:
        return Trial(ledger.party.plan, case)
    draw = ledger.draw
    return Trial.of(ledger.terms, ledger.state.setup.train.roster, draw, draw.digest)


def _request(ledger: Ledger) -> Statement:
    """Return what the jurors are asked now: the products, or once the check has failed a number."""
    if (jury := ledger.state.jury).coordinate is not None:
        return ledger.say(say.CoordinateRequest, coordinate=jury.coordinate)
    return ledger.say(
        say.ProductsRequest,
        case=_trial(ledger).case,
        reports=ledger.all_signed(Step.SKETCH, ledger.present()),
        trend=b"".join(trend for trend, _ in jury.trends),
    )


def _check_dealing(trial: Trial, said: say.SketchReport, bulk: Bytes) -> None:
    dealt, dealer = trial.dealt_in(said), said.sender
    envelopes = trial.from_dealer(dealer, dealt, bulk)
    if not all(trial.is_committed(dealer, dealt, *each) for each in envelopes.items()):
        raise VerificationError("its shares are not those that it signed")


def _dealing(ledger: Ledger, trial: Trial, dealer: str) -> tuple[say.Dealt, dict[str, Bytes]]:
    dealt = trial.dealt_in(ledger.reply(say.SketchReport, dealer))
    return dealt, trial.from_dealer(dealer, dealt, ledger.dealt(dealer))


def _check_products(ledger: Ledger, said: say.Products) -> None:
    trial, present, juror = _trial(ledger), ledger.present(), said.sender
    if not said.shown.keys() <= set(present) - {juror}:
        raise VerificationError("it complains of a share that it was not given")
    held = len(present) - len(said.shown)
    if len(said.locked.answer) != trial.products_bytes(held) + ENCRYPT_OVERHEAD:
        raise VerificationError("its products have the wrong size")
    for dealer, seed in said.shown.items():
        half = say.Half.unpack(signed_half(ledger.store, juror, dealer).body)
        if SealingKey.from_seed(seed).public != half.juror_key:
            raise VerificationError(f"it accuses {dealer} with a key that it never gave to it")
        dealt, envelopes = _dealing(ledger, trial, dealer)
        if trial.good_shares(juror, {dealer: (dealt, envelopes[juror], seed)}):
            raise VerificationError(f"it accuses {dealer} with a share that is right")


def _require_enough(ledger: Ledger, trial: Trial, answered: int) -> None:
    needed = max(trial.quorum, 2 * trial.degree + 1)
    if answered >= needed:
        return
    failure = (
        f"too few sites are left: {answered} of {len(trial.case.jurors)} jurors answered, "
        f"and it takes {needed}"
    )
    lost = {**ledger.state.excluded, **ledger.state.jury.unheard}
    if any(lost[j].cause is Cause.INVALID for j in trial.case.jurors if j in lost):
        raise _stalled(trial, failure)
    raise RoundAborted(failure)


def _named(ledger: Ledger, agreed: Agreement, what: str) -> dict[str, str]:
    lies = dict.fromkeys(agreed.liars, f"as a juror, it gave a false share of the {what}")
    for juror, lie in lies.items():
        ledger.name_liar(juror, lie)
    return lies


def _stalled(trial: Trial, cause: str) -> Stalled:
    size, steady = len(trial.case.jurors), trial.plan.steady_jurors
    if size < steady:
        return Stalled(
            f"{cause}; a jury of {size} cannot tell who is at fault",
            f"have sites of at least {steady} organisations take part, {_OTHER_JUDGE}",
        )
    return Stalled(
        f"{cause}; a jury of {size} outvotes at most {trial.plan.outvoted(size)} that lie",
        f"have every site's operator run `secagg site check`, {_OTHER_JUDGE}",
    )
