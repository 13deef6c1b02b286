"""The board's routes on the coordinator's public port: bounded, and limited for each caller."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from secagg.enrolment.public_files import Bulletin
from secagg.errors import ConfigError, DiskError, logger
from secagg.services.board.contents import (
    ANCHOR_ROUTE,
    BOARD_ROUTE,
    BULLETIN_ROUTE,
    MAX_BULLETIN_BYTES,
    MAX_ORGANISATIONS,
    PASS_HEADER,
    Pass,
)
from secagg.services.board.hosting import HostedBoard
from secagg.services.events import log_event
from secagg.services.rate_limit import RateLimit

# In each minute. Strangers have a limit of their own, so they cannot use up the members'.
READS = 1200
POSTS = 60
STRANGERS_REQUESTS = 120

_AT_ONCE = 32
_POSTS_AT_ONCE = 8
_BODY_SECONDS = 60
_INVITED = "(invited)"  # all who have only an invitation count as one caller

_Answer = Callable[[Request, Pass], Awaitable[Response]]


class BoardRoutes:
    """Anyone may fetch the anchor. All else takes a pass."""

    def __init__(self, folder: Path) -> None:
        self._board = HostedBoard(folder)
        self._reads = RateLimit(READS, READS * MAX_ORGANISATIONS, _AT_ONCE)
        self._posts = RateLimit(POSTS, POSTS * MAX_ORGANISATIONS, _POSTS_AT_ONCE)
        self._strangers = RateLimit(STRANGERS_REQUESTS, STRANGERS_REQUESTS * 20, _AT_ONCE)
        self.app = Starlette(
            routes=[
                Route(ANCHOR_ROUTE, self._anchor),
                Route(BOARD_ROUTE, self._guarded(self._index, self._reads)),
                Route(BULLETIN_ROUTE, self._guarded(self._fetch, self._reads)),
                Route(BULLETIN_ROUTE, self._guarded(self._post, self._posts), methods=["PUT"]),
            ]
        )

    async def _anchor(self, request: Request) -> Response:
        with _counted(self._strangers, _host(request)):
            return Response(self._board.anchor.text())

    def _guarded(
        self, answer: _Answer, limit: RateLimit
    ) -> Callable[[Request], Awaitable[Response]]:
        async def guarded(request: Request) -> Response:
            if (shown := _pass_in(request)) and (caller := self._caller(shown)):
                with _counted(limit, caller):
                    return await answer(request, shown)
            with _counted(self._strangers, _host(request)):
                raise HTTPException(HTTPStatus.UNAUTHORIZED)

        return guarded

    def _caller(self, shown: Pass) -> str | None:
        if self._board.knows(shown):
            return shown.organisation
        return _INVITED if self._board.has_invited(shown) else None

    async def _index(self, _request: Request, _shown: Pass) -> Response:
        return Response((await run_in_threadpool(self._board.index)).model_dump_json())

    async def _fetch(self, request: Request, _shown: Pass) -> Response:
        if bulletin := await run_in_threadpool(self._board.fetch, request.path_params["name"]):
            return Response(bulletin.signed_text)
        raise HTTPException(HTTPStatus.NOT_FOUND)

    async def _post(self, request: Request, shown: Pass) -> Response:
        size = int(request.headers.get("content-length", "0"))
        if "transfer-encoding" in request.headers or size > MAX_BULLETIN_BYTES:
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                text = await request.body()
            await run_in_threadpool(self._take, text, shown)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT) from None
        except ConfigError as error:
            raise HTTPException(HTTPStatus.CONFLICT, str(error)) from None
        except DiskError as error:
            logger.error("secagg: %s", error)
            raise HTTPException(HTTPStatus.INSUFFICIENT_STORAGE) from None
        return Response()

    def _take(self, text: bytes, shown: Pass) -> None:
        bulletin = Bulletin.parse_signed(Path("the bulletin"), text)
        is_new = self._board.fetch(bulletin.name) is None
        self._board.post(bulletin, shown)
        if is_new:
            name, root = bulletin.name, bulletin.fingerprint
            log_event("joined", f"{name} has joined, with the root {root}", organisation=name)


def _pass_in(request: Request) -> Pass | None:
    try:
        return Pass.model_validate_json(request.headers.get(PASS_HEADER, ""))
    except ValidationError:
        return None


def _host(request: Request) -> str:
    return request.client.host if request.client else ""


@contextmanager
def _counted(limit: RateLimit, caller: str) -> Iterator[None]:
    if not limit.allows(caller):
        raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS)
    try:
        yield
    finally:
        limit.release(caller)
