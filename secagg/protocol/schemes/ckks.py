"""CKKS: sites encrypt to the referee's key, the coordinator adds, and the referee decrypts once.

Each site also seals checksums to the referee, by which it tells the sum of the accepted sites from
anything else that the coordinator might ask it to decrypt. In turn, a tag after each upload lets
the coordinator tell that sum from anything else that the referee might give it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from secagg.crypto import ckks
from secagg.crypto.checksum import CHECKSUM_BYTES, PAD_SLOTS, PRIME, Block, Checksum, Tag, pad_in
from secagg.crypto.hashing import Bytes
from secagg.crypto.masks import WORD, Words
from secagg.crypto.sealing import SEAL_OVERHEAD
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.plan import COORDINATOR, REFEREE, Plan
from secagg.protocol.referee.state import SUM, ExpectedSum, RefereeRound, Sealed, Unsealed
from secagg.protocol.schemes.interface import (
    CheckFailed,
    CoordinatorPart,
    Logged,
    RefereePart,
    Scheme,
    SitePart,
)
from secagg.protocol.site import contribution
from secagg.protocol.site.round import HiddenUpdate, SiteRound
from secagg.protocol.steps import Step
from secagg.protocol.terms import RoundSetup, Terms
from secagg.protocol.wire import Packet, Signed, Statement, stored
from secagg.tensors.layout import raw

_CHECKSUMS = "checksums"


def ciphertext_count(terms: Terms) -> int:
    return math.ceil((terms.size + PAD_SLOTS * bool(terms.plan.tagged)) / (ckks.SLOTS - PAD_SLOTS))


def _ciphertext_bytes(terms: Terms) -> int:
    return ciphertext_count(terms) * ckks.ciphertext_bytes()


def _tag_bytes(terms: Terms) -> int:
    return CHECKSUM_BYTES * bool(terms.plan.tagged)


class _AtSite(SitePart):
    public_key: bytes
    tag: Tag | None = None

    def take_key(self, request: say.Announcements) -> None:
        if self.round.party.plan.tagged:
            seed = request.tag_seed
            # Under different seeds, the tags' sum would be an equation on one site's update.
            if not seed or derivations.tag_commitment(seed) != self.round.state.setup.train.tag:
                raise PeerError(COORDINATOR, "sent a seed for the tag that it had not committed to")
            self.tag = Tag(seed)
        if (key := request.key) is None:
            raise PeerError(COORDINATOR, "sent no key of the referee's to encrypt to")
        self.public_key = self.round.verify_peer(say.RoundKey, key, REFEREE).key
        self.round.change(setup=self.round.state.setup.replace(key=key.digest))

    def hide(self) -> tuple[HiddenUpdate, dict[str, object]]:
        round_, terms, checksums = self.round, self.round.terms, []
        checksum = Checksum(derivations.checksum_seed(terms.context), ckks.SLOTS)
        chunks = self.tag.padded(round_.encoded()) if self.tag else round_.encoded()

        def blocks() -> Iterator[Block]:
            for block in checksum.blocks(chunks):
                checksums.append(checksum(block))
                yield block

        def pieces() -> Iterator[Bytes]:
            yield from ckks.encrypt(self.public_key, blocks())
            if self.tag:  # not in the statement, which the referee sees
                yield self.tag.value.to_bytes(CHECKSUM_BYTES, "little")

        hidden = HiddenUpdate.of(round_, _ciphertext_bytes(terms) + _tag_bytes(terms), pieces())
        round_.store.put(
            contribution.UPLOAD, hidden.value
        )  # since SEAL's noise cannot be made again
        sealed = round_.seal_to_referee(_CHECKSUMS, np.array(checksums, "<u8").tobytes())
        return hidden, {"checksums": sealed}

    def hidden_again(self) -> Bytes:
        if Step.SKETCH in self.round.state.answers:
            raise PeerError(COORDINATOR, "asked again for an upload that has been erased")
        return stored(self.round.store, contribution.UPLOAD)

    def after_answer(self, request: Statement) -> None:
        """Erase the update after its last use, so that the site need not be sent `close`."""
        round_ = self.round
        if isinstance(request, say.Draw):
            round_.store.erase(contribution.KEY)
        elif isinstance(request, say.Announcements) and not round_.party.plan.filtered:
            contribution.erase_plain(round_.store)


class _AtCoordinator(CoordinatorPart):
    def whom_to_ask(self, step: Step) -> Sequence[str] | None:
        ledger = self.ledger
        if step is Step.OPEN:
            size = _ciphertext_bytes(ledger.terms)
            vectors = (memoryview(ledger.hidden(site))[:size] for site in ledger.accepted)
            try:
                ledger.keep_hidden_sum(ckks.add(vectors), size)
            except VerificationError as error:
                raise CheckFailed(str(error)) from None
        return [REFEREE] if step in (Step.KEY, Step.OPEN) else None

    def requests(self, step: Step, parties: Sequence[str]) -> Mapping[str, Statement]:
        ledger = self.ledger
        if step is Step.KEY:
            return {REFEREE: ledger.say(say.KeyRequest)}
        digest = derivations.bulk_digest(ledger.terms.context, COORDINATOR, self.bulk(step))
        return {REFEREE: ledger.say(say.Open, ciphertexts=digest)}

    def bulk(self, step: Step) -> Bytes:
        return self.ledger.hidden(COORDINATOR) if step is Step.OPEN else b""

    def uploads_for_the_judge(self) -> dict[str, Signed]:
        return self.ledger.all_signed(Step.UPLOAD, self.ledger.present())

    def check_reply(self, reply: Statement, packet: Packet) -> None:
        match reply:
            case say.RoundKey():
                ckks.check_public_key(reply.key)
            case say.Upload():
                count = ciphertext_count(self.ledger.terms)
                end = max(len(packet.bulk) - _tag_bytes(self.ledger.terms), 0)
                ckks.check_ciphertexts(memoryview(packet.bulk)[:end], count)
                if len(reply.checksums) != count * CHECKSUM_BYTES + SEAL_OVERHEAD:
                    raise VerificationError("it does not hold one checksum for each ciphertext")
                # It goes on to the referee, who allows no room for shares.
                if len(packet.message) > Statement.max_bytes(0) + len(reply.checksums):
                    raise VerificationError("it holds more than its checksums")
            case say.Opened() if reply.sum is not None:
                terms = self.ledger.terms
                digest = derivations.bulk_digest(terms.context, REFEREE, packet.bulk)
                if len(packet.bulk) != terms.size * WORD.itemsize or digest != reply.sum:
                    raise VerificationError("its sum is not the one that it signed")

    def have_erased(self) -> Sequence[str]:
        return self.ledger.present() if self.ledger.state.all_current else ()

    def require_enough(self, step: Step) -> None:
        self.ledger.require_minimum(self.ledger.answered(step), f"answered {step}")

    def end(self, step: Step) -> Words | None:
        ledger = self.ledger
        if step is Step.KEY:
            ledger.change(setup=ledger.state.setup.replace(key=ledger.signed(step, REFEREE).digest))
            return None
        if (opened := ledger.reply(say.Opened, REFEREE)).sum is None:
            raise CheckFailed(
                "the referee found that the sum does not match the sites' checksums: a site sent a "
                "ciphertext under another key, or a wrong checksum"
            )
        total = np.frombuffer(ledger.hidden(REFEREE), WORD)
        if ledger.party.plan.tagged and not self._has_the_tags(total, opened.pad or 0):
            raise CheckFailed(
                "the sum does not match the sites' tags: the referee altered it, or a site sent a "
                "wrong tag"
            )
        return total

    def _has_the_tags(self, total: Words, pad: int) -> bool:
        ledger, tag = self.ledger, Tag(self.ledger.tag_seed)
        tag.add(total)
        tags = (ledger.hidden(site)[-CHECKSUM_BYTES:] for site in ledger.accepted)
        return not (sum(int.from_bytes(own, "little") for own in tags) - tag.value - pad) % PRIME


class _AtReferee(RefereePart):
    def sealed_by(self, site: str, request: say.VerdictRequest, terms: Terms) -> list[Sealed]:
        if site not in request.statements:
            raise PeerError(COORDINATOR, f"left out the statement on {site}'s upload")
        upload = self.round.verify_peer(say.Upload, request.statements[site], site)
        size = CHECKSUM_BYTES * ciphertext_count(terms)
        return [Sealed(_CHECKSUMS, site, upload.context, upload.checksums, size)]

    def allow(self, setup: RoundSetup, terms: Terms, verdict: say.Verdict, plain: Unsealed) -> None:
        rows = [np.frombuffer(plain[_CHECKSUMS, site], "<u8").tolist() for site in verdict.accepted]
        sums = np.array([sum(column) % PRIME for column in zip(*rows, strict=True)], "<u8")
        expected = ExpectedSum(context=terms.context, size=terms.size, checksums=sums.tobytes())
        self.round.change(expected=expected)

    def answer(self, step: Step, request: Statement, digest: bytes, bulk: Bytes) -> Statement:
        match request:
            case say.KeyRequest():
                secret, public = ckks.generate_keys()
                reply = self.round.say(say.RoundKey, key=public)
                self.round.change(secret_key=secret, key=reply.digest)
                return reply
            case say.Open():
                return self._open(request, digest, bulk)
        return super().answer(step, request, digest, bulk)

    def _open(self, request: say.Open, digest: bytes, ciphertexts: Bytes) -> say.Opened:
        round_, state = self.round, self.round.state
        # Even an attempt that a crash cuts short counts: each could tell whether a guess passed.
        if state.open_request not in (b"", digest):
            raise PeerError(COORDINATOR, "sent a second, different open request in one round")
        if (expected := state.expected) is None or not state.secret_key:
            raise PeerError(COORDINATOR, "asked to open a sum that no verdict of this round allows")
        round_.change(open_request=digest)
        round_.save()
        context = expected.context
        if derivations.bulk_digest(context, COORDINATOR, ciphertexts) != request.ciphertexts:
            raise PeerError(COORDINATOR, "sent ciphertexts other than those that it signed")
        total = _decrypted(state.secret_key, expected, ciphertexts)
        opened = b"" if total is None else raw(total[: expected.size])
        round_.store.put(SUM, opened)
        round_.change(secret_key=b"")
        if total is None:
            return round_.say(say.Opened, sum=None)
        pad = pad_in(total[expected.size :][:PAD_SLOTS]) if round_.party.plan.tagged else None
        return round_.say(
            say.Opened, sum=derivations.bulk_digest(context, REFEREE, opened), pad=pad
        )


def _decrypted(secret_key: bytes, expected: ExpectedSum, ciphertexts: Bytes) -> Words | None:
    """Return the sum of the accepted sites, or None if the ciphertexts hold anything else."""
    ckks.check_ciphertexts(ciphertexts, expected.ciphertexts)
    checksum = Checksum(derivations.checksum_seed(expected.context), ckks.SLOTS)
    total = np.empty((expected.ciphertexts, ckks.SLOTS - PAD_SLOTS), WORD)
    checksums = np.frombuffer(expected.checksums, "<u8").tolist()
    sound = True
    # Every position is checked, since which one failed first would itself be an answer.
    for row, wanted, (block, on_grid) in zip(
        total, checksums, ckks.decrypt(secret_key, ciphertexts), strict=True
    ):
        sound &= on_grid & (checksum(block) == wanted)
        row[:] = block[:-PAD_SLOTS]
    return total.reshape(-1) if sound else None


class Ckks(Scheme):
    """Homomorphic encryption, under a key that the referee makes for each round."""

    max_values = say.MAX_ENCRYPTED_VALUES
    method, participle = "CKKS encryption", "encrypted"
    promise = "Updates are encrypted. The referee and the coordinator together could read them."

    def site(self, round_: SiteRound) -> SitePart:
        return _AtSite(round_)

    def coordinator(self, ledger: Ledger) -> CoordinatorPart:
        return _AtCoordinator(ledger)

    def referee(self, round_: RefereeRound) -> RefereePart:
        return _AtReferee(round_)

    def upload_bytes(self, terms: Terms) -> int:
        return _ciphertext_bytes(terms) + _tag_bytes(terms)

    def must_remain(self, plan: Plan, cohort: int) -> int:
        return plan.min_sites

    def require_proof(self, terms: Terms, transcript: bytes, logged: Logged) -> None:
        if logged(say.Opened)[REFEREE].sum is None:
            raise VerificationError("the referee did not open its sum")
