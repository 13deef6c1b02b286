"""What stands before the SuperLink, whose routes to start and stop runs have no authentication."""

import asyncio
import base64
import hmac
import math
import threading
import time
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from secagg.enrolment.tls import NODE_KEY_HEADER
from secagg.errors import logger
from secagg.protocol.plan import COORDINATOR, plan_digest
from secagg.services.board.contents import BOARD_ROUTE
from secagg.services.challenges import DISTANCE_ROUTE, Challenges
from secagg.services.control import (
    CONNECTIONS,
    CONNECTIONS_ROUTE,
    LOOPBACK,
    PLAN_HEADER,
    PROBE_ROUTE,
    SECRET_HEADER,
    Connection,
)
from secagg.services.endings import ENDINGS_ROUTE, answer_about_endings, missed_by
from secagg.services.flower_runtime.node_auth import is_signed
from secagg.services.flower_runtime.superlink import FLEET_ROUTES, PULL_ROUTE, SuperLink
from secagg.services.listeners import admit
from secagg.services.quota import Quota
from secagg.services.stream_routes import StreamRoutes
from secagg.storage.party_folder import NODES, PLAN, ByName, read_file
from secagg.transports.streams.client import STREAMS_ROUTE
from secagg.transports.streams.shelf import Shelf


class Admission:
    """The node keys that the coordinator lets in."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NODES
        self._lock = threading.Lock()
        self._version: tuple[int, int] | None = None
        self._keys: dict[str, bytes] = {}
        self._contested: dict[bytes, float] = {}
        self._doubled: dict[bytes, float] = {}
        self.challenges = Challenges(folder)

    @property
    def keys(self) -> dict[str, bytes]:
        """By site. Read anew whenever `secagg accept` has replaced the file."""
        with self._lock:
            if not self._path.exists():  # as before the first job
                return {}
            found = self._path.stat()
            if (version := (found.st_ino, found.st_mtime_ns)) != self._version:
                self._keys, self._version = ByName.read(self._path).entries, version
            return self._keys

    def connecting(self, key: bytes, contested: bool) -> None:
        """Someone has proved that it holds `key`, perhaps while another still counts as alive."""
        self._contested[key] = time.time() if contested else math.inf

    def heard(self, key: bytes, asked_at: float) -> None:
        """A restart contests a key too, but then the earlier connection is never heard again."""
        if asked_at > self._contested.get(key, math.inf):
            if key not in self._doubled:
                sites = " and ".join(site for site, own in self.keys.items() if own == key)
                logger.warning("secagg: the key of %s is in use on two connections", sites)
            self._doubled[key] = self._contested.pop(key)

    def connections(self, connected: set[bytes]) -> dict[str, Connection]:
        return {
            site: Connection(
                connected=key in connected,
                second_at=self._doubled.get(key),
                round_trip=self.challenges.least(site),
            )
            for site, key in self.keys.items()
        }


MAX_BODY_BYTES = 2**23  # Flower sends arrays in chunks of 5 MiB

_SMALL_BODY_BYTES = 2**14
_PUSH_ROUTES = {route for route in FLEET_ROUTES if "/push-" in route}
_HOLD_SECONDS = 3.0
_GLANCE_SECONDS = 0.01


@dataclass(frozen=True)
class Gate:
    """Checks each request to the coordinator's two ports before the SuperLink sees it."""

    folder: Path
    link: SuperLink
    admission: Admission
    secret: str
    board: ASGIApp | None

    async def public(self, scope: Scope, receive: Receive, send: Send) -> None:
        """For other hosts: only a node's routes, only enrolled keys, and only bounded requests."""
        path, headers = scope["path"], Headers(scope=scope)
        if self.board and path.startswith(BOARD_ROUTE):  # which guards itself
            await self.board(scope, receive, send)
            return
        key, size = _key(headers), int(headers.get("content-length", 0))
        most = MAX_BODY_BYTES if (pushes := path in _PUSH_ROUTES) else _SMALL_BODY_BYTES
        answer = None
        if path.startswith(ENDINGS_ROUTE):
            answer = self._about_endings(scope, headers, key)
        elif path.startswith(DISTANCE_ROUTE):
            request = Request(scope, receive)
            answer = await self.admission.challenges.answer(request, key, self.admission.keys)
        elif path.startswith(STREAMS_ROUTE):
            answer = await self._streams.answer(Request(scope, receive))
        elif path not in (*FLEET_ROUTES, PROBE_ROUTE):
            answer = Response(status_code=HTTPStatus.NOT_FOUND)
        elif not key or key not in self.admission.keys.values():
            answer = Response(status_code=HTTPStatus.UNAUTHORIZED)
        elif "transfer-encoding" in headers or size > most:
            answer = Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        elif pushes and not is_signed(headers, key):  # or a stranger could use up its quota
            answer = Response(status_code=HTTPStatus.UNAUTHORIZED)
        elif path == PROBE_ROUTE:
            answer = Response(
                headers={PLAN_HEADER: plan_digest(read_file(self.folder / PLAN)).hex()}
            )
        if answer:
            await answer(scope, receive, send)
            return
        await self._to_flower(scope, receive, send, key, size)

    async def _to_flower(
        self, scope: Scope, receive: Receive, send: Send, key: bytes, size: int
    ) -> None:
        asked_at, keys, taken = time.time(), self.admission.keys, asyncio.Event()
        names = [name for name, own in keys.items() if own == key]

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            async def watching(message: Message) -> None:
                if message["type"] == "http.response.start" and message["status"] == HTTPStatus.OK:
                    taken.set()
                    admit(scope, key)
                    self.admission.heard(key, asked_at)
                await send(message)

            await self.link.app(scope, receive, watching)

        if scope["path"] == PULL_ROUTE:
            answer = await self._pull(watched, scope, await Request(scope, receive).body(), key)
            if not _is_empty(answer) and answer[0]["status"] == HTTPStatus.OK:
                self._quota.renew(self._quota.payer(names))
            for message in answer:
                await send(message)
        elif scope["path"] not in _PUSH_ROUTES:
            await watched(scope, receive, send)
        elif self._quota.charge(party := self._quota.payer(names), size, len(keys)):
            try:
                await watched(scope, receive, send)
            finally:
                if not taken.is_set():
                    self._quota.refund(party, size)
        else:
            logger.warning("secagg: %s tried to send more than this step allows", party)
            await Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)(scope, receive, send)

    async def private(self, scope: Scope, receive: Receive, send: Send) -> None:
        """On loopback, for whoever can read the coordinator's folder."""
        given = Headers(scope=scope).get(SECRET_HEADER, "")
        if not hmac.compare_digest(given.encode(), self.secret.encode()):
            await Response(status_code=HTTPStatus.UNAUTHORIZED)(scope, receive, send)
            return
        admit(scope, LOOPBACK)
        if scope["path"] == CONNECTIONS_ROUTE:
            self.link.drop_all_but(self.admission.keys.values())  # this is asked before each round
            connections = self.admission.connections(self.link.connected())
            await Response(CONNECTIONS.dump_json(connections))(scope, receive, send)
        else:
            await self.link.app(scope, receive, send)

    @cached_property
    def _quota(self) -> Quota:
        return Quota(self.folder)

    @cached_property
    def _streams(self) -> StreamRoutes:
        shelf = Shelf(self.folder)

        async def allowed(party: str) -> int:
            return shelf.allowance.streamed.get(party, 0)

        return StreamRoutes(COORDINATOR, shelf, lambda: self.admission.keys, allowed)

    def _about_endings(self, scope: Scope, headers: Headers, key: bytes) -> Response:
        missed = missed_by(self.folder, key, self.admission.keys)
        if not ((missed or key in self.admission.keys.values()) and is_signed(headers, key)):
            return Response(status_code=HTTPStatus.UNAUTHORIZED)
        admit(scope, key)
        return answer_about_endings(scope["path"], missed)

    async def _pull(self, app: ASGIApp, scope: Scope, body: bytes, key: bytes) -> list[Message]:
        """Hold back "no message", so that an idle node polls seldom, yet gets its work at once."""
        answer = await _answer(app, scope, body)
        if _is_empty(answer) and await self._has_message_soon(key):
            again = await _answer(app, scope, body)
            if again[0]["status"] == HTTPStatus.OK:  # unless its signature has since expired
                answer = again
        return answer

    async def _has_message_soon(self, key: bytes) -> bool:
        deadline = time.monotonic() + _HOLD_SECONDS
        pause = _GLANCE_SECONDS * (1 + len(self.admission.keys) / 10)
        while not (found := self.link.has_message_for(key)) and time.monotonic() < deadline:
            await asyncio.sleep(pause)
        return found


async def _answer(app: ASGIApp, scope: Scope, body: bytes) -> list[Message]:
    """Return what the app would send in answer to a request."""
    request: asyncio.Queue[Message] = asyncio.Queue()
    request.put_nowait({"type": "http.request", "body": body})
    answer: list[Message] = []

    async def keep(message: Message) -> None:
        answer.append(message)

    await app({**scope, "state": {**scope.get("state", {})}}, request.get, keep)
    return answer


def _is_empty(answer: list[Message]) -> bool:
    return answer[0]["status"] == HTTPStatus.OK and not any(each.get("body") for each in answer)


def _key(headers: Headers) -> bytes:
    try:
        return base64.b64decode(headers.get(NODE_KEY_HEADER, ""), validate=True)
    except ValueError:
        return b""
