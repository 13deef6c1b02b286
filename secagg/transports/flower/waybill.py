"""What stands in a Flower message for the arrays and bulk that travel beside it as streams."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Self

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import Field

from secagg.crypto.hashing import Bytes
from secagg.errors import VerificationError
from secagg.protocol.derivations import model_digest
from secagg.protocol.wire import KIB, Count, Digest, Name, Names, Record
from secagg.transports.flower import records

WAYBILL = "secagg.waybill"
SHORT_BYTES = 256 * KIB  # less costs less inside the message than in a request of its own

_ALIGNMENT = 64  # as in a .npy file
_MOST_BYTES = 2**36


class Stream(Record):
    """Bytes that are named by a digest which a signed statement gives, or commits to."""

    name: Digest
    size: Annotated[int, Field(gt=0, le=_MOST_BYTES)]
    inside: bytes = b""  # all of them, if they are few


class _Placed(Record):
    dtype: str
    shape: tuple[int, ...]
    stype: str
    start: Count
    size: Count


class StreamedRecord(Stream):
    """An ArrayRecord. Its name is the digest of its tensors, which lie in the order of theirs."""

    arrays: dict[str, _Placed]

    @classmethod
    def of(cls, record: ArrayRecord, name: bytes | None = None) -> Self:
        starts, size = {}, 0
        for key in sorted(record):
            starts[key] = size
            size += len(record[key].data) + -len(record[key].data) % _ALIGNMENT
        arrays = {
            key: _Placed(
                dtype=each.dtype,
                shape=tuple(each.shape),
                stype=each.stype,
                start=starts[key],
                size=len(each.data),
            )
            for key, each in record.items()
        }
        return cls(name=name or name_of(record), size=size, arrays=arrays)

    @staticmethod
    def pieces(record: ArrayRecord) -> Iterator[Bytes]:
        for key in sorted(record):
            yield from (memoryview(record[key].data), bytes(-len(record[key].data) % _ALIGNMENT))

    def record(self, data: Bytes) -> ArrayRecord:
        """Return the record, whose arrays are views of `data`."""
        view = memoryview(data)
        return records.record_of(
            {
                key: records.lent_array(
                    Array(at.dtype, at.shape, at.stype, b""), view[at.start : at.start + at.size]
                )
                for key, at in self.arrays.items()
            }
        )


class Waybill(Record):
    """Nobody signs it. The protocol verifies all that it leads to."""

    bulk: Stream | None = None
    # In a request:
    records: dict[str, StreamedRecord] = {}
    seconds: float = 0.0  # for which the coordinator waits
    relays: Names = ()
    relayed: Count = 0
    # In a reply:
    via: Name | None = None

    def put_in(self, content: RecordDict) -> RecordDict:
        content[WAYBILL] = ConfigRecord({"waybill": self.pack()})
        return content

    @classmethod
    def take_from(cls, content: RecordDict) -> Self | None:
        if (record := content.pop(WAYBILL, None)) is None:
            return None
        packed = record.get("waybill") if isinstance(record, ConfigRecord) else None
        if not isinstance(packed, bytes):
            raise VerificationError("its waybill is malformed")
        return cls.unpack(packed)


def name_of(record: Mapping[str, Array]) -> bytes:
    return model_digest(records.views(record))
