"""The site as a state machine: it verifies a request, stores its answer, and only then replies."""

import secrets
from functools import partial

from secagg.crypto.hashing import SEED_BYTES, Bytes, sha256
from secagg.errors import PeerError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.admission import objection
from secagg.protocol.coarseness import coarseners
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.judges.jury.juror import SHARES, Juror, Seat
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.privacy import charged
from secagg.protocol.responder import Responder
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.schemes.interface import SitePart
from secagg.protocol.session import SESSION, Session
from secagg.protocol.site import contribution, repeats
from secagg.protocol.site.contribution import Assignment
from secagg.protocol.site.round import SiteRound, SiteRoundState
from secagg.protocol.steps import JUROR_STEPS, SITE_STEPS, Step, require_turn
from secagg.protocol.store import Store
from secagg.protocol.turn import Answer
from secagg.protocol.wire import CheckedRecord, Packet, Statement

OF_A_RUN = "training"  # below this key, a site's training may keep things until the run ends
PROGRESS = "progress"
_NOTICE = "notice"
_DEALT = f"{contribution.KEY}/dealt"  # the shares of its sketch, which cannot be made again


class Progress(CheckedRecord):
    """The latest round that the site has begun. Once that round is closed it has no state."""

    run: bytes
    round: int
    begun: int = 0  # rounds, over all of this folder's runs
    spent: dict[str, float] = {}  # of its privacy, by plan
    answers: int = 0  # to steps of rounds, likewise
    uploaded: bytes = b""  # the subject of each upload, joined
    state: SiteRoundState | None = None
    seat: Seat | None = None  # if it is a juror in that round

    def closed(self) -> "Progress":
        return self.replace(state=None, seat=None)


def latest_progress(store: Store) -> Progress | None:
    return Progress.find(store, PROGRESS)


def start_afresh(store: Store, progress: Progress) -> None:
    """Keep the counts, and forget the open round and the run's keys, which may have been used."""
    store.erase(SESSION)
    store.erase(contribution.KEY)
    store.erase(SHARES)
    progress.closed().save(store, PROGRESS)


class Site(Responder):
    """A site's side of the protocol: `handle` takes a request and returns the signed reply.

    It gives one answer to each step of a round, and repeats that for an identical request.
    """

    STEPS = SITE_STEPS

    def handle(self, packet: Packet, assignment: Assignment | None = None) -> Packet:
        if packet.step not in (Step.CLOSE, Step.LEAVE):  # which only erase
            self._party.policy.require_allows(self._party.plan, self._party.name)
        reply = self._respond(packet, partial(self._act, assignment, packet.bulk))
        if packet.step == Step.LEAVE:
            self._store.erase(OF_A_RUN)
        return reply

    def leave_late(self, leave: say.Leave, packet: Packet) -> None:
        """Take the verified end of a run that it missed. If it is still in that run, it leaves."""
        with self._store.lock():
            session = Session.find(self._store, SESSION)
            if session is None or session.run != leave.run:
                _require_signed_file(leave, packet)
                return
            self._require_true_ending(session, leave, packet)
            self._end_round(session)
            session.ended().save(self._store, SESSION)
            self._store.erase(OF_A_RUN)

    def notice(self) -> str:
        """Why the coordinator keeps this site out, from when it says so until it asks it again."""
        return bytes(self._store.get(_NOTICE) or b"").decode()

    def _end_round(self, session: Session) -> None:
        self._close(self._progress(session))

    def _require_true_ending(self, session: Session, leave: say.Leave, packet: Packet) -> None:
        if leave.rounds < (latest := self._progress(session).round):
            raise PeerError(COORDINATOR, f"ended the run at round {leave.rounds}, after {latest}")
        _require_signed_file(leave, packet)

    def _progress(self, session: Session) -> Progress:
        progress = latest_progress(self._store)
        if progress and progress.run == session.run:
            return progress
        fresh = {"run": session.run, "round": 0, "state": None, "seat": None}
        return progress.replace(**fresh) if progress else Progress.model_validate(fresh)

    def _close(self, progress: Progress) -> None:
        progress.closed().save(self._store, PROGRESS)
        self._store.erase(contribution.KEY)
        self._store.erase(SHARES)

    def _act(
        self,
        assignment: Assignment | None,
        bulk: Bytes,
        step: Step,
        session: Session,
        request: Statement,
        digest: bytes,
    ) -> Packet:
        progress = self._progress(session)
        if request.round < progress.round:
            raise PeerError(
                COORDINATOR, f"replayed round {request.round} in round {progress.round}"
            )
        if isinstance(request, say.Close):
            if notice := request.notices.get(self._party.name):
                self._store.put(_NOTICE, notice.encode())
            self._close(progress.replace(round=request.round))
            return self._packet(step, self._acknowledgement(request, digest))
        if isinstance(request, say.Train) and request.round > progress.round:
            progress = self._begin(session, progress, request, digest)
        state = progress.state
        confirmed = state is not None and Step.CONFIRM in state.answers
        if step in JUROR_STEPS or (step is Step.UNMASK and progress.seat and not confirmed):
            return self._serve(session, progress, step, request, digest, bulk)
        if state is None or request.round != progress.round:
            raise _not_open(step, request)
        party = self._party.in_round(state.setup.train)
        round_ = SiteRound(party, self._store, session, request.scope, state)
        scheme, hidden = SCHEMES[party.plan.scheme].site(round_), None
        if step not in state.answers:
            require_turn(step, state.answers)
            if step in (Step.TRAIN, Step.UPLOAD):  # it is checked early, and paid with the upload
                spent = charged(party.plan, party.policy, progress.spent)
                progress = progress.replace(spent=spent) if step is Step.UPLOAD else progress
            said: Statement
            match request:
                case say.Train():
                    said = _announce(round_, digest, assignment, progress.uploaded)
                case say.Announcements():
                    said, hidden = _upload(round_, scheme, request)
                    progress = progress.replace(uploaded=progress.uploaded + state.subject)
                case say.Draw():
                    reserves = state.setup.train.replace(cohort=request.reserves)
                    session.require_current_cohort(party, reserves, self._revocations())
                    said = _report_sketch(round_, request, digest)
                case say.Quorum() if progress.seat:
                    juror = Juror(self._party, self._store, session, request.scope, progress.seat)
                    said = scheme.answer(step, request, digest).replace(total=juror.total(request))
                    progress = progress.replace(seat=juror.state)
                case _:
                    said = scheme.answer(step, request, digest)
            answer = Answer(request=digest, reply=said.sign(party.key).pack())
            round_.change(answers={**state.answers, step.value: answer})
            progress = progress.replace(state=round_.state, answers=progress.answers + 1)
            progress.save(self._store, PROGRESS)
        reply = round_.state.answers[step].repeat(digest, step)
        scheme.after_answer(request)
        if step is Step.UPLOAD and hidden is None:
            hidden = scheme.hidden_again()
        elif step is Step.SKETCH:
            hidden = self._store.get(_DEALT)
        return Packet(step, request.round, reply, hidden or b"")

    def _serve(
        self,
        session: Session,
        progress: Progress,
        step: Step,
        request: Statement,
        digest: bytes,
        bulk: Bytes,
    ) -> Packet:
        """Answer as a juror, which hears one case in a round and need not have trained in it."""
        seat, is_new = progress.seat, request.round > progress.round
        if isinstance(request, say.ProductsRequest) and (is_new or (progress.state and not seat)):
            seat = Seat(case=request.case)
        elif seat is None or is_new:
            raise _not_open(step, request)
        if step not in seat.answers:
            if is_new:
                self._close(progress)
                progress = progress.closed().replace(round=request.round)
            juror = Juror(self._party, self._store, session, request.scope, seat)
            said = juror.answer(request, digest, bulk)
            answer = Answer(request=digest, reply=said.sign(self._party.key).pack())
            seat = juror.state.replace(answers={**seat.answers, step.value: answer})
            progress.replace(seat=seat, answers=progress.answers + 1).save(self._store, PROGRESS)
        return Packet(step, request.round, seat.answers[step].repeat(digest, step))

    def _begin(self, session: Session, last: Progress, train: say.Train, digest: bytes) -> Progress:
        if self._party.name not in train.cohort:
            raise PeerError(COORDINATOR, "asked this site to train outside the cohort")
        session.require_current_cohort(self._party, train, self._revocations())
        self._party.policy.require_another_round(last.begun)
        state = SiteRoundState.begin(train, digest)
        progress = last.closed().replace(round=train.round, begun=last.begun + 1, state=state)
        progress.save(self._store, PROGRESS)
        self._store.erase(contribution.KEY)
        self._store.erase(SHARES)
        self._store.erase(_NOTICE)
        return progress


def _not_open(step: Step, request: Statement) -> PeerError:
    return PeerError(COORDINATOR, f"sent {step} for round {request.round}, which is not open")


def _require_signed_file(leave: say.Leave, packet: Packet) -> None:
    if sha256(packet.bulk) != leave.file:
        raise PeerError(COORDINATOR, "sent a last model other than the one that it signed")


def _announce(
    round_: SiteRound, digest: bytes, assignment: Assignment | None, uploaded: bytes
) -> say.Announcement:
    """Train, store the update, and return what the site says of its weight and size."""
    party, train = round_.party, round_.state.setup.train
    if digest != round_.state.setup.train_digest:
        raise PeerError(COORDINATOR, "sent a second, different train request in one round")
    if assignment is None or assignment.digest != train.model:
        raise PeerError(COORDINATOR, "sent a model other than the one that it signed")
    if assignment.tally != train.tally:
        raise PeerError(COORDINATOR, "called an update a tally, or a tally an update")
    unpaired = sorted(party.plan.partners(party.name, train.cohort) - round_.session.links.keys())
    said = contribution.announce(party, round_.store, train, digest, assignment, unpaired)
    round_.change(announcement=said.digest, subject=repeats.noticed(round_, assignment, uploaded))
    return said


def _upload(
    round_: SiteRound, scheme: SitePart, request: say.Announcements
) -> tuple[say.Upload, Bytes]:
    """Verify the cohort's announcements. Return the upload statement and the hidden update."""
    own = request.announcements.get(round_.site)
    if own is None or own.digest != round_.state.announcement:
        raise PeerError(COORDINATOR, "left this site's announcement out of the cohort")
    setup = round_.session.settle(round_.party, round_.state.setup, request.announcements)
    round_.change(setup=setup, self_seed=secrets.token_bytes(SEED_BYTES))
    scheme.take_key(request.key)
    # The limits are checked again on the accepted set, but the sketch leaves before that.
    if found := objection(round_.terms, round_.terms.cohort):
        raise PeerError(COORDINATOR, f"put {found[0]} in the cohort, but {found[1]}")
    for giant, why in coarseners(round_.terms, [round_.site]).items():
        raise PeerError(COORDINATOR, f"put {giant} in the cohort, which {why}")
    hidden, fields = scheme.hide()
    round_.change(upload=hidden.digest)
    said = round_.say(say.Upload, context=round_.terms.context, hidden=hidden.digest, **fields)
    return said, hidden.value


def _report_sketch(round_: SiteRound, draw: say.Draw, digest: bytes) -> say.SketchReport:
    """Return the sketch of the update, under the map that the nonce and all uploads fix."""
    plan, context = round_.party.plan, round_.terms.context
    if not plan.filtered:
        raise PeerError(COORDINATOR, "asked for a sketch, but the plan has no filter")
    commitment = derivations.nonce_commitment(round_.scope, draw.nonce)
    if commitment != round_.state.setup.train.commitment:
        raise PeerError(COORDINATOR, "sent a nonce other than the one that it committed to")
    round_.require_own_upload(draw.uploads)
    seed = derivations.sketch_seed(context, draw.nonce, draw.uploads)
    values = round_.terms.sketch_groups(seed, round_.encoded)
    round_.change(drawn_uploads=draw.uploads, sketch_seed=seed)
    said, dealt = JUDGES[plan.judge].report(round_, draw, digest, values)
    if dealt:
        round_.store.put(_DEALT, dealt)
    return said
