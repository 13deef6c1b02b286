"""The site as a state machine: it verifies a request, stores its answer, and only then replies."""

from functools import partial

from secagg.crypto.hashing import sha256
from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.privacy import charged
from secagg.protocol.responder import SESSION, Answer, Responder
from secagg.protocol.session import Session
from secagg.protocol.site import contribution
from secagg.protocol.site.contribution import Assignment
from secagg.protocol.site.round import Round, RoundState
from secagg.protocol.steps import MOVES, SITE_STEPS, Step
from secagg.protocol.store import Store
from secagg.protocol.wire import Packet, Record, Statement

_PROGRESS = "progress"
_NOTICE = "notice"


class Progress(Record):
    """The latest round that the site has begun. Once that round is closed it has no state."""

    run: bytes
    round: int
    begun: int = 0  # rounds, over all of this folder's runs
    spent: dict[str, float] = {}  # of its privacy, by plan
    state: RoundState | None = None


def latest_progress(store: Store) -> Progress | None:
    return Progress.find(store, _PROGRESS)


class Site(Responder):
    STEPS = SITE_STEPS

    def handle(self, packet: Packet, assignment: Assignment | None = None) -> Packet:
        if packet.step not in (Step.CLOSE, Step.LEAVE):  # which only erase
            self._party.policy.require_allows(self._party.plan, self._party.name)
        return self._respond(packet, partial(self._take_part, packet.step, assignment))

    def notice(self) -> str:
        """Why the coordinator keeps this site out, from when it says so until it asks it again."""
        return bytes(self._store.get(_NOTICE) or b"").decode()

    def _end_round(self, session: Session) -> None:
        self._close(self._progress(session))

    def _require_true_ending(self, session: Session, leave: say.Leave, packet: Packet) -> None:
        if leave.rounds < (latest := self._progress(session).round):
            raise PeerError(COORDINATOR, f"ended the run at round {leave.rounds}, after {latest}")
        if sha256(packet.bulk) != leave.file:
            raise PeerError(COORDINATOR, "sent a last model other than the one that it signed")

    def _progress(self, session: Session) -> Progress:
        progress = latest_progress(self._store)
        if progress and progress.run == session.run:
            return progress
        fresh = {"run": session.run, "round": 0, "state": None}
        return progress.replace(**fresh) if progress else Progress.model_validate(fresh)

    def _close(self, progress: Progress) -> None:
        progress.replace(state=None).save(self._store, _PROGRESS)
        self._store.erase(contribution.KEY)

    def _take_part(
        self,
        step_name: str,
        assignment: Assignment | None,
        session: Session,
        request: Statement,
        digest: bytes,
    ) -> Packet:
        step = Step(step_name)
        progress = self._progress(session)
        if request.round < progress.round:
            raise PeerError(
                COORDINATOR, f"replayed round {request.round} in round {progress.round}"
            )
        if isinstance(request, say.Close):
            if notice := request.notices.get(self._party.name):
                self._store.put(_NOTICE, notice.encode())
            self._close(progress.replace(round=request.round))
            done = say.Acknowledgement.said(request.scope, self._party.name, request=digest)
            return self._packet(step, done)
        if isinstance(request, say.Train) and request.round > progress.round:
            progress = self._begin(session, progress, request, digest)
        state = progress.state
        if state is None or request.round != progress.round:
            raise PeerError(
                COORDINATOR, f"sent {step} for round {request.round}, which is not open"
            )
        round_ = Round(self._party, self._store, session, state)
        if step not in state.answers:
            _require_turn(step, state)
            if step is Step.CONFIRM and self._party.plan.encrypted:
                raise PeerError(COORDINATOR, "sent confirm, which a round under CKKS does not have")
            if step in (Step.TRAIN, Step.UPLOAD):  # it is checked early, and paid with the upload
                spent = charged(self._party.plan, self._party.policy, progress.spent)
                progress = progress.replace(spent=spent) if step is Step.UPLOAD else progress
            state = self._answer(step, round_, request, digest, assignment)
            progress.replace(state=state).save(self._store, _PROGRESS)
        reply = state.answers[step].repeat(digest, step)
        if isinstance(request, say.Dispute):
            session.disclosing(request.claims).save(self._store, SESSION)
        if Step.CONFIRM in state.answers:
            self._store.erase(contribution.KEY)
            if step is Step.UPLOAD:
                raise PeerError(COORDINATOR, "asked again for an upload that has been erased")
        bulk = round_.hidden_update() if step is Step.UPLOAD else b""
        return Packet(step, request.round, reply, bulk)

    def _begin(self, session: Session, last: Progress, train: say.Train, digest: bytes) -> Progress:
        if self._party.name not in train.cohort:
            raise PeerError(COORDINATOR, "asked this site to train outside the cohort")
        session.require_current_cohort(self._party, train, self._revocations())
        self._party.policy.require_another_round(last.begun)
        state = RoundState.begin(train, digest)
        progress = last.replace(round=train.round, begun=last.begun + 1, state=state)
        progress.save(self._store, _PROGRESS)
        self._store.erase(contribution.KEY)
        self._store.erase(_NOTICE)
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
            case say.Blame():
                reply = round_.blame()
            case say.Dispute():
                reply = round_.dispute(request)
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


def _require_turn(step: Step, state: RoundState) -> None:
    if (after := MOVES[step].after) and after not in state.answers:
        raise PeerError(COORDINATOR, f"sent {step} before {after}")
    for later in SITE_STEPS[SITE_STEPS.index(step) + 1 :]:
        if later in state.answers:
            raise PeerError(COORDINATOR, f"sent {step} after {later}")
