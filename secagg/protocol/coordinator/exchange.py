"""How an engine carries a coordinator's requests to the sites and brings back their replies."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

from secagg.errors import (
    Declined,
    PeerError,
    SecAggError,
    SiteFault,
    UpdateError,
    VerificationError,
    printable,
)
from secagg.protocol.plan import REFEREE
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.steps import Step
from secagg.protocol.wire import Packet

_DECLINES = {UpdateError: Cause.UNFIT, SiteFault: Cause.FAILED}


@dataclass(frozen=True)
class Failure:
    """In place of a reply: the site vanished, was late, or refused. Nobody signed this."""

    reason: str
    cause: Cause = Cause.ABSENT
    sender: str | None = None  # the name that it gave, if it fails before it has joined

    @classmethod
    def of(cls, error: SecAggError) -> "Failure":
        """Return what the coordinator is told when a party's machine raises that error."""
        if isinstance(error, Declined):
            return cls(str(error), _DECLINES.get(type(error), Cause.DECLINED))
        cause = Cause.REFUSED if isinstance(error, PeerError) else Cause.FAILED
        return cls(f"{cause}: {error}", cause)

    def at(self, step: Step) -> Reason:
        return Reason(printable(f"{self.reason} (at {step})"), self.cause)


NO_ANSWER = Failure("did not answer")


def bad_reply(step: Step, error: VerificationError) -> Reason:
    return Reason(printable(f"its reply to {step} was refused: {error}"), Cause.INVALID)


Reply = Packet | Failure


class Transport(Protocol):
    """Carries requests to the sites. An address is the engine's name for one's connection."""

    def exchange(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Reply]]:
        """Send the requests, then give exactly one reply for each address, one at a time."""


RefereeLink = Callable[[Packet], Reply]


def calling(handle: Callable[[Packet], Packet], packet: Packet) -> Reply:
    """Call a machine in this process."""
    try:
        return handle(packet)
    except SecAggError as error:
        return Failure.of(error)


@dataclass(frozen=True)
class Routed:
    """The referee is reached by a link of its own, whatever carries the sites' messages."""

    sites: Transport
    referee: RefereeLink | None

    def exchange(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Reply]]:
        if self.referee and REFEREE in requests:
            yield REFEREE, self.referee(requests[REFEREE])
        if others := {address: each for address, each in requests.items() if address != REFEREE}:
            yield from self.sites.exchange(others)


class Machine(Protocol):
    """The coordinator in an enrolment or a round, as `drive` steps it along."""

    @property
    def step(self) -> Step | None:
        """None once the machine has finished."""

    def requests(self) -> dict[str, Packet]:
        """This step's requests that still await a reply, by address."""

    def receive(self, address: str, reply: Reply) -> None: ...

    def advance(self) -> None:
        """End the step with the replies that have come."""


def drive(machine: Machine, transport: Transport) -> None:
    while machine.step is not None:
        if requests := machine.requests():
            for address, reply in transport.exchange(requests):
                machine.receive(address, reply)
                del reply  # so that the next upload does not arrive beside this one
        machine.advance()
