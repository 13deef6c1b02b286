"""A site's part under masks: what it checks before it releases anything, and what it releases."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from secagg.crypto import shamir
from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import WORD, Mask, Words, sum_of
from secagg.crypto.sealing import decrypt, encrypt
from secagg.errors import PeerError, SiteFault, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.admission import objection
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.lock import Lock
from secagg.protocol.messages import SealedShares
from secagg.protocol.plan import COORDINATOR, SITES
from secagg.protocol.schemes.interface import SitePart
from secagg.protocol.schemes.masks import claims
from secagg.protocol.schemes.masks.cover import Cover
from secagg.protocol.schemes.masks.unmasking import seeds_lock
from secagg.protocol.session import SESSION, Link, require_minimum
from secagg.protocol.site import contribution
from secagg.protocol.site.round import HiddenUpdate, SiteRound
from secagg.protocol.steps import Step
from secagg.protocol.store import put_unflushed
from secagg.protocol.terms import Terms, require_fair_reasons
from secagg.protocol.wire import Statement, stored
from secagg.tensors import sketch
from secagg.tensors.layout import spans
from secagg.tensors.parallel import Ahead, suits_training


@dataclass(frozen=True)
class Masking:
    """One site's seeds in one round: its self seed, and a pair seed for each neighbour."""

    terms: Terms
    site: str
    self_seed: bytes = field(repr=False)
    links: Mapping[str, Link] = field(repr=False)

    def seed(self, other: str) -> bytes:
        if other == self.site:
            return self.self_seed
        return derivations.pair_seed(self.links[other].secret, self.terms.upload_context)

    @cached_property
    def seeds(self) -> dict[str, bytes]:
        return {other: self.seed(other) for other in self.terms.seeds_of(self.site)}

    def masks(self) -> list[Mask]:
        """The self mask comes first."""
        return [Mask(seed, subtract=other < self.site) for other, seed in self.seeds.items()]

    def commitments(self) -> dict[str, bytes]:
        context = self.terms.upload_context
        return {
            other: derivations.seed_commitment(context, self.site, other, seed)
            for other, seed in self.seeds.items()
        }

    def deal_shares(self) -> dict[str, SealedShares]:
        holders = self.terms.neighbours(self.site)
        threshold = self.terms.plan.colluders + 1
        by_seed = [shamir.split(seed, len(holders), threshold) for seed in self.seeds.values()]
        return {
            holder: SealedShares(
                sealed=encrypt(self._shares_key(self.site, holder), b"".join(shares)),
                digest=derivations.shares_digest(self._hashes(self.site, holder, shares)),
            )
            for holder, shares in zip(holders, zip(*by_seed, strict=True), strict=True)
        }

    def release_seeds(self, accepted: Collection[str]) -> dict[str, bytes]:
        return {other: self.seed(other) for other in self.terms.releasable(self.site, accepted)}

    def release_shares(
        self, dealt: Mapping[str, SealedShares], accepted: Collection[str]
    ) -> dict[str, tuple[bytes, ...]]:
        released = {}
        for dealer, bundle in dealt.items():
            if dealer not in accepted or dealer not in self.terms.neighbours(self.site):
                raise PeerError(
                    COORDINATOR, f"asked for shares of {dealer}, who is not an accepted neighbour"
                )
            # Shares that do not open are the dealer's fault, and must not silence this holder.
            with suppress(VerificationError):
                released[dealer] = self._open(dealer, bundle, accepted)
        return released

    def _open(
        self, dealer: str, bundle: SealedShares, accepted: Collection[str]
    ) -> tuple[bytes, ...]:
        plain = decrypt(self._shares_key(dealer, self.site), bundle.sealed)
        shares = [plain[span] for span in spans(len(plain), shamir.SHARE_BYTES)]
        hashes = self._hashes(dealer, self.site, shares)
        seeds = self.terms.seeds_of(dealer)
        whole = len(plain) == len(seeds) * shamir.SHARE_BYTES
        if not whole or derivations.shares_digest(hashes) != bundle.digest:
            raise VerificationError("the shares are not those that their dealer signed")
        allowed = self.terms.releasable(dealer, accepted)
        return tuple(
            share if other in allowed else share_hash
            for other, share, share_hash in zip(seeds, shares, hashes, strict=True)
        )

    def _shares_key(self, dealer: str, holder: str) -> bytes:
        secret = self.links[holder if dealer == self.site else dealer].share_secret
        return derivations.shares_key(secret, self.terms.upload_context, dealer, holder)

    def _hashes(self, dealer: str, holder: str, shares: Iterable[bytes]) -> list[bytes]:
        return derivations.share_hashes(self.terms.upload_context, dealer, holder, shares)


class MasksAtSite(SitePart):
    """Masks the update, and answers `confirm`, `unmask`, `recover`, `blame` and `dispute`."""

    def __init__(self, round_: SiteRound, cover: Cover) -> None:
        super().__init__(round_)
        self._cover = cover
        self._drawn: Ahead[Words] | None = None
        self._drawn_for: tuple[object, ...] = ()  # the size and the masks

    @property
    def _masking(self) -> Masking:
        round_ = self.round
        return Masking(round_.terms, round_.site, round_.state.self_seed, round_.session.links)

    @contextmanager
    def working_ahead(self) -> Iterator[None]:
        """Draw the pair masks. A snapshot taken during training must not hold the self seed."""
        round_, party = self.round, self.round.party
        terms = Terms(party.plan, party.plan_digest, round_.state.setup.replace(early=True))
        if self._cover.adds_masks and suits_training(terms.layout.size):
            _, *shared = Masking(terms, round_.site, b"", round_.session.links).masks()
            self._drawn_for = terms.size, *shared
            self._drawn = Ahead(partial(sum_of, shared, terms.size))
            self._drawn.begin_with_training(terms.layout.size)
        try:
            yield
        finally:
            if self._drawn:  # in case it has not uploaded, or has failed
                self._drawn.made()
            self._drawn, self._drawn_for = None, ()

    def hide(self) -> tuple[HiddenUpdate, dict[str, object]]:
        masking = self._masking
        hidden = self._masked(masking)
        if not self._cover.adds_masks:  # if a power cut tears it, its digest shows that
            put_unflushed(self.round.store, contribution.UPLOAD, hidden.value)
        fields: dict[str, object] = {
            "commitments": masking.commitments(),
            "shares": masking.deal_shares(),
        }
        if words := masking.terms.relayed_words:
            rest, context = hidden.value[words * WORD.itemsize :], masking.terms.upload_context
            fields["rest"] = derivations.rest_digest(context, masking.site, rest)
        return hidden, fields

    def hidden_again(self) -> Bytes:
        if self._is_done_with_update:
            raise PeerError(COORDINATOR, "asked again for an upload that has been erased")
        hidden = self._masked(self._masking) if self._cover.adds_masks else self._stored()
        # Two different uploads under the same masks would give away their difference.
        if hidden.digest != self.round.state.upload:
            raise SiteFault("its stored update is damaged")
        return hidden.value

    def answer(self, step: Step, request: Statement, digest: bytes) -> Statement:
        match request:
            case say.Verdict():
                return self._confirm(request, digest)
            case say.Quorum():
                return self._unmask(request)
            case say.Vanished():
                shares = self._masking.release_shares(request.shares, self.round.state.accepted)
                return self.round.say(say.Shares, shares=shares)
            case say.Blame() if self.round.party.plan.traits.blame:
                return self._claim(request.coordinate)
            case say.Dispute():
                return self._disclose(request)
        return super().answer(step, request, digest)

    def early_seeds(self) -> tuple[say.Seeds, Lock] | None:
        lock = seeds_lock(self.round.terms, self.round.state.transcript)
        return (self._seeds(), lock) if lock and lock.can_shut(self.round.session.links) else None

    def after_answer(self, request: Statement) -> None:
        round_ = self.round
        if isinstance(request, say.Dispute):
            round_.session.disclosing(request.claims).save(round_.store, SESSION)
        if self._is_done_with_update and Step.CONFIRM in round_.state.answers:
            round_.store.erase(contribution.KEY)
        elif self._is_done_with_update:  # but what it dealt to the jury may be asked for again
            contribution.erase_plain(round_.store)

    @property
    def _is_done_with_update(self) -> bool:
        """A relay's sum is checked only after `confirm`, and its uploads may then be asked for.

        A dispute comes after all that, and ends a link that the upload could not be made without.
        """
        answers = self.round.state.answers
        if Step.SKETCH not in answers and Step.CONFIRM not in answers:
            return False
        return Step.DISPUTE in answers or not self.round.terms.relayed_words

    def _masked(self, masking: Masking) -> HiddenUpdate:
        round_, terms, (own, *shared) = self.round, self.round.terms, masking.masks()
        ahead = self._drawn if self._drawn_for == (terms.size, *shared) else None
        if ahead and (drawn := ahead.made()) is not None:
            pieces = self._cover.hide(terms, [own], round_.encoded())
            return HiddenUpdate.on_top_of(round_, drawn, pieces)
        pieces = self._cover.hide(terms, [own, *shared], round_.encoded())
        return HiddenUpdate.of(round_, terms.size * self._cover.value_bytes, pieces)

    def _stored(self) -> HiddenUpdate:
        kept = stored(self.round.store, contribution.UPLOAD)
        return HiddenUpdate.of(self.round, len(kept), [kept])

    def _confirm(self, verdict: say.Verdict, digest: bytes) -> say.Confirmation:
        round_, terms, accepted = self.round, self.round.terms, set(verdict.accepted)
        if verdict.context != terms.context:
            raise PeerError(COORDINATOR, "sent a verdict on another model or other scales")
        if terms.plan.filtered and verdict.uploads != round_.state.drawn_uploads:
            raise PeerError(COORDINATOR, "sent a verdict on uploads other than those sketched")
        round_.require_own_upload(verdict.uploads)
        if not accepted <= verdict.uploads.keys() <= set(terms.cohort):
            raise PeerError(COORDINATOR, "accepted a site that has no upload in this cohort")
        require_fair_reasons(terms, verdict)
        require_minimum(terms.plan, len(accepted), "an accepted set")
        # One site's refusal would not protect it: the others could recover its seeds without it.
        if found := objection(terms, accepted):
            raise PeerError(COORDINATOR, f"accepted {found[0]}, but {found[1]}")
        transcript = derivations.transcript(terms.context, digest)
        round_.change(accepted=verdict.accepted, transcript=transcript)
        return round_.say(say.Confirmation, transcript=transcript)

    def _unmask(self, quorum: say.Quorum) -> say.Seeds:
        round_ = self.round
        round_.require_quorum(quorum, round_.terms.voters, round_.state.transcript)
        return self._seeds()

    def _seeds(self) -> say.Seeds:
        seeds = self._masking.release_seeds(self.round.state.accepted)
        return self.round.say(say.Seeds, seeds=seeds)

    def _claim(self, coordinate: int | None) -> say.Claims:
        round_, terms, state = self.round, self.round.terms, self.round.state
        if not terms.plan.filtered or round_.site not in state.accepted:
            raise PeerError(COORDINATOR, "asked for blame from a site with no accepted sketch")
        # Its claims give its sketch away, so under a jury they are about one of its numbers.
        places = range(sketch.SIZE * len(terms.layout.groups))
        if coordinate not in (places if terms.plan.judge == SITES else [None]):
            raise PeerError(COORDINATOR, "asked for claims other than those that the judge needs")
        own = {
            peer: claims.mask_claim(terms, state.sketch_seed, self._masking.seed(peer), coordinate)
            for peer in claims.partners(terms, state.accepted, round_.site)
        }
        hashes = {peer: derivations.claim_hash(state.transcript, own[peer]) for peer in own}
        round_.change(claim_hashes=hashes, claimed_coordinate=coordinate)
        sent = JUDGES[terms.plan.judge].wrap(round_, "claims", b"".join(own.values()))
        return round_.say(
            say.Claims,
            transcript=state.transcript,
            hashes=hashes,
            claims=sent,
            coordinate=coordinate,
        )

    def _disclose(self, request: say.Dispute) -> say.Disclosure:
        round_, state, halves = self.round, self.round.state, {}
        for peer, signed in request.claims.items():
            said = round_.verify_peer(say.Claims, signed, peer)
            ours, its = state.claim_hashes.get(peer), said.hashes.get(round_.site)
            # Two honest sites claim the same for their mask, so a conflict proves the peer hostile.
            alike = (said.transcript, said.coordinate) == (
                state.transcript,
                state.claimed_coordinate,
            )
            if not alike or ours is None or its is None or ours == its:
                raise PeerError(
                    COORDINATOR, f"asked for the secret shared with {peer}, with no conflict"
                )
            link = round_.session.links[peer]
            halves[peer] = link.halves[round_.site], link.halves[peer]
        return round_.say(say.Disclosure, halves=halves)
