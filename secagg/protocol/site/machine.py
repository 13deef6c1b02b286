"""The site as a state machine: it verifies a request, stores its answer, and only then replies."""

from secagg.crypto.signing import VerifyingKey
from secagg.errors import PeerError, VerificationError
from secagg.identity.tokens import require_current
from secagg.protocol import messages as say
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.site import contribution
from secagg.protocol.site.contribution import Assignment
from secagg.protocol.site.round import UPLOAD_KEY, Answer, Round, RoundState
from secagg.protocol.site.session import Session, deal_halves, join, pair_up
from secagg.protocol.steps import ENROLMENT_STEPS, MOVES, ROUND_STEPS, Step
from secagg.protocol.store import Store
from secagg.protocol.wire import Packet, Record, Scope, Signed, Statement, stored

_SESSION = "session"
_PROGRESS = "progress"


class Progress(Record):
    """The latest round that the site has begun. Once that round is closed it has no state."""

    run: bytes
    round: int
    state: RoundState | None = None


class Site:
    """Holds nothing between messages, so any process with the same store can take the next one."""

    def __init__(self, party: Party, store: Store) -> None:
        self._party = party
        self._store = store

    def handle(self, packet: Packet, assignment: Assignment | None = None) -> Packet:
        if packet.step not in MOVES:
            raise PeerError(COORDINATOR, "asked for a step that does not exist")
        step = Step(packet.step)
        # Two requests handled at once could otherwise both find their step unanswered.
        with self._store.lock():
            try:
                signed = packet.signed(MOVES[step].request, self._party.site_count)
                if step is Step.HELLO:
                    return self._hello(signed)
                session = Session.find(self._store, _SESSION)
                if session is None or session.has_ended:
                    raise PeerError(COORDINATOR, f"sent {step} while this site is in no run")
                scope = Scope(session.run, 0 if step in ENROLMENT_STEPS else packet.round)
                require_current(session.coordinator_expires, self._party.clock())
                key = VerifyingKey(session.coordinator_key)
                request = MOVES[step].request.verify(
                    signed, key, COORDINATOR, scope, self._party.site_count
                )
                if step in ENROLMENT_STEPS:
                    return self._enrol(step, session, request, signed.digest)
                return self._take_part(step, session, request, signed.digest, assignment)
            except VerificationError as error:
                raise PeerError(COORDINATOR, f"sent a bad {step} request: {error}") from None

    def _hello(self, signed: Signed) -> Packet:
        before = Session.find(self._store, _SESSION)
        session, reply = join(self._party, before, signed)
        self._keep(before, session)
        return self._packet(Step.HELLO, reply)

    def _enrol(self, step: Step, before: Session, request: Statement, digest: bytes) -> Packet:
        reply: Statement = say.Acknowledgement.said(request.scope, self._party.name, request=digest)
        session = before
        match request:
            case say.Roster():
                session, reply = deal_halves(self._party, before, request, digest)
            case say.Pair():
                session = pair_up(self._party, before, request)
            case say.Leave():
                session = before.ended()
        self._keep(before, session)
        return self._packet(step, reply)

    def _keep(self, before: Session | None, session: Session) -> None:
        if session == before:
            return
        # A round rests on the keys that it began with, so it ends when they change.
        if before:
            self._close(self._progress(before))
        session.save(self._store, _SESSION)

    def _progress(self, session: Session) -> Progress:
        progress = Progress.find(self._store, _PROGRESS)
        if progress and progress.run == session.run:
            return progress
        return Progress(run=session.run, round=0)

    def _close(self, progress: Progress) -> None:
        progress.replace(state=None).save(self._store, _PROGRESS)
        self._store.erase(contribution.KEY)

    def _take_part(
        self,
        step: Step,
        session: Session,
        request: Statement,
        digest: bytes,
        assignment: Assignment | None,
    ) -> Packet:
        progress = self._progress(session)
        if request.round < progress.round:
            raise PeerError(
                COORDINATOR, f"replayed round {request.round} in round {progress.round}"
            )
        if step is Step.CLOSE:
            self._close(progress.replace(round=request.round))
            done = say.Acknowledgement.said(request.scope, self._party.name, request=digest)
            return self._packet(step, done)
        if isinstance(request, say.Train) and request.round > progress.round:
            progress = self._begin(session, request, digest)
        state = progress.state
        if state is None or request.round != progress.round:
            raise PeerError(
                COORDINATOR, f"sent {step} for round {request.round}, which is not open"
            )
        if step not in state.answers:
            _require_turn(step, state)
            round_ = Round(self._party, self._store, session, state)
            state = self._answer(step, round_, request, digest, assignment)
            progress.replace(state=state).save(self._store, _PROGRESS)
        if state.answers[step].request != digest:
            raise PeerError(COORDINATOR, f"sent a second, different {step} request in one round")
        if Step.CONFIRM in state.answers:
            self._store.erase(contribution.KEY)
            if step is Step.UPLOAD:
                raise PeerError(COORDINATOR, "asked again for an upload that has been erased")
        bulk = stored(self._store, UPLOAD_KEY) if step is Step.UPLOAD else b""
        return Packet(step, request.round, state.answers[step].reply, bulk)

    def _begin(self, session: Session, train: say.Train, digest: bytes) -> Progress:
        if train.roster != session.roster:
            raise PeerError(COORDINATOR, "began a round on another roster")
        if self._party.name not in train.cohort:
            raise PeerError(COORDINATOR, "asked this site to train outside the cohort")
        session.require_current(self._party, train.cohort)
        progress = Progress(
            run=session.run, round=train.round, state=RoundState.begin(train, digest)
        )
        progress.save(self._store, _PROGRESS)
        self._store.erase(contribution.KEY)
        return progress

    def _answer(
        self,
        step: Step,
        round_: Round,
        request: Statement,
        digest: bytes,
        assignment: Assignment | None,
    ) -> RoundState:
        reply: Statement
        match request:
            case say.Announcements():
                reply = round_.upload(request)
            case say.Draw():
                reply = round_.sketch(request, digest)
            case say.Verdict():
                reply = round_.confirm(request, digest)
            case say.Quorum():
                reply = round_.unmask(request)
            case say.Vanished():
                reply = round_.recover(request)
            case _:
                if digest != round_.state.opening.train_digest:
                    raise PeerError(
                        COORDINATOR, "sent a second, different train request in one round"
                    )
                reply = round_.train(assignment)
        signed = reply.sign(self._party.key)
        answers = {**round_.state.answers, step.value: Answer(request=digest, reply=signed.pack())}
        state = round_.state.replace(answers=answers)
        return state.replace(announcement=signed.digest) if step is Step.TRAIN else state

    def _packet(self, step: Step, reply: Statement) -> Packet:
        return Packet(step, reply.round, reply.sign(self._party.key).pack())


def _require_turn(step: Step, state: RoundState) -> None:
    if (after := MOVES[step].after) and after not in state.answers:
        raise PeerError(COORDINATOR, f"sent {step} before {after}")
    for later in ROUND_STEPS[ROUND_STEPS.index(step) + 1 :]:
        if later in state.answers:
            raise PeerError(COORDINATOR, f"sent {step} after {later}")
