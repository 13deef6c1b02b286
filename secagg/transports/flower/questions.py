"""Signed questions and their answers, in the content of Flower's `evaluate` and `query`."""

from collections.abc import Callable

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common import MessageTypeLegacy

from secagg.errors import UpdateError, VerificationError
from secagg.protocol import questions
from secagg.protocol.party import Party
from secagg.protocol.plan import Plan
from secagg.protocol.store import Store
from secagg.protocol.wire import Signed
from secagg.transports.flower import records
from secagg.transports.flower.scalars import excess, scalars_with_names

QUESTIONS = (MessageType.EVALUATE, MessageType.QUERY, MessageTypeLegacy.GET_PROPERTIES)
SIGNATURE = "secagg.signature"
_ANSWER = "answer"  # in the place of a request's message type


def sign_question(message: Message, sign: Callable[[bytes], Signed]) -> Signed:
    """Put into the message what `sign` makes of the digest of its content, and return that."""
    content = _split(message.content)[0]
    signed = sign(records.content_digest(message.metadata.message_type, content))
    message.content = _joined(content, signed.pack())
    return signed


def verified_answer(
    asked: Signed, reply: RecordDict, site: str, key: bytes, plan: Plan
) -> RecordDict:
    """Return a reply without its signature, or raise a VerificationError that says why not."""
    content, signature = _split(reply)
    if fault := excess(content, plan.max_scalars):
        raise VerificationError(fault)
    if signature is None:
        raise VerificationError("its reply is not signed: its ClientApp needs this SecureMod")
    digest = records.content_digest(_ANSWER, content)
    try:
        questions.require_answers(asked, signature, digest, site, key, len(plan.sites))
    except VerificationError as error:
        raise VerificationError(f"its reply is bad: {error}") from None
    return content


def answer_question(
    party: Party, store: Store, message: Message, call_app: Callable[[], RecordDict]
) -> RecordDict:
    """Return the app's reply to a verified question, if the plan and the policy let it leave."""

    def reply() -> tuple[RecordDict, bytes, int]:
        if fault := excess(given := call_app(), party.plan.max_scalars):
            raise UpdateError(fault)
        return given, records.content_digest(_ANSWER, given), scalars_with_names(given)

    message.content, signature = _split(message.content)
    asked = records.content_digest(message.metadata.message_type, message.content)
    content, signed = questions.answer(party, store, signature, asked, reply)
    return _joined(content, signed) if signed else content


def _joined(content: RecordDict, signature: bytes) -> RecordDict:
    return RecordDict({**content, SIGNATURE: ConfigRecord({"message": signature})})


def _split(content: RecordDict) -> tuple[RecordDict, bytes | None]:
    signature = content.config_records.get(SIGNATURE, ConfigRecord()).get("message")
    rest = RecordDict({key: record for key, record in content.items() if key != SIGNATURE})
    return rest, signature if isinstance(signature, bytes) else None
