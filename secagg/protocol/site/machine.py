"""The site as a state machine: it verifies a request, stores its answer, and only then replies."""

from functools import partial

from secagg.crypto.hashing import Bytes, sha256
from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.judges.jury.juror import SHARES, Juror, Seat
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.privacy import charged
from secagg.protocol.responder import Responder
from secagg.protocol.session import SESSION, Session
from secagg.protocol.site import contribution
from secagg.protocol.site.contribution import Assignment
from secagg.protocol.site.replies import Replier
from secagg.protocol.site.round import SiteRound, SiteRoundState
from secagg.protocol.steps import JUROR_STEPS, SITE_STEPS, Step, require_turn
from secagg.protocol.store import Store
from secagg.protocol.turn import Answer
from secagg.protocol.wire import CheckedRecord, Packet, Statement

OF_A_RUN = "training"  # below this key, a site's training may keep things until the run ends
PROGRESS = "progress"
_NOTICE = "notice"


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
        reply = self._respond(packet, partial(self._act, assignment, packet))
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
        packet: Packet,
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
            return self._serve(session, progress, step, request, digest, packet.bulk)
        if state is None or request.round != progress.round:
            raise _not_open(step, request)
        party = self._party.in_round(state.setup.train)
        round_ = SiteRound(party, self._store, session, request.scope, state)
        replier = Replier(round_, assignment, progress.seat)
        if step not in state.answers:
            if packet.passenger and Step.UPLOAD not in state.answers:
                signed = packet.riding(Step.UPLOAD).signed(say.Announcements, party.site_count)
                cohort = session.verify_coordinator(party, say.Announcements, signed, request.scope)
                replier.take_passenger(cohort, signed.digest)
            self._answer(replier, progress, step, request, digest)
        return replier.packet(step, request, digest)

    def _answer(
        self, replier: Replier, progress: Progress, step: Step, request: Statement, digest: bytes
    ) -> None:
        """Make and store the first answer to a step."""
        round_, had_uploaded = replier.round, bool(replier.round.state.upload)
        require_turn(step, round_.state.answers)
        if step in (Step.TRAIN, Step.UPLOAD):  # it is checked early, and paid with the upload
            spent = charged(round_.party.plan, round_.party.policy, progress.spent)
            progress = progress.replace(spent=spent) if step is Step.UPLOAD else progress
        replier.answer(step, request, digest, progress.uploaded)
        if round_.state.upload and not had_uploaded:
            progress = progress.replace(uploaded=progress.uploaded + round_.state.subject)
        changes = {"state": round_.state, "seat": replier.seat, "answers": progress.answers + 1}
        progress.replace(**changes).save(self._store, PROGRESS)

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
            kept = progress.state.own_envelope if progress.state else b""
            said = juror.answer(request, digest, bulk, kept)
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
