"""A site's part in one round: what it checks at each step, and what it answers."""

import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Protocol

from secagg.crypto.hashing import SEED_BYTES, Bytes
from secagg.crypto.masks import Words
from secagg.crypto.sealing import seal
from secagg.errors import PeerError, UpdateError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.admission import objection
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.responder import Answer
from secagg.protocol.session import Session, require_minimum
from secagg.protocol.site import contribution, testimony
from secagg.protocol.site.contribution import Assignment
from secagg.protocol.site.encrypting import Encrypting
from secagg.protocol.site.masking import Masking
from secagg.protocol.store import Buffer, Store, Write
from secagg.protocol.terms import Opening, Terms, require_fair_reasons
from secagg.protocol.wire import Record, Signed, stored
from secagg.tensors import sketch

_CIPHERTEXTS = f"{contribution.KEY}/upload"  # erased along with the update


class Hiding(Protocol):
    """What masks and CKKS each do for a site."""

    @property
    def size(self) -> int:
        """Of the hidden update, in bytes."""

    def hide(self, chunks: Iterable[Words], write: Write) -> dict[str, object]:
        """Write the hidden update, and return this scheme's fields of the upload statement."""


class RoundState(Record):
    opening: Opening
    self_seed: bytes
    answers: dict[str, Answer] = {}
    announcement: bytes = b""
    upload: bytes = b""
    drawn_uploads: dict[str, bytes] | None = None
    sketch_seed: bytes = b""
    accepted: tuple[str, ...] = ()
    transcript: bytes = b""
    claim_hashes: dict[str, bytes] = {}

    @classmethod
    def begin(cls, train: say.Train, digest: bytes) -> "RoundState":
        opening = Opening(train=train, train_digest=digest, announced={})
        return cls(opening=opening, self_seed=secrets.token_bytes(SEED_BYTES))


class Round:
    """Each method takes a verified request and updates `state`, which the caller then stores."""

    def __init__(self, party: Party, store: Store, session: Session, state: RoundState) -> None:
        self.state = state
        self._party = party.in_round(state.opening.train)
        self._store = store
        self._session = session
        self._site = party.name
        self._scope = state.opening.train.scope
        self._hidden: Bytes | None = None

    @cached_property
    def _terms(self) -> Terms:
        return Terms(self._party.plan, self._party.plan_digest, self.state.opening)

    @property
    def _masking(self) -> Masking:
        return Masking(self._terms, self._site, self.state.self_seed, self._session.links)

    def train(self, assignment: Assignment | None) -> say.Announcement:
        opening = self.state.opening
        if assignment is None or assignment.digest != opening.train.model:
            raise PeerError(COORDINATOR, "sent a model other than the one that it signed")
        if assignment.tally != opening.train.tally:
            raise PeerError(COORDINATOR, "called an update a tally, or a tally an update")
        peers = self._party.plan.partners(self._site, opening.train.cohort)
        unpaired = sorted(peers - self._session.links.keys())
        return contribution.announce(
            self._party, self._store, opening.train, opening.train_digest, assignment, unpaired
        )

    def upload(self, request: say.Announcements) -> say.Upload:
        own = request.announcements.get(self._site)
        if own is None or own.digest != self.state.announcement:
            raise PeerError(COORDINATOR, "left this site's announcement out of the cohort")
        opening = self._session.settle(self._party, self.state.opening, request.announcements)
        self.state = self.state.replace(opening=opening)
        hiding = self._encrypting(request.key) if self._party.plan.encrypted else self._masking
        # The limits are checked again on the accepted set, but the sketch leaves before that.
        if found := objection(self._terms, self._terms.cohort):
            raise PeerError(COORDINATOR, f"put {found[0]} in the cohort, but {found[1]}")
        self._hidden, digest, fields = self._hide(hiding)
        if self._party.plan.encrypted:
            self._store.put(_CIPHERTEXTS, self._hidden)
        self.state = self.state.replace(upload=digest)
        return say.Upload.said(
            self._scope, self._site, context=self._terms.context, hidden=digest, **fields
        )

    def hidden_update(self) -> Bytes:
        """The same bytes every time. Masks give them again, and ciphertexts have to be kept."""
        if self._hidden is not None:
            return self._hidden
        if self._party.plan.encrypted:
            return stored(self._store, _CIPHERTEXTS)
        hidden, digest, _ = self._hide(self._masking)
        # Two different uploads under the same masks would give away their difference.
        if digest != self.state.upload:
            raise UpdateError("its stored update is damaged")
        return hidden

    def _hide(self, hiding: Hiding) -> tuple[Bytes, bytes, dict[str, object]]:
        hasher = derivations.bulk_hasher(self._terms.context, self._site)
        hidden = Buffer(hiding.size)

        def write(piece: Bytes) -> None:
            hasher.update(piece)
            hidden.write(piece)

        fields = hiding.hide(contribution.encoded(self._store, self._terms, self._site), write)
        return hidden.value, hasher.finalize(), fields

    def _encrypting(self, signed: Signed | None) -> Hiding:
        if signed is None:
            raise PeerError(COORDINATOR, "sent no key of the referee's to encrypt to")
        key = self._session.verify_peer(self._party, say.RoundKey, signed, REFEREE, self._scope).key
        self.state = self.state.replace(opening=self.state.opening.replace(key=signed.digest))
        return Encrypting(self._terms, self._site, key, self._session.members[REFEREE].sealing_key)

    def _for_the_judge(self, what: str, data: bytes) -> bytes:
        if not self._party.plan.referee:
            return data
        binding = derivations.referee_binding(what, self._terms.context, self._site)
        return seal(self._session.members[REFEREE].sealing_key, data, binding)

    def sketch(self, draw: say.Draw, digest: bytes) -> say.SketchReport:
        if not self._party.plan.filtered:
            raise PeerError(COORDINATOR, "asked for a sketch, but the plan has no filter")
        commitment = derivations.nonce_commitment(self._scope, draw.nonce)
        if commitment != self.state.opening.train.commitment:
            raise PeerError(COORDINATOR, "sent a nonce other than the one that it committed to")
        self._require_own_upload(draw.uploads)
        seed = derivations.sketch_seed(self._terms.context, draw.nonce, draw.uploads)
        chunks = contribution.encoded(self._store, self._terms, self._site, floats_only=True)
        values = self._for_the_judge("sketch", sketch.to_bytes(sketch.sketch(seed, chunks)))
        self.state = self.state.replace(drawn_uploads=draw.uploads, sketch_seed=seed)
        return say.SketchReport.said(
            self._scope, self._site, context=self._terms.context, draw=digest, sketch=values
        )

    def confirm(self, verdict: say.Verdict, digest: bytes) -> say.Confirmation:
        terms, accepted = self._terms, set(verdict.accepted)
        if verdict.context != terms.context:
            raise PeerError(COORDINATOR, "sent a verdict on another model or other scales")
        if terms.plan.filtered and verdict.uploads != self.state.drawn_uploads:
            raise PeerError(COORDINATOR, "sent a verdict on uploads other than those sketched")
        self._require_own_upload(verdict.uploads)
        if not accepted <= verdict.uploads.keys() <= set(terms.cohort):
            raise PeerError(COORDINATOR, "accepted a site that has no upload in this cohort")
        require_fair_reasons(terms, verdict)
        require_minimum(terms.plan, len(accepted), "an accepted set")
        # One site's refusal would not protect it: the others could recover its seeds without it.
        if found := objection(terms, accepted):
            raise PeerError(COORDINATOR, f"accepted {found[0]}, but {found[1]}")
        transcript = derivations.transcript(terms.context, digest)
        self.state = self.state.replace(accepted=verdict.accepted, transcript=transcript)
        return say.Confirmation.said(self._scope, self._site, transcript=transcript)

    def unmask(self, quorum: say.Quorum) -> say.Seeds:
        for site, signed in quorum.confirmations.items():
            said = self._session.verify_peer(
                self._party, say.Confirmation, signed, site, self._scope
            )
            if site not in self._terms.cohort or said.transcript != self.state.transcript:
                raise PeerError(COORDINATOR, f"counted {site}, who did not confirm this verdict")
        given, needed = len(quorum.confirmations), self._terms.plan.quorum(len(self._terms.cohort))
        if given < needed:
            raise PeerError(COORDINATOR, f"asked to unmask with {given} of {needed} confirmations")
        seeds = self._masking.release_seeds(self.state.accepted)
        return say.Seeds.said(self._scope, self._site, seeds=seeds)

    def recover(self, vanished: say.Vanished) -> say.Shares:
        shares = self._masking.release_shares(vanished.shares, self.state.accepted)
        return say.Shares.said(self._scope, self._site, shares=shares)

    def blame(self) -> say.Claims:
        state = self.state
        claims = testimony.mask_claims(self._masking, state.accepted, state.sketch_seed)
        said = say.Claims.said(
            self._scope,
            self._site,
            transcript=state.transcript,
            hashes={
                peer: derivations.claim_hash(state.transcript, c) for peer, c in claims.items()
            },
            claims=self._for_the_judge("claims", b"".join(claims.values())),
        )
        self.state = state.replace(claim_hashes=said.hashes)
        return said

    def dispute(self, request: say.Dispute) -> say.Disclosure:
        theirs = {
            peer: self._session.verify_peer(self._party, say.Claims, signed, peer, self._scope)
            for peer, signed in request.claims.items()
        }
        testimony.require_conflicts(
            self._site, self.state.transcript, self.state.claim_hashes, theirs
        )
        links = {peer: self._session.links[peer].halves for peer in theirs}
        halves = {peer: (link[self._site], link[peer]) for peer, link in links.items()}
        return say.Disclosure.said(self._scope, self._site, halves=halves)

    def _require_own_upload(self, uploads: dict[str, bytes]) -> None:
        if uploads.get(self._site) != self.state.upload:
            raise PeerError(COORDINATOR, "listed an upload other than this site's own")
