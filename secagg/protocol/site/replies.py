"""What a site says in each step of a round in which it trains, and what it checks before that."""

import secrets
from collections.abc import Collection
from contextlib import nullcontext

from secagg.crypto.hashing import SEED_BYTES, Bytes, sha256
from secagg.errors import PeerError, SiteFault
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.admission import objection
from secagg.protocol.coarseness import coarseners
from secagg.protocol.early import allows_early, may_upload
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.judges.jury.juror import Juror, Seat
from secagg.protocol.lock import Lock
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.revocations import Revocations
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.site import contribution, repeats
from secagg.protocol.site.contribution import Assignment
from secagg.protocol.site.round import SiteRound
from secagg.protocol.steps import Step, require_turn
from secagg.protocol.store import intact, put_unflushed
from secagg.protocol.terms import Announced
from secagg.protocol.turn import Answer
from secagg.protocol.wire import Packet, Statement, sign_both

_DEALT = f"{contribution.KEY}/dealt"  # the shares of its sketch, which cannot be made again


class Replier:
    """Adds answers to a round's state. The site stores that before it asks for their packets."""

    def __init__(self, round_: SiteRound, assignment: Assignment | None, seat: Seat | None) -> None:
        self.round, self.seat = round_, seat
        self._assignment = assignment
        self._scheme = SCHEMES[round_.party.plan.scheme].site(round_)
        self._fresh: Bytes = b""  # the upload or the shares, if they have just been made

    def answer(self, step: Step, request: Statement, digest: bytes, uploaded: bytes = b"") -> None:
        """`uploaded` holds the subjects of the site's earlier uploads."""
        said: Statement
        rider: Statement | None = None
        readers: Collection[str] = ()
        match request:
            case say.Train():
                (said, rider), readers = self._train(digest, uploaded), request.cohort
            case say.Announcements(early=True):
                self._settle(request)
                return self._note(step, digest, self.round.state.answers[Step.TRAIN].passenger)
            case say.Announcements():
                self._settle(request)
                said = self._upload()
            case say.Draw():
                said = self._report_sketch(request, digest)
                readers = {*request.uploads, *request.reserves} if said.dealt else ()
            case say.Verdict():
                said = self._scheme.answer(step, request, digest)
                if early := self._scheme.early_seeds():
                    return self._note(step, digest, *self._with_seeds(said, request, *early))
            case say.Quorum() if self.seat:
                juror = self._juror(self.seat)
                said = self._scheme.answer(step, request, digest)
                said, self.seat = said.replace(total=juror.total(request)), juror.state
            case _:
                said = self._scheme.answer(step, request, digest)
        return self._note(step, digest, *self._signed(said, rider, readers))

    def take_passenger(self, request: Statement, digest: bytes) -> None:
        """Act on the `upload` request that came with a later one, since its answer has left."""
        require_turn(Step.UPLOAD, self.round.state.answers)
        if not (isinstance(request, say.Announcements) and request.early):
            raise PeerError(COORDINATOR, "skipped the upload, and let no early ones stand")
        self.answer(Step.UPLOAD, request, digest)

    def packet(self, step: Step, request: Statement, digest: bytes) -> Packet:
        """Return the stored answer to this request, with all that travels beside it."""
        state = self.round.state
        reply, passenger = state.answers[step].repeat(digest, step), state.answers[step].passenger
        self._scheme.after_answer(request)
        if step is Step.TRAIN and Step.UPLOAD in state.answers:
            passenger = b""  # it has either served or been replaced
        bulk: Bytes = b""
        if step is Step.UPLOAD or (step is Step.TRAIN and passenger):
            bulk = self._fresh or self._scheme.hidden_again()
        elif step is Step.SKETCH and state.dealt:
            bulk = self._fresh or self._dealt_again()
        return Packet(step, request.round, reply, bulk, passenger)

    def _dealt_again(self) -> Bytes:
        if Step.CONFIRM in self.round.state.answers:
            raise PeerError(COORDINATOR, "asked again for shares that have been erased")
        if (dealt := intact(self.round.store, _DEALT, self.round.state.dealt)) is None:
            raise SiteFault("the stored shares of its sketch are damaged")
        return dealt

    def _note(self, step: Step, request: bytes, reply: bytes, passenger: bytes = b"") -> None:
        answer = Answer(request=request, reply=reply, passenger=passenger)
        self.round.change(answers={**self.round.state.answers, step.value: answer})

    def _signed(
        self, said: Statement, rider: Statement | None, readers: Collection[str] = ()
    ) -> tuple[bytes, bytes]:
        """Return a reply and its passenger. `readers` are the sites that may be shown the reply."""
        # Only a proposal shows that no member is of the first release, which takes no short cut.
        short = self.round.state.setup.train.proposal is not None
        reply, passenger = sign_both(said, rider, self.round.party.key, joint=short)
        return self.round.session.with_macs(said, reply, readers if short else ()).pack(), passenger

    def _with_seeds(
        self, said: Statement, verdict: say.Verdict, seeds: say.Seeds, lock: Lock
    ) -> tuple[bytes, bytes]:
        total = self._juror(self.seat).locked_total(verdict) if self.seat else b""
        reply, signed = self._signed(said, seeds.replace(total=total))
        return reply, lock.shut(self.round.site, self.round.session.links, signed).pack()

    def _juror(self, seat: Seat) -> Juror:
        round_ = self.round
        return Juror(round_.party, round_.store, round_.session, round_.scope, seat)

    def _train(self, digest: bytes, uploaded: bytes) -> tuple[say.Announcement, say.Upload | None]:
        """Train and store the update. Return what the site says of it, and any early upload."""
        round_, assignment = self.round, self._assignment
        party, train = round_.party, round_.state.setup.train
        if digest != round_.state.setup.train_digest:
            raise PeerError(COORDINATOR, "sent a second, different train request in one round")
        if assignment is None or assignment.digest != train.model:
            raise PeerError(COORDINATOR, "sent a model other than the one that it signed")
        if assignment.tally != train.tally:
            raise PeerError(COORDINATOR, "called an update a tally, or a tally an update")
        partners = party.plan.partners(party.name, train.cohort)
        unpaired = sorted(partners - round_.session.links.keys())
        invited = train.invites and allows_early(party.plan)
        is_likely = invited and not unpaired and party.policy.max_repeats is None
        with self._scheme.working_ahead() if is_likely else nullcontext():
            said, tagged = contribution.announce(
                party, round_.store, train, digest, assignment, unpaired
            )
            subject = repeats.noticed(round_, assignment, uploaded)
            round_.change(announcement=said.digest, tagged=tagged, subject=subject)
            return said, self._upload_early(said) if invited else None

    def _upload_early(self, said: say.Announcement) -> say.Upload | None:
        round_, setup = self.round, self.round.state.setup
        own = Announced(announcement=said, digest=round_.state.announcement)
        round_.change(setup=setup.replace(announced={round_.site: own}, early=True))
        if may_upload(round_.terms, round_.site):
            return self._upload()
        round_.change(setup=setup)
        return None

    def _settle(self, request: say.Announcements) -> None:
        """Verify the cohort's announcements, and take the terms that they make."""
        round_, cohort, early = self.round, request.announcements, bool(request.early)
        own = cohort.get(round_.site)
        if own is None or own.digest != round_.state.announcement:
            raise PeerError(COORDINATOR, "left this site's announcement out of the cohort")
        if early and not round_.state.setup.early:
            raise PeerError(COORDINATOR, "let the early uploads stand, and this site made none")
        round_.change(setup=round_.session.settle(round_.party, round_.state.setup, cohort, early))
        self._scheme.take_key(request)
        # The limits are checked again on the accepted set, but the sketch leaves before that.
        if found := objection(round_.terms, round_.terms.cohort):
            raise PeerError(COORDINATOR, f"put {found[0]} in the cohort, but {found[1]}")
        for giant, why in coarseners(round_.terms, [round_.site]).items():
            raise PeerError(COORDINATOR, f"put {giant} in the cohort, which {why}")

    def _upload(self) -> say.Upload:
        round_ = self.round
        round_.change(self_seed=secrets.token_bytes(SEED_BYTES))
        hidden, fields = self._scheme.hide()
        round_.change(upload=hidden.digest)
        self._fresh, context = hidden.value, round_.terms.upload_context
        return round_.say(say.Upload, context=context, hidden=hidden.digest, **fields)

    def _report_sketch(self, draw: say.Draw, digest: bytes) -> say.SketchReport:
        """Return the sketch of the update, under the map that the nonce and all uploads fix."""
        round_, party, train = self.round, self.round.party, self.round.state.setup.train
        reserves = train.replace(cohort=draw.reserves)
        round_.session.require_current_cohort(party, reserves, Revocations(party, round_.store))
        if not party.plan.filtered:
            raise PeerError(COORDINATOR, "asked for a sketch, but the plan has no filter")
        if derivations.nonce_commitment(round_.scope, draw.nonce) != train.commitment:
            raise PeerError(COORDINATOR, "sent a nonce other than the one that it committed to")
        round_.require_own_upload(draw.uploads)
        seed = derivations.sketch_seed(round_.terms.context, draw.nonce, draw.uploads)
        values = round_.terms.sketch_groups(seed, round_.encoded)
        round_.change(drawn_uploads=draw.uploads, sketch_seed=seed)
        said, dealt = JUDGES[party.plan.judge].report(round_, draw, digest, values)
        if dealt:
            self._fresh = dealt
            round_.change(dealt=sha256(dealt))
            put_unflushed(round_.store, _DEALT, dealt)
        return said
