"""A packet as a stream of frames, each well below gRPC's limit on a message."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from secagg.errors import VerificationError
from secagg.protocol.wire import Packet
from secagg.tensors.layout import spans
from secagg.transports.rpc.referee_pb2 import Frame

SERVICE = "secagg.v1.Referee"
METHOD = "Exchange"
_FRAME_BYTES = 1 << 20


def to_frames(packet: Packet) -> Iterator[Frame]:
    yield Frame(step=packet.step, round=packet.round)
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
    return Packet(first.step, first.round, bytes(message), bulk)
