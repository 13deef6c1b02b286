"""Fetching and sending a stream, from where it broke for as long as there is time."""

import math
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, suppress
from http import HTTPStatus

import httpx
from cryptography.hazmat.primitives.asymmetric import ec

from secagg.crypto.hashing import Bytes
from secagg.enrolment import tls
from secagg.errors import VerificationError, printable
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.wire import KIB
from secagg.tensors.layout import spans
from secagg.transports.streams import passes
from secagg.transports.streams.connection import STALL_SECONDS, Connection, StreamFailed, time_left
from secagg.transports.streams.shelf import Allowance

STREAMS_ROUTE = "/secagg/streams/"
ALLOWANCE = "allowance"
HELD_HEADER = "secagg-held"  # how much of a stream the server has
SERVER_HEADER = "secagg-server"
PIECE_BYTES = 4 * KIB * KIB  # in one request; a proxy that buffers it loses no more than this

_WRITE_BYTES = 256 * KIB
_PAUSES = (0.0, 0.25, 1.0, 3.0)
_MOST_ALLOWANCE_BYTES = 256 * KIB


class StreamClient:
    """One party's connection to the coordinator, or to a relay. A relay gets only a few tries."""

    def __init__(
        self,
        address: str,
        trust: ssl.SSLContext,
        server: str,
        sender: str,
        key: ec.EllipticCurvePrivateKey,
    ) -> None:
        self.server, self._sender, self._key = server, sender, key
        self._connection = Connection(f"https://{address}{STREAMS_ROUTE}", trust)
        self._moved = False  # whether the latest try got anywhere

    def close(self) -> None:
        self._connection.close()

    def fetch(self, name: bytes, size: int, deadline: float) -> Iterator[bytes]:
        """Yield a stream's pieces, and never more than `size` bytes."""
        done = 0
        for _ in self._tries(deadline):
            target = _target(name, size, done)
            with suppress(httpx.TransportError), self._ask("GET", target, deadline) as got:
                _require(got, HTTPStatus.OK)
                for piece in got.iter_raw():
                    done, self._moved = done + len(piece), True
                    if done > size:
                        raise StreamFailed(f"{self.server} sent more than the stream holds")
                    yield piece
            if done == size:
                return

    def send(self, name: bytes, data: Bytes, deadline: float) -> None:
        view, held = memoryview(data), 0
        for attempt in self._tries(deadline):
            with suppress(httpx.TransportError):
                if attempt:  # the server may have any part of the piece that broke
                    before, held = held, self._put(name, view, held, 0, deadline)
                    self._moved = held > before
                while held < len(view):
                    before, held = held, self._put(name, view, held, PIECE_BYTES, deadline)
                    if held <= before:
                        raise httpx.WriteError("the server lost its place")
                    self._moved = True
                return

    def allowance(self, deadline: float) -> Allowance:
        for _ in self._tries(deadline):
            with suppress(httpx.TransportError), self._ask("GET", ALLOWANCE, deadline) as got:
                _require(got, HTTPStatus.OK)
                if int(got.headers.get("content-length", 2**63)) <= _MOST_ALLOWANCE_BYTES:
                    with suppress(VerificationError):
                        return Allowance.unpack(got.read())
                break
        raise StreamFailed(f"{self.server} gave no allowance")

    def _put(self, name: bytes, view: memoryview, start: int, most: int, deadline: float) -> int:
        """Send up to `most` bytes from `start`, and return how many the server now has."""
        piece, target = view[start : start + most], _target(name, len(view), start)

        body = (bytes(piece[span]) for span in spans(len(piece), _WRITE_BYTES))
        length = {"content-length": str(len(piece))}
        with self._ask("PUT", target, deadline, length, body) as got:
            _require(got, HTTPStatus.NO_CONTENT)
            held = got.headers.get(HELD_HEADER, "")
            got.read()  # which is empty, and frees the connection for the next request
        if not (held.isascii() and held.isdecimal() and len(held) < 20):
            raise StreamFailed(f"{self.server} did not say how much it holds")
        return int(held)

    def _ask(
        self,
        method: str,
        target: str,
        deadline: float,
        headers: dict[str, str] | None = None,
        body: Iterator[bytes] | None = None,
    ) -> AbstractContextManager[httpx.Response]:
        shown = passes.issue(self._key, self.server, self._sender, f"{method} {target}")
        given = {passes.PASS_HEADER: shown, **(headers or {})}
        # A relay that lacks a model says nothing until it has fetched it.
        silence = math.inf if method == "GET" and self.server != COORDINATOR else STALL_SECONDS
        return self._connection.ask(method, target, deadline, given, body, silence)

    def _tries(self, deadline: float) -> Iterator[int]:
        attempt = fruitless = 0
        while self.server == COORDINATOR or fruitless < len(_PAUSES) - 1:
            time.sleep(min(_PAUSES[min(fruitless, len(_PAUSES) - 1)], time_left(deadline)))
            self._moved = False
            yield attempt
            attempt, fruitless = attempt + 1, 0 if self._moved else fruitless + 1
        raise StreamFailed(f"{self.server} cannot be reached")


def relay_at(
    address: str, certificates: Mapping[str, bytes], seconds: float
) -> tuple[str, ssl.SSLContext] | None:
    """Return which of these relays answers there, and a context that trusts it alone.

    Each is tried apart, since an organisation can publish any text, or another's certificate.
    """
    deadline = time.monotonic() + seconds
    for name, certificate in certificates.items():
        try:
            trust = tls.trusting(certificate.decode("ascii"), by_name=False)
        except (ssl.SSLError, ValueError):
            continue
        try:
            with (
                closing(Connection(f"https://{address}{STREAMS_ROUTE}", trust)) as connection,
                connection.ask("GET", "", deadline) as got,
            ):
                if got.headers.get(SERVER_HEADER) == name:
                    return name, trust
        except httpx.TransportError as error:
            if tls.BAD_CERTIFICATE not in str(error):
                raise StreamFailed(printable(str(error)) or "no answer") from None
    return None


def _target(name: bytes, size: int, start: int) -> str:
    return f"{name.hex()}?size={size}&at={start}"


def _require(answer: httpx.Response, status: HTTPStatus) -> None:
    if answer.status_code >= HTTPStatus.BAD_GATEWAY:
        raise httpx.ProxyError("a proxy cannot reach the server")
    if answer.status_code == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
        raise StreamFailed("it is more than the plan allows in this step, or the step is over")
    if answer.status_code != status:
        raise StreamFailed(f"it was refused with the HTTP status {answer.status_code}")
