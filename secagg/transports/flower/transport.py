"""The protocol's requests and replies, carried over a Flower Grid."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from flwr.app import DEFAULT_TTL, Message, Metadata, RecordDict
from flwr.serverapp import Grid
from google.protobuf.message import DecodeError

from secagg.errors import VerificationError
from secagg.protocol.coordinator.exchange import Failure, Reply
from secagg.protocol.reasons import Cause
from secagg.protocol.steps import ENROLMENT_STEPS, Step
from secagg.protocol.wire import Packet
from secagg.transports.flower import records
from secagg.transports.flower.dispatch import Dispatch
from secagg.transports.flower.failures import failure_in
from secagg.transports.flower.simulation import deliver_now
from secagg.transports.links import Trip

_PAUSE_PER_REPLY = 0.002  # in seconds, and after the first second as a share of the time waited
_FROM_A_MALFORMED_REPLY = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    DecodeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
_LONGEST_PAUSE = 0.5
_LONGEST_LIFE = 1e9  # in seconds
_FAREWELL_TIMEOUT = 5.0  # nothing depends on the answer, and a late site still gets the request


@dataclass(frozen=True)
class GridTransport:
    """Sends each request to the node whose id is its address, and times the replies.

    Flower routes by `message_type`, so it must be one that the ClientApp handles.
    """

    grid: Grid
    message_type: str
    timeout: float | None
    content: RecordDict  # what goes with a train request: the model and its config
    trips: list[Trip]  # by address, and added to as replies come
    dispatch: Dispatch | None = None  # if arrays and bulk travel as streams

    def exchange(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Reply]]:
        timeout = self.timeout
        first = next(iter(requests.values()))
        if first.step in (Step.CLOSE, Step.LEAVE) and not len(first.bulk):
            # A stock SuperNode takes longer over any message, and gets none once the run is over.
            quickest = min((trip.seconds for trip in self.trips if trip.reply_bytes), default=0)
            timeout = min(timeout or math.inf, max(_FAREWELL_TIMEOUT, 4 * quickest))
        if self.dispatch:
            self.dispatch.begin_step(requests)
        messages = (self._message(address, packet) for address, packet in requests.items())
        started = time.monotonic()
        for request, content in round_trips(self.grid, messages, timeout):
            address = str(request.dst_node_id)
            reply = content if isinstance(content, Failure) else self._packet(address, content)
            self.trips.append(self._trip(address, requests[address], reply, started))
            yield address, reply
            del content, reply

    def _trip(self, address: str, request: Packet, reply: Reply, started: float) -> Trip:
        trip = Trip.of(address, request, reply, started)
        if self.message_type == records.TALLY and request.step not in ENROLMENT_STEPS:
            trip.step = f"tally {trip.step}"
        if request.step == Step.TRAIN:
            trip.request_bytes += sum(
                each.count_bytes() for each in self.content.array_records.values()
            )
        return trip

    @cached_property
    def _lent_content(self) -> RecordDict:
        return records.lent(self.content)

    def _message(self, address: str, packet: Packet) -> Message:
        if self.dispatch and self.dispatch.streams_to(address):
            return Message(self.dispatch.request(packet), int(address), self.message_type)
        content = records.packet_records(packet)
        if packet.step == Step.TRAIN:
            content.update(self._lent_content)
        return Message(content, int(address), self.message_type)

    def _packet(self, address: str, content: RecordDict) -> Reply:
        try:
            packet = records.read_packet(content)
        except VerificationError:
            fault = "answered outside the protocol: its ClientApp needs SecureMod"
            return Failure(fault, Cause.FAILED)
        try:
            return self.dispatch.completed(address, packet, content) if self.dispatch else packet
        except VerificationError as error:
            return Failure(f"its reply was refused: {error}", Cause.INVALID)


def round_trips(
    grid: Grid, messages: Iterable[Message], timeout: float | None
) -> Iterator[tuple[Metadata, RecordDict | Failure]]:
    """Each reply with its request's metadata, since Flower does not verify a reply's own.

    Replies are pulled singly, so that only one upload is in memory at a time, and so that a reply
    that Flower cannot unpack is lost alone.
    """
    sent: list[str] = []
    try:
        yield from _round_trips(grid, messages, timeout, sent)
    finally:
        if end_step := getattr(grid, "end_step", None):  # a deployment's Grid then frees the rest
            end_step(sent)


def _round_trips(
    grid: Grid, messages: Iterable[Message], timeout: float | None, sent: list[str]
) -> Iterator[tuple[Metadata, RecordDict | Failure]]:
    waiting: dict[str, Metadata] = {}
    life = _LONGEST_LIFE if timeout is None else min(timeout + DEFAULT_TTL, _LONGEST_LIFE)
    for message in messages:
        message.metadata.ttl = life  # or Flower would drop it after 12 hours, whatever the timeout
        if message_id := next(iter(grid.push_messages([message])), None):
            waiting[message_id] = message.metadata
            sent.append(message_id)
        else:
            yield message.metadata, Failure("vanished")
    deliver_now()
    started = time.monotonic()
    while waiting:
        elapsed = time.monotonic() - started
        before = len(waiting)
        for message_id in list(waiting):
            if (reply := _pull(grid, message_id)) is not None:
                yield waiting.pop(message_id), reply
                del reply
        if timeout is not None and elapsed >= timeout:
            break
        spent = time.monotonic() - started - elapsed
        # A step ends with its last reply, so the fewer are due the sooner it asks.
        pause = _PAUSE_PER_REPLY * min(len(waiting), 10) * max(elapsed, 1)
        # Over a network a poll costs the server too, so most of the time is spent not polling.
        pause = max(pause, 4 * spent) if len(waiting) == before else max(pause - spent, 0)
        time.sleep(min(pause, _LONGEST_PAUSE))
    for request in waiting.values():
        yield request, Failure(f"late: no reply within {timeout:g} s")


def _pull(grid: Grid, message_id: str) -> RecordDict | Failure | None:
    try:
        message = next(iter(grid.pull_messages([message_id])), None)
    except _FROM_A_MALFORMED_REPLY:
        return Failure("sent a reply that Flower could not unpack", Cause.INVALID)
    if message is None:
        return None
    return failure_in(message.error) if message.has_error() else message.content
