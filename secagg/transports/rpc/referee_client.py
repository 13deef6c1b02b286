"""The coordinator's calls to a referee. A packet goes as frames, well below gRPC's limit."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import grpc

from secagg.enrolment.tls import Credentials
from secagg.errors import VerificationError
from secagg.protocol.coordinator.exchange import Failure, Reply
from secagg.protocol.plan import REFEREE
from secagg.protocol.reasons import Cause
from secagg.protocol.steps import MOVES, Step
from secagg.protocol.wire import Packet
from secagg.tensors.layout import spans
from secagg.transports.rpc.channels import pinned_channel
from secagg.transports.rpc.referee_pb2 import Frame

SERVICE = "secagg.v1.Referee"
METHOD = "Exchange"
_FRAME_BYTES = 1 << 20


def to_frames(packet: Packet) -> Iterator[Frame]:
    yield Frame(step=packet.step, round=packet.round, protocol=packet.protocol)
    for span in spans(len(packet.message), _FRAME_BYTES):
        yield Frame(message=packet.message[span])
    for span in spans(len(packet.bulk), _FRAME_BYTES):
        yield Frame(bulk=bytes(packet.bulk[span]))


def from_frames(
    frames: Iterable[Frame], message_limit: Callable[[str], int], bulk_limit: int
) -> Packet:
    """`message_limit` is given the step that the first frame names."""
    rest = iter(frames)
    first = next(rest, Frame())
    message, bulk = bytearray(), bytearray()
    for frame in chain([first], rest):
        message += frame.message
        bulk += frame.bulk
        if len(message) > message_limit(first.step) or len(bulk) > bulk_limit:
            raise VerificationError("it is larger than this step allows")
    return Packet(first.step, first.round, bytes(message), bulk, protocol=first.protocol or 1)


@dataclass(frozen=True)
class RefereeClient:
    """Sends the coordinator's requests to the referee's service, over mutual TLS."""

    address: str
    credentials: Credentials
    sites: int

    def channel(self) -> grpc.Channel:
        own = self.credentials
        tls = grpc.ssl_channel_credentials(own.peer, own.key, own.certificate)
        return pinned_channel(self.address, REFEREE, tls)

    def call(self, request: Packet, timeout: float) -> Reply:
        limit = MOVES[Step(request.step)].reply.max_packet_bytes(self.sites)
        with self.channel() as channel:
            exchange = channel.stream_stream(
                f"/{SERVICE}/{METHOD}", Frame.SerializeToString, Frame.FromString
            )
            try:
                # An opened sum is smaller than its ciphertexts, and no other reply has any bulk.
                frames = exchange(to_frames(request), timeout=timeout)
                return from_frames(frames, lambda _: limit, len(request.bulk))
            except VerificationError as error:
                return Failure(f"its reply was refused: {error}", Cause.INVALID)
            except grpc.RpcError as error:
                return self._failure(error, timeout)

    def _failure(self, error: grpc.RpcError, timeout: float) -> Failure:
        if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return Failure(f"late: no reply from {self.address} within {timeout:g} s")
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return Failure(f"{self.address} is down, or is not this federation's referee")
        refused = error.code() is grpc.StatusCode.FAILED_PRECONDITION
        cause = Cause.REFUSED if refused else Cause.FAILED
        return Failure(error.details() or error.code().name, cause)
