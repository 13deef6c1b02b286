"""A site's failure as a Flower error. Its cause travels as the error's code."""

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.reasons import Cause

_CODES = {  # ours lie well above those that Flower has taken
    Cause.REFUSED: ErrorCode.MOD_FAILED_PRECONDITION,
    Cause.ABSENT: 1001,
    Cause.FAILED: 1002,
    Cause.DECLINED: 1003,
    Cause.UNFIT: 1004,
}
_CAUSES = {code: cause for cause, code in _CODES.items()}


def error_reply(request: Message, reason: str, cause: Cause = Cause.REFUSED) -> Message:
    return Message(Error(_CODES[cause], reason), reply_to=request)


def failure_in(error: Error) -> Failure:
    if error.code == ErrorCode.NODE_UNAVAILABLE:
        return Failure("vanished")
    if error.code in (ErrorCode.MESSAGE_UNAVAILABLE, ErrorCode.REPLY_MESSAGE_UNAVAILABLE):
        return Failure("late: Flower dropped the request or the reply before it had arrived whole")
    if error.code == _CODES[Cause.REFUSED]:  # a site on the first release has only this code
        return Failure(str(error.reason), Cause.of_text(str(error.reason)))
    if error.code in _CAUSES:
        return Failure(str(error.reason), _CAUSES[error.code])
    outside = f"failed outside SecureMod, which must be its first mod: {error.reason}"
    return Failure(outside, Cause.FAILED)
