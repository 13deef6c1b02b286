"""Packets and tensors in Flower's records."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from io import BytesIO
from typing import Any, Self, cast

import msgpack
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from numpy.lib import format as npy

from secagg.crypto.hashing import Bytes, Part, digest
from secagg.errors import VerificationError
from secagg.protocol.coordinator.run import Instructions
from secagg.protocol.derivations import model_digest
from secagg.protocol.wire import Packet
from secagg.tensors import layout
from secagg.tensors.pages import mapping_of

RecordType = ArrayRecord | ConfigRecord | MetricRecord
ClientAppCallable = Callable[[Message, Context], Message]

MODEL = "arrays"  # as Flower's strategies name it
HEADER = "secagg"
PAYLOAD = "secagg.payload"  # Flower sends arrays in chunks, and a config's bytes in one piece
CONTROL = "secagg.control"  # arrays that go with the model to the sites, and are not summed
TALLY = "query.secagg_tally"  # the one type of message whose reply may be summed with no filter
_RAW, _NUMPY = "secagg.bytes", "numpy.ndarray"
_PREAMBLE_BYTES = 10  # of a .npy file: its magic, its version and the length of its header
_INLINE_BYTES = 2**20  # an array costs three more requests at every hop


def category(message: Message) -> str:
    return message.metadata.message_type.partition(".")[0]


def packet_records(packet: Packet) -> RecordDict:
    header = ConfigRecord({"step": str(packet.step), "round": packet.round})
    header["protocol"] = packet.protocol
    if packet.passenger:
        header["passenger"] = packet.passenger
    if packet.size <= _INLINE_BYTES and not len(packet.bulk):
        header["message"] = packet.message
        return RecordDict({HEADER: header})
    parts = {"message": packet.message, "bulk": packet.bulk}
    arrays = {
        name: lent_array(Array("uint8", (len(v),), _RAW, b""), v)
        for name, v in parts.items()
        if len(v)
    }
    return RecordDict({HEADER: header, PAYLOAD: record_of(arrays)})


def lent(content: RecordDict) -> RecordDict:
    """Return the content with arrays that Ray copies less. SecureMod turns them back to bytes."""
    return _with_arrays(content, lambda array: lent_array(array, array.data))


def lent_array(like: Array, data: Bytes) -> Array:
    # Flower sends any buffer. On its way Ray copies bytes three times, and a NumPy array once.
    array = Array(like.dtype, tuple(like.shape), like.stype, b"")
    array.data = cast(bytes, np.frombuffer(data, np.uint8))
    return array


def _owned(array: Array) -> Array:
    if isinstance(array.data, bytes) or mapping_of(array.data):  # a stream stays in its file
        return array
    return _Borrowed(array)


class _Borrowed(Array):
    """A lent array as an app expects it. If `data` is read, it turns into a plain Array."""

    def __init__(self, lent: Array) -> None:
        super().__init__(lent.dtype, tuple(lent.shape), lent.stype, b"")
        del self.data
        self.lent = lent

    def __getattr__(self, name: str) -> bytes:
        if name != "data":
            raise AttributeError(name)
        self.data = bytes(vars(self).pop("lent").data)
        self.__class__ = cast(type[Self], Array)
        return self.data

    def __eq__(self, other: object) -> bool:
        return Array(self.dtype, self.shape, self.stype, self.data) == other

    def numpy(self) -> layout.Array:
        if "data" in vars(self) or self.stype != _NUMPY:  # an app may have set them
            return Array.numpy(self)
        return view("", self.lent).copy("K")


def _with_arrays(content: Mapping[str, RecordType], change: Callable[[Array], Array]) -> RecordDict:
    return RecordDict(
        {
            key: record_of({name: change(array) for name, array in record.items()})
            if isinstance(record, ArrayRecord)
            else record
            for key, record in content.items()
        }
    )


def record_of(arrays: Mapping[str, Array]) -> ArrayRecord:
    record = ArrayRecord()
    record.update(arrays)  # its constructor would insist on bytes
    return record


def read_packet(content: RecordDict) -> Packet:
    header, payload = content.get(HEADER), content.get(PAYLOAD)
    if isinstance(header, ConfigRecord):
        arrays = payload.items() if isinstance(payload, ArrayRecord) else ()
        try:
            parts = {name: memoryview(array.data).cast("B") for name, array in arrays}
        except TypeError:
            raise VerificationError("it is not a secagg message") from None
        step, number = header.get("step"), header.get("round")
        message = bytes(parts["message"]) if "message" in parts else header.get("message")
        match step, number, message, header.get("passenger", b""), header.get("protocol", 1):
            case str(step), int(number), bytes(message), bytes(passenger), int(protocol):
                return Packet(step, number, message, parts.get("bulk", b""), passenger, protocol)
    raise VerificationError("it is not a secagg message")


def without_packet(content: RecordDict) -> RecordDict:
    rest = {key: record for key, record in content.items() if key not in (HEADER, PAYLOAD)}
    return _with_arrays(rest, _owned)


def instructions_of(message_type: str, content: RecordDict) -> Instructions:
    """Hash the model and its config: a learning rate of zero at all but one would expose it."""
    model = model_digest(all_tensors(content))
    return Instructions(
        model, digest("settings", message_type, *_parts(content)), tally=message_type == TALLY
    )


def request_digest(message: Message) -> bytes:
    return instructions_of(message.metadata.message_type, message.content).digest


def content_digest(message_type: str, content: RecordDict) -> bytes:
    """Hash all that a message holds, whether or not that is a model."""
    found = content.array_records
    data = (array.data for key in sorted(found) for array in found[key].values())
    return digest("content", message_type, *_parts(content), *data)


def settings_digest(run_config: Mapping[str, object]) -> bytes:
    """Hash a node's run config, which the server sets too, and which may hold a learning rate."""
    return digest("run config", msgpack.packb(sorted(run_config.items())))


def _parts(content: RecordDict) -> Iterator[Part]:
    if len(content.array_records) > 1:  # an app may take the first for its model
        yield msgpack.packb(list(content.array_records))
    for key in sorted(content):
        record = content[key]
        yield from (key, type(record).__name__, len(record))
        if isinstance(record, ArrayRecord):
            for name, array in record.items():
                yield from (name, array.dtype, str(tuple(array.shape)), array.stype)
            if key == CONTROL:
                yield model_digest(control_in(content))
        else:
            yield msgpack.packb(sorted(record.items()))


def array_record(tensors: layout.Tensors) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in tensors.items()})


def array_records(tensors: layout.Tensors) -> dict[str, ArrayRecord]:
    """Return records for a reply to SecureMod, which share the tensors' memory.

    They are those from which `all_tensors` would give the tensors. Flower cannot send them.
    """
    return {
        key: record_of({name: _Shared(np.asarray(values)) for name, values in own.items()})
        for key, own in by_record(tensors).items()
    }


class _Shared(Array):
    """An Array around a NumPy array, which is serialised only if its `data` is read."""

    def __init__(self, values: layout.Array) -> None:
        super().__init__(str(values.dtype), values.shape, _NUMPY, b"")
        del self.data
        self.values = values

    def __getattr__(self, name: str) -> bytes:
        if name != "data":
            raise AttributeError(name)
        return Array(self.values).data


class _ReadOnly(_Shared):
    """One whose `numpy` makes no copy."""

    def numpy(self) -> layout.Array:
        return np.broadcast_to(self.values, self.shape)  # which cannot be written to


def read_only_record(tensors: layout.Tensors) -> ArrayRecord:
    return record_of({name: _ReadOnly(np.asarray(values)) for name, values in tensors.items()})


def sole_tensors(content: RecordDict) -> dict[str, layout.Array]:
    if len(found := _summed(content)) != 1:
        raise VerificationError(f"it holds {len(found)} ArrayRecords, not one")
    (record,) = found.values()
    return views(record)


def control_in(content: RecordDict) -> dict[str, layout.Array]:
    return views(content.array_records.get(CONTROL, ArrayRecord()))


def _summed(content: RecordDict) -> dict[str, ArrayRecord]:
    return {key: record for key, record in content.array_records.items() if key != CONTROL}


def all_tensors(content: RecordDict) -> dict[str, layout.Array]:
    """Return the tensors of every ArrayRecord. Among several, a name holds its record's too."""
    found = _summed(content)
    # Or a server could have any small tensor sketched apart, by the name that it gives it.
    names = [*found, *(name for record in found.values() for name in record)]
    if odd := [name for name in names if layout.OF_RECORD in name]:
        raise VerificationError(f"the name {odd[0]!r} holds {layout.OF_RECORD}, which is reserved")
    if len(found) < 2:
        return sole_tensors(content)
    return {
        f"{key}{layout.OF_RECORD}{name}": view(name, array)
        for key in sorted(found)
        for name, array in found[key].items()
    }


def by_record(tensors: layout.Tensors) -> dict[str, dict[str, layout.Array]]:
    """The inverse of `all_tensors`. A sole record is named "arrays"."""
    found: dict[str, dict[str, layout.Array]] = {}
    for name, values in tensors.items():
        key, mark, own = name.rpartition(layout.OF_RECORD)
        found.setdefault(key if mark else MODEL, {})[own] = values
    return found or {MODEL: {}}


def views(record: Mapping[str, Array]) -> dict[str, layout.Array]:
    return {name: view(name, array) for name, array in record.items()}


def view(name: str, array: Array) -> layout.Array:
    """Unlike `Array.numpy`, this copies nothing and allocates nothing on a header's word."""
    if isinstance(array, _Shared) and "data" not in vars(array):  # which a mod may have set
        return array.values
    if isinstance(array, _Borrowed) and "data" not in vars(array):
        array = array.lent
    try:
        start = _PREAMBLE_BYTES + int.from_bytes(array.data[8:_PREAMBLE_BYTES], "little")
        shape, fortran, dtype = _parsed_header(bytes(array.data[:start]))
        flat = np.frombuffer(array.data, dtype, offset=start)
        return flat.reshape(shape, order="F" if fortran else "C")
    except ValueError:
        raise VerificationError(f"its tensor {name!r} is not a NumPy array of numbers") from None


@lru_cache(maxsize=256)  # NumPy compiles each header, and a model's are the same in every round
def _parsed_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    stream = BytesIO(header)
    if npy.read_magic(stream) != (1, 0):
        raise ValueError("NumPy itself would read it in another way")
    shape, fortran, dtype = npy.read_array_header_1_0(stream)
    if min(shape, default=0) < 0 or dtype.fields or dtype.subdtype:
        raise ValueError("it would have the digest of another array")
    return shape, fortran, dtype
