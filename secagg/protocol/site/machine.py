"""The site as a state machine: it verifies a request, stores its answer, and only then replies."""

from functools import partial

from secagg.crypto.hashing import sha256
from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.privacy import charged
from secagg.protocol.responder import Responder
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.session import Session
from secagg.protocol.site import answers, contribution
from secagg.protocol.site.contribution import Assignment
from secagg.protocol.site.round import SiteRound, SiteRoundState
from secagg.protocol.steps import SITE_STEPS, Step, require_turn
from secagg.protocol.store import Store
from secagg.protocol.turn import Answer
from secagg.protocol.wire import Packet, Record, Statement

_PROGRESS = "progress"
_NOTICE = "notice"


class Progress(Record):
    """The latest round that the site has begun. Once that round is closed it has no state."""

    run: bytes
    round: int
    begun: int = 0  # rounds, over all of this folder's runs
    spent: dict[str, float] = {}  # of its privacy, by plan
    state: SiteRoundState | None = None


def latest_progress(store: Store) -> Progress | None:
    return Progress.find(store, _PROGRESS)


class Site(Responder):
    """A site's side of the protocol: `handle` takes a request and returns the signed reply.

    It gives one answer to each step of a round, and repeats that for an identical request.
    """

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
                    said = answers.announce(round_, digest, assignment)
                case say.Announcements():
                    said, hidden = answers.upload(round_, scheme, request)
                case say.Draw():
                    said = answers.report_sketch(round_, request, digest)
                case _:
                    said = scheme.answer(step, request, digest)
            answer = Answer(request=digest, reply=said.sign(party.key).pack())
            round_.change(answers={**state.answers, step.value: answer})
            progress.replace(state=round_.state).save(self._store, _PROGRESS)
        reply = round_.state.answers[step].repeat(digest, step)
        scheme.after_answer(request)
        if step is Step.UPLOAD and hidden is None:
            hidden = scheme.hidden_again()
        return Packet(step, request.round, reply, hidden or b"")

    def _begin(self, session: Session, last: Progress, train: say.Train, digest: bytes) -> Progress:
        if self._party.name not in train.cohort:
            raise PeerError(COORDINATOR, "asked this site to train outside the cohort")
        session.require_current_cohort(self._party, train, self._revocations())
        self._party.policy.require_another_round(last.begun)
        state = SiteRoundState.begin(train, digest)
        progress = last.replace(round=train.round, begun=last.begun + 1, state=state)
        progress.save(self._store, _PROGRESS)
        self._store.erase(contribution.KEY)
        self._store.erase(_NOTICE)
        return progress
