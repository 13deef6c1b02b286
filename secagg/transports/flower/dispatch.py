"""The coordinator's end of the streams: what it offers with each step, and what it lets in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from flwr.app import RecordDict

from secagg.crypto.hashing import Bytes, sha256
from secagg.errors import VerificationError
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.steps import Step
from secagg.protocol.wire import PROTOCOL, Packet
from secagg.transports.flower import records
from secagg.transports.flower.waybill import SHORT_BYTES, Stream, StreamedRecord, Waybill
from secagg.transports.streams.shelf import Allowance, Shelf


@dataclass
class Dispatch:
    """For the steps of one round. A site of the first release gets and sends all through Flower."""

    shelf: Shelf
    directory: Directory
    seconds: float
    content: RecordDict  # what goes with a train request
    model: bytes | None = None  # its digest, if that is known
    _bulks: dict[int, Stream] = field(default_factory=dict)  # of this step, by their objects' ids
    _offered: dict[str, StreamedRecord] = field(default_factory=dict)

    def streams_to(self, address: str) -> bool:
        site = self.directory.site_at(address)
        return site is not None and self.directory.sites[site].protocol >= PROTOCOL

    def begin_step(self, requests: Mapping[str, Packet]) -> None:
        names = {entry.address: name for name, entry in self.directory.sites.items()}
        asked = {names[at]: at for at, each in requests.items() if each.room}
        streaming = {name: requests[at] for name, at in asked.items() if self.streams_to(at)}
        allowance = Allowance(
            streamed={name: each.room for name, each in streaming.items()},
            relayed={name: each.room for name, each in streaming.items() if each.relayed},
            inside={name: requests[at].room for name, at in asked.items() if name not in streaming},
        )
        self.shelf.allow(allowance)
        self._bulks.clear()

    def request(self, packet: Packet) -> RecordDict:
        """Put a request's arrays and bulk on the shelf, and return the rest with its waybill."""
        content = records.packet_records(replace(packet, bulk=b""))
        waybill = Waybill(seconds=self.seconds, relays=packet.relays, relayed=packet.relayed)
        if len(packet.bulk):
            waybill = waybill.replace(bulk=self._bulk(packet))
        if packet.step == Step.TRAIN:
            streamed = self._records(bool(packet.relays))
            content.update({k: each for k, each in self.content.items() if k not in streamed})
            waybill = waybill.replace(records=streamed)
        return waybill.put_in(content)

    def completed(self, address: str, packet: Packet, content: RecordDict) -> Packet:
        """Return a reply with the bulk that its waybill names."""
        waybill = Waybill.take_from(content)
        if waybill is None or (stream := waybill.bulk) is None:
            return packet
        site = self.directory.site_at(address)
        bulk: Bytes | None = stream.inside or None
        if site and bulk is None:
            bulk = self.shelf.received(site, stream.name, stream.size)
            self.shelf.forget(site)  # it lasts while it is mapped
        if bulk is None:
            raise VerificationError("it names a stream that has not arrived whole")
        return replace(packet, bulk=bulk, via=waybill.via or "")

    def _bulk(self, packet: Packet) -> Stream:
        if (key := id(packet.bulk)) not in self._bulks:  # the last model goes to all
            stream = Stream(name=sha256(packet.bulk), size=len(packet.bulk))
            if _is_short(stream, bool(packet.relays)):
                stream = stream.replace(inside=bytes(packet.bulk))
            else:
                self.shelf.offer(stream.name, [packet.bulk])
            self._bulks[key] = stream
        return self._bulks[key]

    def _records(self, relays: bool) -> dict[str, StreamedRecord]:
        if not self._offered:
            given = {key: each for key, each in self.content.array_records.items() if len(each)}
            known = self.model if len(self.content.array_records) == 1 else None
            streams = {key: StreamedRecord.of(each, known) for key, each in given.items()}
            self.shelf.keep_only([each.name for each in streams.values()])
            for key, stream in streams.items():
                pieces = stream.pieces(given[key])
                if _is_short(stream, relays):
                    streams[key] = stream.replace(inside=b"".join(pieces))
                else:
                    self.shelf.offer(stream.name, pieces)
            self._offered.update(streams)
        return self._offered


def _is_short(stream: Stream, relays: bool) -> bool:
    return stream.size <= SHORT_BYTES and not relays
