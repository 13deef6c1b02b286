"""Records as bytes, and the one gate through which a stranger's bytes become a statement."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgpack
from pydantic import ConfigDict, Field, ValidationError

from secagg.crypto.hashing import DIGEST_BYTES, SEED_BYTES, Bytes, digest, sha256
from secagg.crypto.signing import SIGNATURE_BYTES, SigningKey, VerifyingKey
from secagg.errors import Damaged, SecAggError, VerificationError, describe
from secagg.protocol.store import Store
from secagg.validation import StrictModel

PROTOCOL = 2  # in version 1, nothing rides along and no terms are proposed
MAX_SITES = 1024
MAX_ITEMS = 16_384  # in any one list or map
MAX_MEMORY = 2**24  # entries in a filter's memory, which only its own judge ever reads
MAX_MACS = 64  # on one statement: all are shown to all, so their bytes grow with the square
RUN_BYTES = 24
KIB = 1024
NAME = r"^[a-z0-9][a-z0-9._-]{0,62}$"
_JOINT = "two statements"  # the label of a signature that covers both

Digest = Annotated[bytes, Field(min_length=DIGEST_BYTES, max_length=DIGEST_BYTES)]
Seed = Annotated[bytes, Field(min_length=SEED_BYTES, max_length=SEED_BYTES)]
Name = Annotated[str, Field(pattern=NAME)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
_Value = TypeVar("_Value")
BySite = Annotated[dict[Name, _Value], Field(max_length=MAX_SITES + 1)]  # and the referee
Names = Annotated[tuple[Name, ...], Field(max_length=MAX_SITES)]


def is_unset(value: object) -> bool:
    """Return whether to leave out a field that the first release lacks, so signed bytes stay."""
    return value is None or value in ([], (), b"")


class Record(StrictModel):
    """An immutable value with a checked, versioned MessagePack form."""

    # A field's alias is the name under which it is stored.
    model_config = ConfigDict(defer_build=True, serialize_by_alias=True, validate_by_name=True)
    latest_format: ClassVar[int] = 1  # it is written in this one, and read in any up to it
    max_items: ClassVar[int] = MAX_ITEMS

    def __repr_args__(self) -> tuple[()]:
        return ()  # a record may hold secrets

    def pack(self) -> bytes:
        packed: bytes = msgpack.packb((self.latest_format, self.model_dump()))
        return packed

    @classmethod
    def unpack(cls, data: Bytes) -> Self:
        try:
            version, fields = msgpack.unpackb(
                data, use_list=False, max_array_len=cls.max_items, max_map_len=cls.max_items
            )
        except (ValueError, TypeError, msgpack.UnpackException):
            raise VerificationError("it does not parse") from None
        if version not in range(1, cls.latest_format + 1):
            raise VerificationError(
                f"it is not in format {cls.latest_format}, which this release reads"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise VerificationError(f"it is malformed ({describe(error)})") from None

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def save(self, store: Store, key: str) -> None:
        store.put(key, self.pack())

    @classmethod
    def load(cls, store: Store, key: str) -> Self:
        return cls._read(key, stored(store, key))

    @classmethod
    def find(cls, store: Store, key: str) -> Self | None:
        return None if (value := store.get(key)) is None else cls._read(key, value)

    @classmethod
    def _read(cls, key: str, value: Bytes) -> Self:
        try:
            return cls.unpack(value)
        except VerificationError as error:
            raise Damaged(key, str(error)) from None


class CheckedRecord(Record):
    """A record whose stored form ends in a digest of the rest, since a changed key would parse."""

    check: bytes = Field(b"", exclude=True)  # earlier releases stored none

    def save(self, store: Store, key: str) -> None:
        fields = self.model_dump() | {"check": bytes(DIGEST_BYTES)}
        rest = msgpack.packb((self.latest_format, fields))[:-DIGEST_BYTES]
        store.put(key, rest + sha256(rest))

    @classmethod
    def unpack(cls, data: Bytes) -> Self:
        record = super().unpack(data)
        if record.check not in (b"", sha256(data[:-DIGEST_BYTES])):
            raise VerificationError("it does not match its digest")
        return record.replace(check=b"")


def stored(store: Store, key: str) -> Bytes:
    if (value := store.get(key)) is None:
        raise SecAggError(f"the stored value {key!r} is missing")
    return value


class Signed(Record):
    """A statement's exact bytes, with its sender's signature on them."""

    max_items: ClassVar[int] = 4

    body: bytes
    signature: Annotated[bytes, Field(min_length=SIGNATURE_BYTES, max_length=SIGNATURE_BYTES)]
    # If the signature covers a second statement too: this one's salt, and the other's salted hash.
    joint: tuple[Seed, Digest] | None = Field(None, exclude_if=is_unset)
    # One for each site that it will be shown to, which that site checks in place of the signature.
    macs: bytes = Field(b"", max_length=MAX_MACS * SEED_BYTES, exclude_if=is_unset)

    @property
    def digest(self) -> bytes:
        return digest("statement", self.body)

    def require_only(self, *, joint: bool, macs: bool) -> None:
        """The first release would refuse any request that enclosed either."""
        if (self.joint and not joint) or (self.macs and not macs):
            raise VerificationError("it has a joint signature or MACs where it may not")

    def has_mac(self, mac: bytes) -> bool:
        given = (self.macs[at : at + SEED_BYTES] for at in range(0, len(self.macs), SEED_BYTES))
        return any(secrets.compare_digest(each, mac) for each in given)

    def require_signed_by(self, key: VerifyingKey, label: str) -> None:
        if self.joint is None:
            key.verify(self.signature, label, self.body)
        else:
            salt, other = self.joint
            key.verify(self.signature, _JOINT, _both(salted(salt, label, self.body), other))


def salted(salt: bytes, label: str, body: bytes) -> bytes:
    """Return a statement's hash, which tells nothing of it to whoever lacks the salt."""
    return digest("salted statement", salt, label, body)


def _both(one: bytes, other: bytes) -> bytes:
    return b"".join(sorted((one, other)))


@dataclass(frozen=True)
class Scope:
    """The run and round that a statement belongs to. Enrolment is round 0."""

    run: bytes
    round: int = 0


class Statement(Record):
    """Something that a party says and signs. Only a signature or a peer's MAC makes it trusted."""

    run: Annotated[bytes, Field(min_length=RUN_BYTES, max_length=RUN_BYTES)]
    round: Count
    sender: Name

    may_be_joint: ClassVar[bool] = False
    may_have_macs: ClassVar[bool] = False

    @property
    def scope(self) -> Scope:
        return Scope(self.run, self.round)

    @property
    def digest(self) -> bytes:
        """For a party's own statements. A peer's goes by the bytes it signed: `Signed.digest`."""
        return digest("statement", self.pack())

    @classmethod
    def label(cls) -> str:
        """Return the label under which it is signed. A class that is renamed must keep its own."""
        return cls.__name__

    @classmethod
    def max_bytes(cls, sites: int) -> int:
        return 96 * KIB + 256 * sites

    @classmethod
    def max_packet_bytes(cls, sites: int) -> int:
        return cls.max_bytes(sites) + 4 * KIB  # with its signature

    @classmethod
    def said(cls, scope: Scope, sender: str, **fields: Any) -> Self:
        return cls(run=scope.run, round=scope.round, sender=sender, **fields)

    def sign(self, key: SigningKey) -> Signed:
        body = self.pack()
        return Signed(body=body, signature=key.sign(self.label(), body))

    def sign_with(self, other: "Statement", key: SigningKey) -> tuple[Signed, Signed]:
        """Sign two statements for the price of one. Each verifies alone, and hides the other."""
        body, salt = self.pack(), secrets.token_bytes(SEED_BYTES)
        its_body, its_salt = other.pack(), secrets.token_bytes(SEED_BYTES)
        own, its = salted(salt, self.label(), body), salted(its_salt, other.label(), its_body)
        signature = key.sign(_JOINT, _both(own, its))
        return (
            Signed(body=body, signature=signature, joint=(salt, its)),
            Signed(body=its_body, signature=signature, joint=(its_salt, own)),
        )

    @classmethod
    def peek(cls, signed: Signed, sites: int) -> Self:
        """Parse without verifying, for statements that carry the token that verifies them."""
        require_size(signed.body, cls.max_bytes(sites))
        return cls.unpack(signed.body)

    @classmethod
    def verify(
        cls, signed: Signed, key: VerifyingKey, sender: str, scope: Scope, sites: int
    ) -> Self:
        require_size(signed.body, cls.max_bytes(sites))
        signed.require_only(joint=cls.may_be_joint, macs=cls.may_have_macs)
        signed.require_signed_by(key, cls.label())
        return cls.from_authentic(signed, sender, scope, sites)

    @classmethod
    def from_authentic(cls, signed: Signed, sender: str, scope: Scope, sites: int) -> Self:
        """Parse and check bytes that a signature or a MAC has shown to be the sender's."""
        statement, fields = cls.peek(signed, sites), cls.model_fields
        # The first release would refuse any request that enclosed it, and blame the coordinator.
        for name in statement.model_fields_set:
            if (is_left_out := fields[name].exclude_if) and is_left_out(getattr(statement, name)):
                raise VerificationError(f"it gives {name} with no value")
        if statement.sender != sender:
            raise VerificationError(f"it is in the name of {statement.sender}")
        if statement.run != scope.run:
            raise VerificationError("it belongs to another run")
        if statement.round != scope.round:
            raise VerificationError(f"it is for round {statement.round}, not {scope.round}")
        return statement


AnyStatement = TypeVar("AnyStatement", bound=Statement)


def sign_both(
    first: Statement | Signed, rider: Statement | None, key: SigningKey, *, joint: bool = True
) -> tuple[Signed, bytes]:
    """Return a message and its packed passenger, if any. Where it can, one signature serves."""
    if rider and joint and isinstance(first, Statement):
        signed, passenger = first.sign_with(rider, key)
        return signed, passenger.pack()
    signed = first.sign(key) if isinstance(first, Statement) else first
    return signed, rider.sign(key).pack() if rider else b""


def require_size(data: Bytes, limit: int) -> None:
    if len(data) > limit:
        raise VerificationError(f"it has {len(data)} bytes, above the limit of {limit}")


@dataclass(frozen=True)
class Packet:
    """What travels. `step` and `round` are unsigned hints that say how to verify `message`.

    A `passenger` saves a neighbouring step's trip. It is that step's signed statement, which for
    `unmask` is under a lock. The last four fields tell the transport how `bulk` may travel.
    """

    step: str
    round: int
    message: bytes = field(repr=False)
    bulk: Bytes = field(default=b"", repr=False)
    passenger: bytes = field(default=b"", repr=False)
    protocol: int = PROTOCOL  # its sender's version; unsigned, as no promise rests on it
    room: int = 0  # in a request: the most bytes of bulk that the reply may have
    relays: tuple[str, ...] = ()  # in a request: those that its recipient may use
    relayed: int = 0  # in a request: how many of an upload's first bytes they may add up
    via: str = ""  # in a reply: the relay that has the upload, of which `bulk` is then the rest

    @property
    def size(self) -> int:
        return len(self.message) + len(self.bulk) + len(self.passenger)

    def alone(self) -> "Packet":
        """Return a reply as it would be with no passenger."""
        return replace(self, passenger=b"", bulk=b"", via="") if self.passenger else self

    def riding(self, step: str) -> "Packet":
        """Return its passenger, as the packet of that step."""
        return Packet(step, self.round, self.passenger, self.bulk, via=self.via)

    def signed(self, kind: type[Statement], sites: int) -> Signed:
        require_size(self.message, kind.max_packet_bytes(sites))
        return Signed.unpack(self.message)
