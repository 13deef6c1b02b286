"""The routes by which the coordinator and a relay give out models and take uploads."""

import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import BinaryIO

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
    StreamFailed,
)
from secagg.transports.streams.shelf import Shelf

_TARGET = re.compile(r"([0-9a-f]{64})\?size=([0-9]{1,12})&at=([0-9]{1,12})")
_READ_BYTES = 2**19


async def _nothing(name: bytes, size: int) -> None:
    """The coordinator's shelf has all that there is."""


@dataclass(frozen=True)
class StreamRoutes:
    """Nothing is given or stored until the sender's pass and its allowance have been checked."""

    server: str
    shelf: Shelf
    keys: Callable[[], Mapping[str, bytes]]  # the node keys of those who may ask
    allowed: Callable[[str], Awaitable[int]]  # how many bytes a party may send now
    obtain: Callable[[bytes, int], Awaitable[None]] = _nothing  # puts a stream on the shelf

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
                return await self._give(name, size, start)
            return await self._take(request, party, name, size, start)
        except (StreamFailed, DiskError, OSError) as error:
            logger.warning("secagg: a stream of %s failed: %s", party, error)
            return Response(status_code=HTTPStatus.FAILED_DEPENDENCY)

    async def _give(self, name: bytes, size: int, start: int) -> Response:
        await self.obtain(name, size)
        path = self.shelf.path_of(name)
        if not path.exists() or not start < size == path.stat().st_size:
            return Response(status_code=HTTPStatus.NOT_FOUND)
        length = {"content-length": str(size - start)}
        return StreamingResponse(_pieces(path.open("rb", buffering=0), start), headers=length)

    async def _take(
        self, request: Request, party: str, name: bytes, size: int, start: int
    ) -> Response:
        length = int(request.headers.get("content-length", 0))
        if (
            "transfer-encoding" in request.headers
            or length > min(PIECE_BYTES, size - start)
            or not (self.shelf.is_receiving(party, name, size) or size <= await self.allowed(party))
        ):
            logger.warning("secagg: %s tried to send more than this step allows", party)
            return Response(status_code=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        with self.shelf.receiving(party, name, size) as file:
            held = partial(file.seek, 0, 2)
            async for piece in request.stream():
                # A connection that was given up may still deliver, beside the one that replaced it.
                if held() != start or not self.shelf.is_receiving(party, name, size):
                    break
                start += file.write(piece)
            return Response(status_code=HTTPStatus.NO_CONTENT, headers={HELD_HEADER: str(held())})


def _pieces(file: BinaryIO, start: int) -> Iterator[bytes]:
    with file:
        file.seek(start)
        yield from iter(partial(file.read, _READ_BYTES), b"")
