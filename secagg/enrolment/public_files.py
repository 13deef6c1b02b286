"""The two files that travel between machines: a party's request, and an organisation's bulletin."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from secagg.crypto.signing import SigningKey, VerifyingKey, fingerprint
from secagg.errors import ConfigError
from secagg.identity.revocation import RevocationList
from secagg.identity.tokens import Role, Time
from secagg.protocol.plan import PLAN_LABEL, Weight, plan_digest
from secagg.protocol.wire import Digest, Name, is_unset
from secagg.storage.disk import write_public
from secagg.storage.party_folder import JsonFile, parse_plan, read_file
from secagg.validation import as_config_error

MAX_DAYS = 366
MAX_PLANS = 16  # that a bulletin signs, or proposes
MAX_CANCELLED = 64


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
    _signed_text: bytes = b""

    @property
    def signed_text(self) -> bytes:
        """The file that it was read from, to pass on."""
        return self._signed_text

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.key)

    def write_signed(self, key: SigningKey, path: Path) -> None:
        body = self.model_dump_json().encode()
        envelope = _Envelope(kind=self.KIND, body=body, signature=key.sign(self.KIND, body))
        write_public(path, envelope.text())

    @classmethod
    def read_signed(cls, path: Path) -> Self:
        return cls.parse_signed(path, read_file(path))

    @classmethod
    def parse_signed(cls, path: Path, text: bytes) -> Self:
        """Return the verified content of a file. `path` only names it in errors."""
        try:
            envelope = _Envelope.parse(path, text)
        except ConfigError as error:
            cause = f"{path} is a plan" if _is_a_plan(path, text) else error
            raise ConfigError(f"expected a {cls.KIND}, but {cause}") from None
        if envelope.kind != cls.KIND:
            raise ConfigError(f"{path} is a {envelope.kind}, not a {cls.KIND}")
        file = cls.parse(path, envelope.body)
        file._signed_text = text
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
    link: bytes  # PEM: a site's or a relay's public node key, or else a TLS certificate
    measurement: Annotated[str, Field(max_length=256)]
    certificate: bytes = Field(b"", exclude_if=is_unset)  # PEM: what a relay shows to sites


class Listing(JsonFile):
    """One member in its organisation's bulletin."""

    request: Request
    weight: Weight | None = None
    token: str | None = None  # once the organisation has signed a plan that names it


class SignedPlan(JsonFile):
    """A plan, an organisation's signature on it, and its members' tokens for it."""

    plan: bytes
    signature: bytes
    tokens: dict[Name, str] = {}


class Proposal(JsonFile):
    """A plan that an organisation asks the others to approve. Proposing is not approving."""

    name: Name
    plan: bytes
    made: Time


class Bulletin(_SelfSigned):
    """All that an organisation has to tell the others. `key` is its root."""

    KIND = "bulletin"

    format: Literal[1, 2] = 1  # type: ignore[assignment]  # 2 once it uses the last three fields
    days: Annotated[float, Field(gt=0, le=MAX_DAYS)]
    members: dict[Name, Listing]
    revocations: bytes
    issuer_certificate: bytes
    plan: bytes = b""  # the last that it signed
    plan_signature: bytes = b""
    earlier: list[SignedPlan] = Field([], max_length=MAX_PLANS - 1, exclude_if=is_unset)
    proposals: list[Proposal] = Field([], max_length=MAX_PLANS, exclude_if=is_unset)
    cancelled: list[Digest] = Field([], max_length=MAX_CANCELLED, exclude_if=is_unset)

    @property
    def revocation_list(self) -> RevocationList:
        return RevocationList.trusted(self.revocations)

    @property
    def version(self) -> int:
        return self.revocation_list.version

    @property
    def signed_plans(self) -> list[SignedPlan]:
        """Every plan that the organisation stands by, the oldest first."""
        tokens = {name: each.token for name, each in self.members.items() if each.token}
        last = SignedPlan(plan=self.plan, signature=self.plan_signature, tokens=tokens)
        return [*self.earlier, last] if self.plan else self.earlier

    def signed(self, text: bytes) -> SignedPlan | None:
        return next((each for each in self.signed_plans if each.plan == text), None)

    def keeps_revoked(self, earlier: "Bulletin") -> bool:
        return earlier.revocation_list.keys <= self.revocation_list.keys

    def has_cancelled(self, text: bytes) -> bool:
        return plan_digest(text) in self.cancelled

    def _verify_contents(self) -> None:
        root = VerifyingKey(self.key)
        RevocationList.verify(self.revocations, root, self.name)
        for each in self.signed_plans:
            root.verify(each.signature, PLAN_LABEL, each.plan)


def read_bulletins(paths: list[Path]) -> dict[str, Bulletin]:
    """Return the bulletins by organisation. Of several from one, the newest counts."""
    found: dict[str, Bulletin] = {}
    for path in paths:
        bulletin = Bulletin.read_signed(path)
        earlier = found.setdefault(bulletin.name, bulletin)
        if earlier.key != bulletin.key:
            raise ConfigError(f"{path}: two different roots call themselves {bulletin.name}")
        found[bulletin.name] = max(earlier, bulletin, key=lambda each: each.version)
    return found


def _is_a_plan(path: Path, text: bytes) -> bool:
    try:
        return bool(parse_plan(path, text))
    except ConfigError:
        return False
