"""secagg's errors and its logger. Their texts never hold a key, a seed or an update."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

MAX_REASON = 400
logger = logging.getLogger("flwr.secagg")  # under Flower's, so that an app's users see both


class SecAggError(Exception):
    """The base of every error that secagg raises."""


class ConfigError(SecAggError):
    """A config, an argument or a file of the user's own is wrong."""


class DiskError(SecAggError):
    """A file could not be written. What it held before is still there."""


class Damaged(SecAggError):
    """A value in a party's store does not read back as it was written."""

    def __init__(self, key: str, fault: str) -> None:
        super().__init__(key, fault)
        self.key = key
        self.fault = fault

    def __str__(self) -> str:
        return f"the stored value {self.key!r} is damaged: {self.fault}"


class Declined(SecAggError):
    """A site will not take part, for a reason that the coordinator may be told."""


class UpdateError(Declined):
    """A site's own update cannot take part in a round."""


class SiteFault(Declined):
    """A site's own app or stored state has failed. The text tells nothing of its data."""


class VerificationError(SecAggError):
    """Bytes did not parse, verify or decrypt. Whoever knows their sender raises a PeerError."""


class PeerError(SecAggError):
    """Another party broke the protocol."""

    def __init__(self, peer: str, fault: str) -> None:
        super().__init__(peer, fault)
        self.peer = peer
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.peer} {self.fault}"


class RoundAborted(SecAggError):
    """A round could not finish safely, and the model stays as it was."""

    def __init__(self, reason: str, excluded: Mapping[int, str] | None = None) -> None:
        super().__init__(reason)
        self.excluded = dict(excluded or {})


class Stalled(RoundAborted):
    """No round can finish until a party acts, so a run does not count this one."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.remedy = remedy

    def stopping_the_run(self) -> "Stalled":
        """Return it with all that the operator of a run that stops here must know."""
        text = f"{self}. No round was used up: {self.remedy}, and then resume the run"
        return Stalled(text, self.remedy)


def printable(text: str) -> str:
    """Make a stranger's text one bounded line that cannot steer a terminal or forge a log entry."""
    return "".join(char if char.isprintable() else "?" for char in text[:MAX_REASON])


def describe(error: "ValidationError") -> str:
    """Name the first field that is wrong and say why, without repeating its value."""
    first = error.errors(include_input=False, include_url=False)[0]
    cause = "unknown key" if first["type"] == "extra_forbidden" else first["msg"]
    cause = cause.removeprefix("Value error, ")
    place = ".".join(str(part) for part in first["loc"])
    return printable(f"{place}: {cause}" if place else cause)
