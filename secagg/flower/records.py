"""Packets and tensors in Flower's records."""

from collections.abc import Iterator, Mapping
from io import BytesIO

import msgpack
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from numpy.lib import format as npy

from secagg.crypto.hashing import Part, digest
from secagg.errors import VerificationError
from secagg.protocol.coordinator.journal import Brief
from secagg.protocol.derivations import model_digest
from secagg.protocol.wire import Packet
from secagg.tensors import layout

HEADER = "secagg"
PAYLOAD = "secagg.payload"  # Flower sends arrays in chunks, and a config's bytes in one piece
TALLY = "query.secagg_tally"  # the one type of message whose reply may be summed with no filter
_RAW = "secagg.bytes"
_INLINE_BYTES = 2**20  # an array costs three more requests at every hop


def category(message: Message) -> str:
    return message.metadata.message_type.partition(".")[0]


def packet_records(packet: Packet) -> RecordDict:
    header = ConfigRecord({"step": str(packet.step), "round": packet.round})
    if packet.size <= _INLINE_BYTES and not len(packet.bulk):
        header["message"] = packet.message
        return RecordDict({HEADER: header})
    parts = {"message": packet.message, "bulk": packet.bulk}
    arrays = {
        name: Array("uint8", (len(v),), _RAW, bytes(v)) for name, v in parts.items() if len(v)
    }
    return RecordDict({HEADER: header, PAYLOAD: ArrayRecord(array_dict=arrays)})


def read_packet(content: RecordDict) -> Packet:
    header, payload = content.get(HEADER), content.get(PAYLOAD)
    if isinstance(header, ConfigRecord):
        parts = {k: v.data for k, v in payload.items()} if isinstance(payload, ArrayRecord) else {}
        step, number = header.get("step"), header.get("round")
        message = parts.get("message", header.get("message"))
        if isinstance(step, str) and isinstance(number, int) and isinstance(message, bytes):
            return Packet(step, number, message, parts.get("bulk", b""))
    raise VerificationError("it is not a secagg message")


def without_packet(content: RecordDict) -> RecordDict:
    return RecordDict(
        {key: record for key, record in content.items() if key not in (HEADER, PAYLOAD)}
    )


def brief_of(message_type: str, content: RecordDict) -> Brief:
    """Covers the config too: a learning rate of zero at all sites but one would expose it."""
    model = model_digest(sole_tensors(content))
    return Brief(
        model, digest("settings", message_type, *_parts(content)), tally=message_type == TALLY
    )


def settings_digest(run_config: Mapping[str, object]) -> bytes:
    """The server sets each node's run config as well, and apps read their learning rate from it."""
    return digest("run config", msgpack.packb(sorted(run_config.items())))


def _parts(content: RecordDict) -> Iterator[Part]:
    for key in sorted(content):
        record = content[key]
        yield from (key, type(record).__name__, len(record))
        if isinstance(record, ArrayRecord):
            for name, array in record.items():
                yield from (name, array.dtype, str(tuple(array.shape)), array.stype)
        else:
            yield msgpack.packb(sorted(record.items()))


def array_record(tensors: layout.Tensors) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in tensors.items()})


def sole_tensors(content: RecordDict) -> dict[str, layout.Array]:
    if len(content.array_records) != 1:
        raise VerificationError(f"it holds {len(content.array_records)} ArrayRecords, not one")
    (record,) = content.array_records.values()
    return {name: _view(name, array) for name, array in record.items()}


def _view(name: str, array: Array) -> layout.Array:
    """Unlike `Array.numpy`, this copies nothing and allocates nothing on a header's word."""
    stream = BytesIO(array.data)
    try:
        npy.read_magic(stream)
        shape, fortran, dtype = npy.read_array_header_1_0(stream)
        flat = np.frombuffer(array.data, dtype, offset=stream.tell())
        return flat.reshape(shape, order="F" if fortran else "C")
    except ValueError:
        raise VerificationError(f"its tensor {name!r} is not a NumPy array of numbers") from None
