"""The two files that travel between machines: a party's request, and an organisation's bulletin."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from secagg.crypto.signing import SigningKey, VerifyingKey, fingerprint
from secagg.errors import ConfigError
from secagg.identity.revocation import RevocationList
from secagg.protocol.plan import PLAN_LABEL, Weight
from secagg.protocol.wire import Name
from secagg.storage.disk import write_public
from secagg.storage.party_folder import JsonFile, parse_plan, read_file
from secagg.validation import as_config_error

Role = Literal["site", "coordinator", "referee"]
MAX_DAYS = 366


class _Envelope(JsonFile):
    """The body is base64, so that no mail program or editor can alter the signed bytes."""

    kind: Literal["request", "bulletin"]
    body: bytes
    signature: bytes


class _SelfSigned(JsonFile):
    """Its signature shows only that it is whole. Whose key it holds is for the reader to judge."""

    KIND: ClassVar[Literal["request", "bulletin"]]

    name: Name
    key: bytes

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.key)

    def write_signed(self, key: SigningKey, path: Path) -> None:
        body = self.model_dump_json().encode()
        envelope = _Envelope(kind=self.KIND, body=body, signature=key.sign(self.KIND, body))
        write_public(path, envelope.text())

    @classmethod
    def read_signed(cls, path: Path) -> Self:
        try:
            envelope = _Envelope.read(path)
        except ConfigError as error:
            cause = f"{path} is a plan" if _is_a_plan(path) else error
            raise ConfigError(f"expected a {cls.KIND}, but {cause}") from None
        if envelope.kind != cls.KIND:
            raise ConfigError(f"{path} is a {envelope.kind}, not a {cls.KIND}")
        file = cls.parse(path, envelope.body)
        with as_config_error(f"{path} was changed after it was signed: "):
            VerifyingKey(file.key).verify(envelope.signature, cls.KIND, envelope.body)
            file._verify_contents()
        return file

    def _verify_contents(self) -> None:
        pass


class Request(_SelfSigned):
    """A party's public keys, for its organisation to vouch for."""

    KIND = "request"

    role: Role
    root: str  # the fingerprint of the organisation that it asks
    link: bytes  # PEM: a site's public node key, or else a TLS certificate
    measurement: Annotated[str, Field(max_length=256)]


class Listing(JsonFile):
    """One member in its organisation's bulletin."""

    request: Request
    weight: Weight | None = None
    token: str | None = None  # once the organisation has signed a plan that names it


class Bulletin(_SelfSigned):
    """All that an organisation has to tell the others. `key` is its root."""

    KIND = "bulletin"

    days: Annotated[float, Field(gt=0, le=MAX_DAYS)]
    members: dict[Name, Listing]
    revocations: bytes
    issuer_certificate: bytes
    plan: bytes = b""
    plan_signature: bytes = b""

    @property
    def revocation_list(self) -> RevocationList:
        return RevocationList.trusted(self.revocations)

    def _verify_contents(self) -> None:
        root = VerifyingKey(self.key)
        RevocationList.verify(self.revocations, root, self.name)
        if self.plan:
            root.verify(self.plan_signature, PLAN_LABEL, self.plan)


def read_bulletins(paths: list[Path]) -> dict[str, Bulletin]:
    """Return the bulletins by organisation. Of several from one, the newest counts."""
    found: dict[str, Bulletin] = {}
    for path in paths:
        bulletin = Bulletin.read_signed(path)
        earlier = found.setdefault(bulletin.name, bulletin)
        if earlier.key != bulletin.key:
            raise ConfigError(f"{path}: two different roots call themselves {bulletin.name}")
        found[bulletin.name] = max(earlier, bulletin, key=lambda b: b.revocation_list.version)
    return found


def _is_a_plan(path: Path) -> bool:
    try:
        return bool(parse_plan(path, read_file(path)))
    except ConfigError:
        return False
