"""The coordinator's service: a SuperLink behind its gate, and the metrics."""

import asyncio
import secrets
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import uvicorn
from prometheus_client import CollectorRegistry, make_asgi_app
from uvicorn.loops.auto import auto_loop_factory

from secagg.enrolment import tls
from secagg.errors import ConfigError
from secagg.protocol.plan import COORDINATOR
from secagg.services.control import CONTROL, LOOPBACK, SERVING, Control, holding
from secagg.services.flower_runtime.superlink import SuperLink
from secagg.services.gate import Admission, Gate
from secagg.services.metrics import Metrics
from secagg.storage.party_folder import open_role
from secagg.transports.addresses import host_and_port


def serve_coordinator(
    folder: Path, listen: str, metrics: str, ready: Callable[[str, str], None]
) -> None:
    """Serves until stopped. `ready` is given the two addresses, with the ports that were taken."""
    own, _, _ = open_role(folder, COORDINATOR)
    encryption = tls.serving(own)
    with ExitStack() as stack:
        stack.enter_context(holding(own / SERVING, f"a coordinator already runs in {own}"))
        (own / CONTROL).unlink(missing_ok=True)
        wanted = [("--listen", listen), ("--metrics", metrics), ("loopback", f"{LOOPBACK}:0")]
        public, scraped, private = (stack.enter_context(_listener(*each)) for each in wanted)
        admission = Admission(own)
        link = SuperLink(own / tls.CERTIFICATE, own / tls.KEY, admission.connecting)
        gate = Gate(own, link, admission, secrets.token_urlsafe())
        registry = CollectorRegistry()
        registry.register(Metrics(own, lambda: admission.connections(link.connected())))
        Control(port=private.getsockname()[1], secret=gate.secret).write(own / CONTROL)
        ready(_address(listen, public), _address(metrics, scraped))

        async def serve() -> None:
            await asyncio.gather(
                _serve(gate.public, public, encryption),
                _serve(gate.private, private),
                _serve(make_asgi_app(registry), scraped),
            )

        with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
            runner.run(serve())


def _listener(option: str, address: str) -> socket.socket:
    host, port = host_and_port(option, address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise ConfigError(f"{option}: cannot listen on {address}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _address(wanted: str, listener: socket.socket) -> str:
    return f"{wanted.rpartition(':')[0]}:{listener.getsockname()[1]}"


async def _serve(app: Any, listener: socket.socket, context: ssl.SSLContext | None = None) -> None:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        http="h11",  # which bounds the size of a request's headers
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than clients keep a connection, so none finds it closing
    )
    config.load()
    config.ssl = context
    # Unlike `serve`, this leaves the signals alone, which three servers cannot share.
    await uvicorn.Server(config)._serve([listener])
