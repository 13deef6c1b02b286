"""Connections that show no key time out, and give way to others when there are too many."""

import select
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import grpc
import pytest

from secagg.enrolment import tls
from secagg.transports.rpc import channels

SERVER = """
import resource, socket, sys
from pathlib import Path
from starlette.responses import Response
from secagg.enrolment import tls
from secagg.services import listeners

async def app(scope, receive, send):
    if scope["path"] == "/site":
        listeners.admit(scope, "site")
    await Response()(scope, receive, send)

listeners.FIRST_REQUEST_SECONDS, listeners.MOST_STRANGERS, files = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
listeners.serve({listener: (app, tls.serving(Path(tls.CERTIFICATE), Path(tls.KEY)))})
"""


class Port:
    def __init__(self, folder, stack, *limits):
        (folder / tls.PEER).write_bytes(tls.own_certificate(folder, "coordinator"))
        command = [sys.executable, "-c", SERVER, *map(str, limits)]
        self.process = stack.enter_context(
            subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        )
        stack.callback(self.process.kill)
        self._number = int(self.process.stdout.readline())
        self._stack, self._trust = stack, tls.pinning(folder)

    def connect(self, *, handshake=True, source="127.0.0.1"):
        plain = socket.create_connection(("127.0.0.1", self._number), 60, (source, 0))
        return self._stack.enter_context(self._trust.wrap_socket(plain) if handshake else plain)


@pytest.fixture
def port(tmp_path):
    with ExitStack() as stack:
        yield lambda *limits: Port(tmp_path, stack, *limits)


def is_answered(connection, path="/"):
    connection.sendall(f"GET {path} HTTP/1.1\r\nhost: hub\r\n\r\n".encode())
    return connection.recv(1000).startswith(b"HTTP/1.1 200")


def is_closed(connection):
    with suppress(ConnectionError):
        return connection.recv(1) == b""
    return True


def test_a_connection_that_sends_no_whole_request_is_closed(port):
    server = port(3, 100, 1000)
    site = server.connect()
    assert is_answered(site, "/site")
    silent, idle, slow = server.connect(handshake=False), server.connect(), server.connect()
    slow.sendall(b"GET / HTTP/1.1\r\nhost")
    assert all(map(is_closed, (silent, idle, slow)))
    assert is_answered(site)


def test_one_caller_cannot_hold_every_connection(port):
    server = port(600, 1000, 80)
    for _ in range(60):
        assert is_answered(server.connect(), "/site")
    assert is_answered(server.connect())


def test_a_referee_or_an_issuer_closes_a_connection_that_says_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(channels, "IDLE_MILLISECONDS", 200)
    certificate = tls.own_certificate(tmp_path, "referee")
    credentials = grpc.ssl_server_credentials([((tmp_path / tls.KEY).read_bytes(), certificate)])
    with (
        channels.listening("127.0.0.1:0", credentials, "secagg", {}) as address,
        socket.create_connection(address.split(":"), 60) as silent,
    ):
        assert is_closed(silent)


@pytest.mark.parametrize(("strangers", "files"), [(20, 1000), (1000, 64)])
def test_a_flood_costs_neither_a_site_nor_a_newcomer_its_connection(port, strangers, files):
    server = port(600, strangers, files)
    site, newcomer = server.connect(source="127.0.0.2"), server.connect()
    assert is_answered(site, "/site")
    flood = [server.connect(handshake=each % 2, source="127.0.0.2") for each in range(120)]
    assert is_answered(site) and is_answered(newcomer)
    assert is_answered(server.connect(source="127.0.0.2"))
    assert all(map(is_closed, flood[:80]))
    assert not select.select([flood[-2]], [], [], 0)[0]
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert server.process.stderr.read().decode().splitlines() == [
        "secagg: too many connections: closing those that show no key, mostly from 127.0.0.2"
    ]
