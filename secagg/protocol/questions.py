"""Requests outside a round, such as `evaluate`, whose small answers leave a site in the clear.

Both are signed, and a site counts all that it has answered against a limit in its policy.
"""

import secrets
from collections.abc import Callable
from typing import TypeVar

from secagg.crypto.hashing import DIGEST_BYTES
from secagg.crypto.signing import VerifyingKey
from secagg.errors import Declined, PeerError, VerificationError
from secagg.protocol.messages import ClearAnswer, Question
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.revocations import Revocations
from secagg.protocol.store import Store
from secagg.protocol.wire import CheckedRecord, Packet, Scope, Signed

_KEY = "answered"
_REMEMBERED = 256  # questions, which may arrive out of order by that many
_TIME_BYTES = 8
_Content = TypeVar("_Content")


class Answered(CheckedRecord):
    """What a site has let out in the clear, over all of its folder's runs."""

    scalars: int = 0
    asker: bytes = b""  # the coordinator's key: a stolen one must not lock out its successor
    challenges: tuple[bytes, ...] = ()  # of the latest questions, in order

    @classmethod
    def read(cls, store: Store) -> "Answered":
        return cls.find(store, _KEY) or cls()

    def write(self, store: Store) -> None:
        self.save(store, _KEY)


def question(party: Party, store: Store, run: bytes, content: bytes) -> Signed:
    """Return the coordinator's signed request. It carries the token, as it may follow a run."""
    now = int(party.clock() * 1e6).to_bytes(_TIME_BYTES)
    return Question.said(
        Scope(run),
        COORDINATOR,
        token=party.token,
        revocations=Revocations(party, store).about(COORDINATOR).signed,
        plan=party.plan_digest,
        challenge=now + secrets.token_bytes(DIGEST_BYTES - _TIME_BYTES),
        content=content,
    ).sign(party.key)


def require_answers(
    asked: Signed, message: bytes, content: bytes, site: str, key: bytes, sites: int
) -> None:
    """Raise a VerificationError unless the site signed this content as its answer."""
    scope, signed = (
        Question.unpack(asked.body).scope,
        Packet("", 0, message).signed(ClearAnswer, sites),
    )
    said = ClearAnswer.verify(signed, VerifyingKey(key), site, scope, sites)
    if (said.request, said.content) != (asked.digest, content):
        raise VerificationError("it is not what the site signed for this request")


def answer(
    party: Party,
    store: Store,
    message: bytes | None,
    content: bytes,
    reply: Callable[[], tuple[_Content, bytes, int]],
) -> tuple[_Content, bytes]:
    """Verify and count a question about `content`. Return the reply, and the signature on it.

    `reply` gives the reply, its digest, and how many scalars it holds.
    """
    party.policy.require_allows(party.plan, party.name)
    if party.plan.privacy:
        raise Declined("under differential privacy no scores leave in the clear")
    if not party.policy.share_scores:
        raise Declined("its policy lets no scores leave in the clear")
    if message is None and not party.policy.answer_unsigned:
        raise PeerError(
            COORDINATOR,
            "asked for scores with no signature: it must ask through SecureStrategy or "
            "SecureWorkflow, or the site's policy must set answer_unsigned",
        )
    with store.lock():
        asked = None if message is None else _admitted(party, store, message, content)
        _charge(party, store, 1)  # even an error says something
    given, digest, scalars = reply()
    with store.lock():
        _charge(party, store, scalars)
    if asked is None:
        return given, b""
    scope = Question.unpack(asked.body).scope
    said = ClearAnswer.said(scope, party.name, request=asked.digest, content=digest)
    return given, said.sign(party.key).pack()


def _admitted(party: Party, store: Store, message: bytes, content: bytes) -> Signed:
    revocations = Revocations(party, store)
    try:
        signed = Packet("", 0, message).signed(Question, party.site_count)
        scope = Scope(Question.peek(signed, party.site_count).run)
        said, asker = party.gate.identify(Question, signed, COORDINATOR, scope, party.clock())
        revocations.learn({party.plan.coordinator: said.revocations})
        revocations.vouched_until(COORDINATOR, asker.key.raw, asker.expires)
    except VerificationError as error:
        raise PeerError(COORDINATOR, f"sent a bad request for scores: {error}") from None
    if said.content != content:
        raise PeerError(COORDINATOR, "asked for scores of something other than what it signed")
    answered = Answered.read(store)
    seen = answered.challenges if answered.asker == asker.key.raw else ()
    if said.challenge in seen or (len(seen) == _REMEMBERED and said.challenge < seen[0]):
        raise PeerError(COORDINATOR, "replayed a request for scores")
    latest = tuple(sorted((*seen, said.challenge))[-_REMEMBERED:])
    answered.replace(asker=asker.key.raw, challenges=latest).write(store)
    return signed


def _charge(party: Party, store: Store, scalars: int) -> None:
    answered, most = Answered.read(store), party.policy.max_clear_scalars
    if answered.scalars + scalars > most:
        raise Declined(f"its policy's max_clear_scalars lets {most:,} leave, and they are used up")
    answered.replace(scalars=answered.scalars + scalars).write(store)
