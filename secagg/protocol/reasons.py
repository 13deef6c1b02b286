"""Why a site is not in a round's sum. Code goes by the cause, and people read the text."""

from enum import StrEnum
from typing import Self

from pydantic_core import core_schema


class Cause(StrEnum):
    """The kinds of reason. The first four say nothing against a site's update or its honesty."""

    ABSENT = "absent"  # it vanished, was late, or its token is about to expire
    FAILED = "failed"  # its own disk, data or code is at fault
    DECLINED = "declined"  # its policy or privacy budget does not allow the round
    REFUSED = "refused"  # it says that the coordinator broke the protocol
    UNFIT = "unfit"  # its update cannot be summed, as when it holds NaN
    INVALID = "invalid"  # its credentials or its reply did not verify
    REJECTED = "rejected"  # by the filter, or by the limits on who may be summed together
    QUARANTINED = "quarantined"  # it was rejected too often
    SUSPENDED = "suspended"  # it held rounds up, and may still be honest
    EXPELLED = "expelled"  # its own signature proves a lie
    BENCHED = "benched"  # while the coordinator looks for the site that spoiled a round

    @property
    def is_absence(self) -> bool:
        return self in (Cause.ABSENT, Cause.FAILED, Cause.DECLINED, Cause.REFUSED)

    @classmethod
    def of_text(cls, text: str) -> "Cause":
        """Return the likely cause of a reason that the first release wrote, as text alone."""
        return next(
            (cause for cause in _BEGINNINGS if text.startswith(_BEGINNINGS[cause])), cls.REJECTED
        )


_BEGINNINGS: dict[Cause, str | tuple[str, ...]] = {
    Cause.ABSENT: ("vanished", "late", "did not answer", "dropped out", "its token"),
    Cause.QUARANTINED: "in quarantine",
    Cause.BENCHED: "left out",
    **{cause: cause for cause in (Cause.FAILED, Cause.REFUSED, Cause.SUSPENDED, Cause.EXPELLED)},
}


class Reason(str):
    """A reason's text, with its cause attached. A record stores the two as a pair."""

    cause: Cause

    def __new__(cls, text: str, cause: Cause) -> Self:
        reason = super().__new__(cls, text)
        reason.cause = cause
        return reason

    def __getnewargs__(self) -> tuple[str, Cause]:  # type: ignore[override]
        return str(self), self.cause

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        pair = core_schema.plain_serializer_function_ser_schema(lambda r: (str(r), r.cause.value))
        return core_schema.no_info_plain_validator_function(cls._read, serialization=pair)

    @classmethod
    def _read(cls, value: object) -> "Reason":
        match value:
            case Reason():
                return value
            case str():
                return cls(value, Cause.of_text(value))
            case (str(text), str(cause)):
                return cls(text, Cause(cause))
        raise ValueError("it is not a reason")
