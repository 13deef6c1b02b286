"""A node's end of the streams: it fetches what a request names, and sends the reply's bulk."""

import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.app import Message, RecordDict

from secagg.crypto.hashing import Bytes, sha256
from secagg.enrolment import tls
from secagg.enrolment.invitation import coordinator_context
from secagg.errors import DiskError, SecAggError, logger
from secagg.protocol.messages import Upload
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.reasons import Cause
from secagg.protocol.steps import Step
from secagg.protocol.wire import Packet, Signed
from secagg.storage.party_folder import RELAYS, ByName, read_party_key
from secagg.transports.flower import records
from secagg.transports.flower.failures import error_reply
from secagg.transports.flower.waybill import SHORT_BYTES, Stream, StreamedRecord, Waybill, name_of
from secagg.transports.streams.client import StreamClient, relay_at
from secagg.transports.streams.connection import STALL_SECONDS, StreamFailed
from secagg.transports.streams.shelf import Shelf

_RELAY_SHARE = 0.25  # of the coordinator's patience, for all of a request's streams
_SHUNNED_FOR = 10  # times as long as a relay's failure took


class Courier:
    """Stands between a node's connection and its app, which sees only whole messages."""

    def __init__(self, folder: Path, coordinator: str, relay: str | None = None) -> None:
        self._folder, self._name = folder, read_party_key(folder)[0]
        self._coordinator = coordinator
        self._relay_address, self._shunned_until = relay, 0.0
        self._relay_seconds = 0.0  # that it may still take, for the request in hand
        self._clients: dict[str, StreamClient] = {}
        self._relay_certificates: dict[str, bytes] = {}
        self.shelf = Shelf(folder)
        self.shelf.clear()  # a power cut may have torn what is there

    def carry(self, message: Message, handle: Callable[[Message], Message]) -> Message:
        try:
            if (waybill := Waybill.take_from(message.content)) is None:
                return handle(message)
            deadline = time.monotonic() + waybill.seconds
            self._relay_seconds = waybill.seconds * _RELAY_SHARE
            message.content = self._completed(message.content, waybill, deadline)
            reply = handle(message)
            if not reply.has_error():
                reply.content = self._sent(reply.content, waybill, deadline)
            return reply
        except DiskError as error:
            logger.error("secagg: %s", error, extra={"event": Cause.FAILED})
            reason = "failed: it cannot write to its disk; the site's own log has the details"
            return error_reply(message, reason, Cause.FAILED)
        except SecAggError as error:
            self._disconnect(COORDINATOR)  # its certificate may have changed
            logger.warning("secagg: a transfer failed: %s", error, extra={"event": Cause.FAILED})
            return error_reply(message, f"its transfer failed: {error}", Cause.ABSENT)

    def connect(self) -> StreamClient:
        """Return a new connection to the coordinator."""
        return self._client(COORDINATOR, self._coordinator, coordinator_context(self._folder))

    def _completed(self, content: RecordDict, waybill: Waybill, deadline: float) -> RecordDict:
        packet, fetched = records.read_packet(content), partial(self._fetched, waybill, deadline)
        if waybill.records or (waybill.bulk and packet.step == Step.LEAVE):
            self.shelf.keep_only([each.name for each in waybill.records.values()])
        if waybill.bulk:
            content.update(records.packet_records(replace(packet, bulk=fetched(waybill.bulk))))
            self.shelf.path_of(waybill.bulk.name).unlink(missing_ok=True)  # it lasts while mapped
        content.update({key: each.record(fetched(each)) for key, each in waybill.records.items()})
        return content

    def _fetched(self, waybill: Waybill, deadline: float, stream: Stream) -> Bytes:
        def fetch(client: StreamClient, until: float) -> None:
            self.shelf.offer(stream.name, client.fetch(stream.name, stream.size, until))

        def fetch_checked(client: StreamClient, until: float) -> None:
            """The protocol would find it false too, but would blame the coordinator."""
            fetch(client, until)
            if not _is_named_truly(stream, self.shelf.get(stream.name) or b""):
                self.shelf.path_of(stream.name).unlink()
                raise StreamFailed("it sent another model")

        if stream.inside:
            return stream.inside
        if not (self.shelf.path_of(stream.name).exists() or self._by_relay(waybill, fetch_checked)):
            fetch(self._direct(), deadline)
        return self.shelf.get(stream.name) or b""

    def _sent(self, content: RecordDict, waybill: Waybill, deadline: float) -> RecordDict:
        packet, via = records.read_packet(content), None
        if not len(bulk := memoryview(packet.bulk)):
            return content
        upload = _upload_in(packet)
        name = upload.hidden if upload else sha256(bulk)
        if upload and upload.rest and waybill.relayed:
            via = self._by_relay(waybill, lambda relay, until: relay.send(name, bulk, until))
            name, bulk = (upload.rest, bulk[waybill.relayed :]) if via else (name, bulk)
        stream = Stream(name=name, size=len(bulk))
        if len(bulk) <= SHORT_BYTES:
            stream = stream.replace(inside=bytes(bulk))
        else:
            self._direct().send(name, bulk, deadline)
        rest = records.packet_records(replace(packet, bulk=b""))
        return Waybill(bulk=stream, via=via).put_in(rest)

    def _by_relay(
        self, waybill: Waybill, transfer: Callable[[StreamClient, float], None]
    ) -> str | None:
        """Try a transfer with the site's relay, and return its name if that worked."""
        started = time.monotonic()
        if not (self._relay_address and waybill.relays) or started < self._shunned_until:
            return None
        try:
            if (relay := self._relay(self._relay_address)).server not in waybill.relays:
                logger.info("secagg: going direct, since this round does not use %s", relay.server)
                return None
            transfer(relay, started + self._relay_seconds)
        except DiskError:
            raise
        except Exception as error:  # whatever a relay answers, the site does without it
            logger.warning("secagg: going direct, since the relay failed: %s", error)
            self._disconnect(self._relay_address)
            self._shunned_until = started + (time.monotonic() - started) * _SHUNNED_FOR
            return None
        finally:
            self._relay_seconds -= time.monotonic() - started
        return relay.server

    def _direct(self) -> StreamClient:
        if COORDINATOR not in self._clients:
            self._clients[COORDINATOR] = self.connect()
        return self._clients[COORDINATOR]

    def _relay(self, address: str) -> StreamClient:
        if (certificates := ByName.find(self._folder / RELAYS)) != self._relay_certificates:
            self._disconnect(address)  # its relay may have been revoked
            self._relay_certificates = certificates
        if address not in self._clients:
            found = relay_at(address, certificates, min(self._relay_seconds, STALL_SECONDS))
            if found is None:
                raise StreamFailed("it is not one of the plan's")
            self._clients[address] = self._client(found[0], address, found[1])
        return self._clients[address]

    def _client(self, server: str, address: str, trust: ssl.SSLContext) -> StreamClient:
        key = tls.read_key(self._folder / tls.NODE_KEY)
        return StreamClient(address, trust, server, self._name, key)

    def _disconnect(self, whom: str) -> None:
        if client := self._clients.pop(whom, None):
            client.close()


def _upload_in(packet: Packet) -> Upload | None:
    signed = {Step.TRAIN: packet.passenger, Step.UPLOAD: packet.message}.get(Step(packet.step))
    return Upload.unpack(Signed.unpack(signed).body) if signed else None


def _is_named_truly(stream: Stream, data: Bytes) -> bool:
    if not isinstance(stream, StreamedRecord):
        return stream.name == sha256(data)
    with suppress(Exception):  # NumPy raises many kinds for a header that does not parse
        return stream.name == name_of(stream.record(data))
    return False
