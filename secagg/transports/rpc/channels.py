"""The two ends of a gRPC connection whose certificates are pinned."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from secagg.errors import ConfigError
from secagg.transports.addresses import host_and_port

IDLE_MILLISECONDS = 10_000

_GRACE_SECONDS = 5


def pinned_channel(address: str, name: str, credentials: grpc.ChannelCredentials) -> grpc.Channel:
    options = (
        ("grpc.ssl_target_name_override", name),  # its certificate is pinned, so any host will do
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits an old one's back-off
    )
    return grpc.secure_channel(address, credentials, options)


@contextmanager
def listening(
    listen: str,
    credentials: grpc.ServerCredentials,
    service: str,
    methods: Mapping[str, grpc.RpcMethodHandler],
    max_message_bytes: int = 2**22,
    workers: int = 4,
) -> Iterator[str]:
    """Serve until the block ends. Gives the address, with the port that was taken."""
    host_and_port("--listen", listen)
    server = grpc.server(
        ThreadPoolExecutor(workers),
        options=[
            ("grpc.so_reuseport", 0),  # or a second server would silently share the port
            ("grpc.max_receive_message_length", max_message_bytes),
            ("grpc.server_handshake_timeout_ms", IDLE_MILLISECONDS),
            ("grpc.max_connection_idle_ms", 6 * IDLE_MILLISECONDS),  # a TPM is slow between calls
        ],
        maximum_concurrent_rpcs=workers,
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    status = health.HealthServicer()
    status.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    try:
        taken = server.add_secure_port(listen, credentials)
    except RuntimeError:
        raise ConfigError(
            f"cannot listen on {listen}: the port is in use, or the host is not this one"
        ) from None
    server.start()
    try:
        yield f"{listen.rpartition(':')[0]}:{taken}"
    finally:
        status.enter_graceful_shutdown()
        server.stop(_GRACE_SECONDS).wait()
