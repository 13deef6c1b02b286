"""A site's failure as a Flower error. Its cause travels as the error's code."""

import re

from flwr.app import Error, Message

from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.reasons import Cause
from secagg.protocol.steps import Step
from secagg.transports.flower.records import HEADER

# Flower's codes are fixed on the wire, but their names are not public.
_DROPPED, _NODE_UNAVAILABLE, _MOD_REFUSED = (3, 4), 5, 6
_CODES = {  # ours lie well above those that Flower has taken
    Cause.REFUSED: _MOD_REFUSED,
    Cause.ABSENT: 1001,
    Cause.FAILED: 1002,
    Cause.DECLINED: 1003,
    Cause.UNFIT: 1004,
}
_SENDER = re.compile(r" \[from ([a-z0-9._-]+)\]$")
_CAUSES = {code: cause for cause, code in _CODES.items()}


def error_reply(
    request: Message, reason: str, cause: Cause = Cause.REFUSED, sender: str | None = None
) -> Message:
    """`sender` is the site's name, which the coordinator cannot know while `hello` fails."""
    if sender and _is_hello(request):
        reason = f"{reason} [from {sender}]"
    return Message(Error(_CODES[cause], reason), reply_to=request)


def failure_in(error: Error) -> Failure:
    if error.code == _NODE_UNAVAILABLE:
        return Failure("vanished")
    if error.code in _DROPPED:
        return Failure("late: Flower dropped the request or the reply before it had arrived whole")
    reason, sender = str(error.reason), None
    if named := _SENDER.search(reason, max(len(reason) - 80, 0)):
        reason, sender = reason[: named.start()], named[1]
    if error.code == _CODES[Cause.REFUSED]:  # a site on the first release has only this code
        return Failure(reason, Cause.of_text(reason), sender)
    if error.code in _CAUSES:
        return Failure(reason, _CAUSES[error.code], sender)
    outside = f"failed outside SecureMod, which must be its first mod: {error.reason}"
    return Failure(outside, Cause.FAILED)


def _is_hello(request: Message) -> bool:
    header = request.content.config_records.get(HEADER)
    return header is not None and header.get("step") == Step.HELLO
