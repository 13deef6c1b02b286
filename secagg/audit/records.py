"""The records of the audit log, and how each becomes one signed line of JSON."""

import base64
import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, BinaryIO, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from secagg.crypto.hashing import digest
from secagg.crypto.signing import SigningKey, VerifyingKey
from secagg.errors import VerificationError, describe
from secagg.identity.tokens import Time
from secagg.protocol.wire import BySite, Count, Name, Names

AUDIT_LOG = "audit.jsonl"
MAX_LINE_BYTES = 2**28  # a roster of 1,024 sites, with the longest revocation lists
MAX_TEXT = 4096

_LABEL = "audit record"
_START, _MIDDLE, _END = b'{"record":', b',"signature":"', b'"}'
_SIGNATURE = re.compile(rb"[A-Za-z0-9_-]{4497}[AQgw]==")  # in its one spelling

Hex = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Text = Annotated[str, Field(max_length=MAX_TEXT)]


class Json(BaseModel):
    """Bytes are in base64. A signed statement is in the form in which it travelled."""

    model_config = ConfigDict(
        strict=True, frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64"
    )


class _Record(Json):
    format: Literal[1] = 1
    previous: Hex  # the digest of the record before, or zeros
    time: Time


class OpeningRecord(_Record):
    """The first record: the signed plan, and the coordinator's token."""

    kind: Literal["opening"] = "opening"
    run: Annotated[str, Field(pattern="^[0-9a-f]{48}$")]
    plan: str
    roots: dict[Name, bytes]
    signatures: dict[Name, bytes]
    token: str  # the coordinator's, whose key signs every record


class RosterRecord(_Record):
    """The members of the run, from here on."""

    kind: Literal["roster"] = "roster"
    roster: bytes


class ModelRecord(_Record):
    """The digest of the model that the sites are given, from here on."""

    kind: Literal["model"] = "model"
    model: Hex


class DistancesRecord(_Record):
    """Each site's least round trip, from here on, on the coordinator's word."""

    kind: Literal["distances"] = "distances"
    microseconds: BySite[Count]


class RoundRecord(_Record):
    """One round of the protocol: how it ended, and the signed statements that show it."""

    kind: Literal["round"] = "round"
    round: Count
    label: Text
    model: Hex  # the one that the sites were given
    settings: Hex
    accepted: Names  # none if the round is void
    excluded: Annotated[dict[Text, Text], Field(max_length=4096)]
    failure: Text | None
    liars: BySite[Text]
    evidence: Hex | None  # of what the coordinator keeps against them
    train: bytes
    key: bytes | None  # the referee's, under CKKS
    announcements: BySite[bytes]
    verdict: bytes | None
    confirmations: BySite[bytes]
    opened: bytes | None  # the referee's, under CKKS


class ClosingRecord(_Record):
    """The last record: the final model, and the sites' signatures on that ending."""

    kind: Literal["closing"] = "closing"
    model: Hex
    sha256: Hex  # of model.safetensors
    leave: bytes
    acknowledgements: BySite[bytes]


AnyRecord = (
    OpeningRecord | RosterRecord | ModelRecord | DistancesRecord | RoundRecord | ClosingRecord
)
_RECORD: TypeAdapter[AnyRecord] = TypeAdapter(Annotated[AnyRecord, Field(discriminator="kind")])


@dataclass(frozen=True)
class Line:
    """The signature covers the record's exact bytes, which any JSON tool can still read."""

    body: bytes
    signature: bytes

    @classmethod
    def sign(cls, record: AnyRecord, key: SigningKey) -> Self:
        body = record.model_dump_json().encode()
        return cls(body, key.sign(_LABEL, body))

    @classmethod
    def split(cls, text: bytes) -> Self:
        front, _, signature = text.removesuffix(_END).rpartition(_MIDDLE)
        if not (
            text.endswith(_END) and front.startswith(_START) and _SIGNATURE.fullmatch(signature)
        ):
            raise VerificationError("it is not a signed record, or it is cut short")
        return cls(front.removeprefix(_START), base64.urlsafe_b64decode(signature))

    @property
    def text(self) -> bytes:
        return (
            _START + self.body + _MIDDLE + base64.urlsafe_b64encode(self.signature) + _END + b"\n"
        )

    @property
    def digest(self) -> bytes:
        return digest(_LABEL, self.body)

    def verify(self, key: VerifyingKey) -> None:
        key.verify(self.signature, _LABEL, self.body)

    def parse(self) -> AnyRecord:
        try:
            return _RECORD.validate_json(self.body)
        except ValidationError as error:
            raise VerificationError(f"it is malformed ({describe(error)})") from None


def numbered_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its number. One that is longer than any record comes in pieces."""
    for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
        if text := text.removeprefix(codecs.BOM_UTF8).strip():
            yield number, text
