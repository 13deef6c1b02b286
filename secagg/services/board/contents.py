"""What the board's two ends agree on: routes, limits, the index and the pass."""

from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from secagg.crypto.hashing import digest
from secagg.enrolment.public_files import MAX_PLANS, Bulletin
from secagg.identity.revocation import Fingerprint
from secagg.protocol.wire import Name

BOARD_ROUTE = "/secagg/board"
ANCHOR_ROUTE = f"{BOARD_ROUTE}/anchor"
BULLETIN_ROUTE = f"{BOARD_ROUTE}/bulletins/{{name}}"
PASS_HEADER = "secagg-pass"
PASS_LABEL = "board pass"

MAX_ORGANISATIONS = 256
MAX_BULLETIN_BYTES = 2**22
MAX_INDEX_BYTES = 2**22
MAX_ANCHOR_BYTES = 2**16


class Edition(BaseModel):
    """Which bulletin of an organisation the board holds."""

    root: Fingerprint
    version: int
    digest: Fingerprint  # since a root that was restored can sign one version twice

    @classmethod
    def of(cls, bulletin: Bulletin) -> "Edition":
        hashed = digest("bulletin", bulletin.signed_text).hex()
        return cls(root=bulletin.fingerprint, version=bulletin.version, digest=hashed)

    def outdates(self, bulletin: Bulletin | None) -> bool:
        return not bulletin or bulletin.fingerprint != self.root or bulletin.version < self.version


class Progress(BaseModel):
    """The coordinator's word on a job that it has begun. No trust rests on it."""

    state: Literal["running", "stopped", "done", "cancelled"]
    note: Annotated[str, Field(max_length=1000)] = ""


class Index(BaseModel):
    """What is on the board."""

    bulletins: dict[Name, Edition] = Field(max_length=MAX_ORGANISATIONS)
    jobs: dict[str, Progress] = Field(max_length=MAX_ORGANISATIONS * MAX_PLANS)  # by key


class Pass(BaseModel):
    """Shows that a caller holds a key that is on the board, or else a current invitation."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    organisation: Name
    member: Name | None  # with none, the root has signed
    signature: bytes
    invitation: bytes = Field(repr=False)


class Board(Protocol):
    """The board, on this machine or on the coordinator's."""

    def index(self) -> Index: ...

    def fetch(self, name: str) -> Bulletin | None: ...

    def post(self, bulletin: Bulletin) -> None: ...
