"""The routes by which the coordinator and a relay give out models and take uploads."""

import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from secagg.errors import DiskError, logger
from secagg.services.listeners import admit
from secagg.transports.streams import passes
from secagg.transports.streams.client import (
    ALLOWANCE,
    HELD_HEADER,
    PIECE_BYTES,
    SERVER_HEADER,
    STREAMS_ROUTE,
)
from secagg.transports.streams.connection import StreamFailed
from secagg.transports.streams.shelf import Shelf

_TARGET = re.compile(r"([0-9a-f]{64})\?size=([1-9][0-9]{0,11})&at=([0-9]{1,12})")
_READ_BYTES = 2**19


async def _nothing(party: str, name: bytes, size: int) -> None:
    """The coordinator's shelf has all that there is."""


@dataclass(frozen=True)
class StreamRoutes:
    """Nothing is given or stored until the sender's pass and its allowance have been checked."""

    server: str
    shelf: Shelf
    keys: Callable[[], Mapping[str, bytes]]  # the node keys of those who may ask
    allowed: Callable[[str], Awaitable[int]]  # how many bytes a party may send now
    obtain: Callable[[str, bytes, int], Awaitable[None]] = _nothing  # puts a stream on the shelf

    async def answer(self, request: Request) -> Response:
        target = request.scope["path"].removeprefix(STREAMS_ROUTE)
        if query := request.scope["query_string"].decode("latin-1"):
            target = f"{target}?{query}"
        shown, keys = request.headers.get(passes.PASS_HEADER, ""), self.keys()
        if not (party := passes.bearer(shown, self.server, f"{request.method} {target}", keys)):
            return Response(
                status_code=HTTPStatus.UNAUTHORIZED, headers={SERVER_HEADER: self.server}
            )
        admit(request.scope, keys[party])
        if target == ALLOWANCE:
            return Response(self.shelf.allowance.pack())
        if not (found := _TARGET.fullmatch(target)) or request.method not in ("GET", "PUT"):
            return Response(status_code=HTTPStatus.NOT_FOUND)
        name, size, start = bytes.fromhex(found[1]), int(found[2]), int(found[3])
        try:
            if request.method == "GET":
                await self.obtain(party, name, size)
                return self._give(name, size, start)
            return await self._take(request, party, name, size, start)
        except (StreamFailed, DiskError, OSError) as error:
            logger.warning("secagg: a stream of %s failed: %s", party, error)
            return Response(status_code=HTTPStatus.FAILED_DEPENDENCY)

    def _give(self, name: bytes, size: int, start: int) -> Response:
        path = self.shelf.path_of(name)
        if not path.exists() or not start < size == path.stat().st_size:
            return Response(status_code=HTTPStatus.NOT_FOUND)
        return StreamingResponse(_pieces(path, range(start, size, _READ_BYTES)))

    async def _take(
        self, request: Request, party: str, name: bytes, size: int, start: int
    ) -> Response:
        shelf, stream = self.shelf, (party, name, size)
        length, is_new = int(request.headers.get("content-length", 0)), shelf.held(*stream) is None
        if (
            "transfer-encoding" in request.headers
            or length > min(PIECE_BYTES, size - start)
            or (is_new and size > await self.allowed(party))
        ):
            logger.warning("secagg: %s tried to send more than this step allows", party)
            return Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        if is_new and shelf.held(*stream) is None:
            shelf.begin(*stream)
        async for piece in request.stream():
            # A connection that was given up may still deliver, beside the one that replaced it.
            if shelf.held(*stream) != start:
                break
            shelf.add(*stream, piece)
            start += len(piece)
        held = {HELD_HEADER: str(shelf.held(*stream) or 0)}
        return Response(status_code=HTTPStatus.NO_CONTENT, headers=held)


def _pieces(path: Path, starts: range) -> Iterator[bytes]:
    """The file is not kept open, or a slow reader would keep an old model on the disk."""
    with suppress(FileNotFoundError):
        for start in starts:
            with path.open("rb") as file:
                piece = os.pread(file.fileno(), starts.step, start)
            yield piece
