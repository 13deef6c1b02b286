"""A relay's service: a node of the coordinator's, and a port for the sites near it."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from flwr.app import Context, Message
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from secagg.enrolment import succession, tls
from secagg.enrolment.invitation import coordinator_context
from secagg.errors import ConfigError, PeerError, SecAggError, VerificationError, logger
from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.reasons import Cause
from secagg.protocol.relay import Relay
from secagg.protocol.steps import Step
from secagg.services.board.following import await_first_plan, follow_hello, has_board
from secagg.services.control import SERVING, holding
from secagg.services.events import log_event
from secagg.services.flower_runtime.supernode import run_supernode
from secagg.services.gate import Admission
from secagg.services.listeners import address_of, listener, serve
from secagg.services.preflight import open_relay
from secagg.services.stream_routes import StreamRoutes
from secagg.storage.disk import make_private_folder
from secagg.storage.party_folder import STATE, open_party, read_party_key
from secagg.transports.addresses import host_and_port
from secagg.transports.flower import records
from secagg.transports.flower.courier import Courier
from secagg.transports.flower.failures import error_reply
from secagg.transports.streams.connection import StreamFailed
from secagg.transports.streams.shelf import Allowance

_KEPT_STREAMS = 2  # beside the one that is fetched; a round may have a model and its controls
_ASKING_SECONDS = 20.0
_FETCHING_SECONDS = 3600.0


def serve_relay(folder: Path, coordinator: str, listen: str, ready: Callable[[str], None]) -> None:
    """Serves until stopped. `ready` is given the address, with the port that was taken."""
    host_and_port("--coordinator", coordinator)
    folder = folder.absolute()
    name, _ = read_party_key(folder)
    make_private_folder(folder / STATE)
    with holding(folder / SERVING, f"a relay already runs in {folder}"):
        await_first_plan(folder)
        try:
            open_relay(folder)
        except ConfigError as error:
            if not has_board(folder):  # where its next job may be another
                raise
            logger.warning("secagg: %s", error)
        courier, admission = Courier(folder, coordinator), Admission(folder)
        cache = _Cache(courier)
        routes = StreamRoutes(
            name, courier.shelf, lambda: admission.keys, cache.allowed, cache.fill
        )

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await (await routes.answer(Request(scope, receive)))(scope, receive, send)

        def handle(message: Message, _: Context) -> Message:
            return courier.carry(message, partial(_answer, folder, courier))

        def tell(connected: bool, news: str) -> None:
            log_event("connected" if connected else "disconnected", news)

        encryption = tls.serving(folder / tls.CERTIFICATE, folder / tls.KEY)
        trust, key = partial(coordinator_context, folder), tls.read_key(folder / tls.NODE_KEY)
        with listener("--listen", listen) as port:
            node = partial(run_supernode, coordinator, trust, key, handle, tell)
            threading.Thread(target=node, daemon=True).start()
            ready(address_of(listen, port))
            serve({port: (app, encryption)})


def _answer(folder: Path, courier: Courier, message: Message) -> Message:
    try:
        follow_hello(folder, packet := records.read_packet(message.content))
        party, store = open_party(folder)
        succession.require_open(folder, party.plan_digest)
        reply = Relay(party, store, courier.shelf.received).handle(packet)
    except (PeerError, VerificationError) as error:
        logger.warning("secagg: %s", error, extra={"event": Cause.REFUSED})
        return error_reply(message, Failure.of(error).reason, Cause.REFUSED)
    except Exception as error:  # the node takes no other message until this one is answered
        known = isinstance(error, SecAggError)
        logger.error("secagg: %s", error, exc_info=not known, extra={"event": Cause.FAILED})
        return error_reply(message, "failed; the relay's own log has the details", Cause.FAILED)
    if packet.step == Step.LEAVE:
        courier.shelf.allow(Allowance())
    log_event("answered", f"answered {packet.step} with {reply.size:,} bytes", step=packet.step)
    return Message(records.packet_records(reply), reply_to=message)


class _Cache:
    """What a relay asks of the coordinator for its sites. Each model is fetched only once."""

    def __init__(self, courier: Courier) -> None:
        self._courier, self._fetching = courier, asyncio.Lock()
        self._waiting: set[str] = set()

    async def allowed(self, site: str) -> int:
        def ask() -> int:
            with closing(self._courier.connect()) as client:
                return client.allowance(time.monotonic() + _ASKING_SECONDS).relayed.get(site, 0)

        with self._turn_of(site):
            return await asyncio.to_thread(ask)

    async def fill(self, site: str, name: bytes, size: int) -> None:
        shelf = self._courier.shelf

        def fetch() -> None:
            with closing(self._courier.connect()) as client:
                shelf.offer(name, client.fetch(name, size, time.monotonic() + _FETCHING_SECONDS))
            shelf.keep_only([name], newest=_KEPT_STREAMS)

        if not shelf.path_of(name).exists():
            with self._turn_of(site):
                async with self._fetching:  # whoever waited here finds it on the shelf
                    await asyncio.to_thread(fetch)

    @contextmanager
    def _turn_of(self, site: str) -> Iterator[None]:
        """Or one site's requests could pile up, and starve the others'."""
        if site in self._waiting:
            raise StreamFailed("it is already waiting for the coordinator's answer")
        self._waiting.add(site)
        try:
            yield
        finally:
            self._waiting.remove(site)
