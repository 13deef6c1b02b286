"""A service's ports: how long a connection may idle, how many there may be, and a clean stop.

A connection is a stranger's until an app calls `admit`. At the cap a stranger makes room for the
newcomer, so that a flood neither uses up the descriptors nor keeps a site from connecting.
"""

import asyncio
import resource
import signal
import socket
import ssl
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import uvicorn
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.loops.auto import auto_loop_factory
from uvicorn.protocols.http.h11_impl import H11Protocol  # which bounds a request's headers

from secagg.errors import logger
from secagg.transports.addresses import binding

FIRST_REQUEST_SECONDS = 10.0  # for the TLS handshake and a request's headers
MOST_STRANGERS = 512
MOST_OF_A_CALLER = 32  # a node moves 16 parts at once; any more count as a stranger's

_STALL_SECONDS = 600.0  # from a request's start, or the last piece of its answer
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so none finds it closing
_STOP_SECONDS = 5.0
_CONNECTION = "secagg.connection"

Ports = Mapping[socket.socket, tuple[ASGIApp, ssl.SSLContext | None]]


def listener(option: str, address: str) -> socket.socket:
    with binding(option, address) as (host, port):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        bound = socket.create_server((host, port), family=family)
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return bound


def address_of(wanted: str, bound: socket.socket) -> str:
    """Return the address that was asked for, with the port that was taken."""
    return f"{wanted.rpartition(':')[0]}:{bound.getsockname()[1]}"


def serve(ports: Ports) -> None:
    """Serve each app on its listener, with TLS if it has a context, until SIGTERM or Ctrl-C."""
    with suppress(ValueError, OSError):  # some systems allow less than their hard limit
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.run(_serve(ports))


def admit(scope: Scope, caller: str | bytes) -> None:
    """Note that this request proved its caller, so that its connection gives way to nobody."""
    connection = scope.get("state", {}).get(_CONNECTION)
    if not connection or connection.caller:
        return
    if sum(each.caller == caller for each in connection.others) < MOST_OF_A_CALLER:
        connection.caller = caller


@dataclass(eq=False)
class _Connection:
    host: str
    deadline: asyncio.Timeout
    others: Collection["_Connection"]
    caller: str | bytes | None = None
    closed: asyncio.Event = field(default_factory=asyncio.Event)

    def allow(self, seconds: float) -> None:
        if not (self.closed.is_set() or self.deadline.expired()):
            self.deadline.reschedule(asyncio.get_running_loop().time() + seconds)


class _Protocol(H11Protocol):
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state[_CONNECTION].closed.set()


class _Connections:
    """The open connections of all ports, oldest first, each with the task that holds it."""

    def __init__(self) -> None:
        self.open: dict[_Connection, asyncio.Task[None]] = {}
        # The other half is for files, and for connections that are still closing.
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        self._flooded = False

    async def accept(
        self, listener: socket.socket, server: uvicorn.Server, context: ssl.SSLContext | None
    ) -> None:
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)
        while True:
            try:
                accepted, (host, *_) = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # the caller hung up first, or the machine has no descriptor left
                await asyncio.sleep(0.1)
                continue
            if not self._make_room():
                accepted.close()
            else:
                connection = _Connection(host, asyncio.timeout(FIRST_REQUEST_SECONDS), self.open)
                holding = self._hold(connection, accepted, server, context)
                self.open[connection] = asyncio.create_task(holding)
            await asyncio.sleep(0)  # so that the task owns its socket before it can be cancelled

    def _make_room(self) -> bool:
        """At a cap, close the oldest stranger's connection of the host that has the most."""
        strangers = [each for each in self.open if not each.caller]
        if len(strangers) < MOST_STRANGERS and len(self.open) < self._most:
            self._flooded &= len(strangers) > 0
            return True
        hosts = Counter(each.host for each in strangers)
        if not self._flooded:
            self._flooded = True
            logger.warning(
                "secagg: too many connections: %s",
                f"closing those that show no key, mostly from {hosts.most_common(1)[0][0]}"
                if strangers
                else "raise this process's limit on open files",
            )
        if strangers:
            self.open.pop(max(strangers, key=lambda each: hosts[each.host])).cancel()
        return bool(strangers)

    async def _hold(
        self,
        connection: _Connection,
        accepted: socket.socket,
        server: uvicorn.Server,
        context: ssl.SSLContext | None,
    ) -> None:
        protocol = partial(_Protocol, server.config, server.server_state, {_CONNECTION: connection})
        loop, transport = asyncio.get_running_loop(), None
        try:
            with suppress(OSError):  # a failed handshake, or the deadline
                async with connection.deadline:
                    transport, _ = await loop.connect_accepted_socket(
                        protocol, accepted, ssl=context
                    )
                    await connection.closed.wait()
        finally:
            self.open.pop(connection, None)
            if transport and not connection.closed.is_set():
                transport.abort()
            connection.closed.set()


async def _serve(ports: Ports) -> None:
    loop, connections, stop = asyncio.get_running_loop(), _Connections(), asyncio.Event()
    for each in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(each, stop.set)
    servers = {listener: _server(app) for listener, (app, _) in ports.items()}
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each.main_loop()) for each in servers.values()]  # for the date
        for listener, (_, context) in ports.items():
            accepting = connections.accept(listener, servers[listener], context)
            tasks.append(group.create_task(accepting))
        await stop.wait()
        for task in (*tasks, *connections.open.values()):
            task.cancel()
    # With its connection gone a request ends by itself, whereas one that is cancelled is logged.
    if requests := [task for each in servers.values() for task in each.server_state.tasks]:
        await asyncio.wait(requests, timeout=_STOP_SECONDS)


def _server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        partial(_timed, app),
        interface="asgi3",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    config.load()
    return uvicorn.Server(config)


async def _timed(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    connection: _Connection = scope["state"][_CONNECTION]
    connection.allow(_STALL_SECONDS)

    async def sending(message: Message) -> None:
        await send(message)
        connection.allow(_STALL_SECONDS)

    with suppress(ClientDisconnect):
        await app(scope, receive, sending)
