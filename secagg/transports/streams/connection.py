"""Requests to a server that may be hostile: none outlasts its deadline, whatever the answer."""

import socket
import ssl
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpx

from secagg.errors import SecAggError

STALL_SECONDS = 30.0

_IDLE_SECONDS = 60  # the server keeps a connection for 75 s


class StreamFailed(SecAggError):
    """The server refused a stream, or the time ran out."""


class Connection:
    """One request at a time. A link that breaks raises a TransportError."""

    def __init__(self, url: str, trust: ssl.SSLContext) -> None:
        self._http = httpx.Client(
            base_url=url,
            verify=trust,
            headers={"accept-encoding": "identity"},
            limits=httpx.Limits(keepalive_expiry=_IDLE_SECONDS),
        )
        self._socket: socket.socket | None = None

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def ask(
        self,
        method: str,
        target: str,
        deadline: float,
        headers: Mapping[str, str] | None = None,
        body: Iterator[bytes] | None = None,
        silence: float = STALL_SECONDS,
    ) -> Iterator[httpx.Response]:
        left = time_left(deadline)
        timeout = httpx.Timeout(min(left, STALL_SECONDS), read=min(left, silence))
        self._http.cookies.clear()  # httpx keeps some that it then cannot send
        request = self._http.build_request(
            method, target, headers=headers, content=body, timeout=timeout
        )
        request.extensions["trace"] = partial(self._note_socket, deadline)
        # A timeout holds for one read, and a server could give a byte in each.
        cutting = threading.Timer(left, self._cut)
        cutting.daemon = True
        cutting.start()
        try:
            try:
                answer = self._http.send(request, stream=True)
            except httpx.TransportError:
                raise
            except Exception:  # httpx raises many kinds for headers that it cannot parse
                raise StreamFailed("its answer is malformed") from None
            try:
                yield answer
            finally:
                answer.close()
        finally:
            cutting.cancel()

    def _note_socket(self, deadline: float, event: str, details: Mapping[str, Any]) -> None:
        if event.endswith("start_tls.complete"):
            self._socket = details["return_value"].get_extra_info("socket")
            if time.monotonic() >= deadline:  # the timer found nothing to cut
                self._cut()

    def _cut(self) -> None:
        if self._socket:
            with suppress(OSError):  # beneath TLS, whose state belongs to the other thread
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


def time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise StreamFailed("the time ran out")
    return left
