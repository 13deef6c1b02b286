"""The coordinator's calls to a referee that runs elsewhere."""

from dataclasses import dataclass

import grpc

from secagg.enrolment.tls import Credentials
from secagg.errors import VerificationError
from secagg.protocol.coordinator.exchange import Failure, Reply
from secagg.protocol.plan import REFEREE
from secagg.protocol.reasons import Cause
from secagg.protocol.steps import MOVES, Step
from secagg.protocol.wire import Packet
from secagg.transports.rpc.channels import pinned_channel
from secagg.transports.rpc.frames import METHOD, SERVICE, from_frames, to_frames
from secagg.transports.rpc.referee_pb2 import Frame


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
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            return Failure(f"{self.address} is down, or is not this federation's referee")
        refused = error.code() is grpc.StatusCode.FAILED_PRECONDITION
        cause = Cause.REFUSED if refused else Cause.FAILED
        return Failure(error.details() or error.code().name, cause)
