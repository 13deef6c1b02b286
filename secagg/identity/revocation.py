"""An organisation's signed, versioned list of the keys that it no longer vouches for."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError

from secagg.crypto.signing import SIGNATURE_BYTES, SigningKey, VerifyingKey, fingerprint
from secagg.errors import VerificationError
from secagg.identity.tokens import Time, date
from secagg.validation import StrictModel

MAX_REVOKED = 400
MAX_LIST_BYTES = 32_768

_LABEL = "revocations"

Fingerprint = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Body(StrictModel):
    format: Literal[1] = 1
    organisation: str
    version: Annotated[int, Field(ge=0, lt=2**63)]
    expires: Time
    keys: Annotated[list[Fingerprint], Field(max_length=MAX_REVOKED)]


@dataclass(frozen=True)
class RevocationList:
    """The keys that an organisation has stopped vouching for, signed by its root."""

    organisation: str
    version: int
    expires: int
    keys: frozenset[str]
    signed: bytes = field(repr=False)  # the signature, then the JSON that it covers

    @classmethod
    def issue(
        cls, root: SigningKey, organisation: str, version: int, expires: float, keys: list[str]
    ) -> Self:
        fields = _Body(organisation=organisation, version=version, expires=int(expires), keys=keys)
        body = fields.model_dump_json().encode()
        return cls.trusted(root.sign(_LABEL, body) + body)

    @classmethod
    def verify(cls, signed: bytes, root: VerifyingKey, organisation: str) -> Self:
        try:
            if len(signed) > MAX_LIST_BYTES:
                raise VerificationError(f"it is longer than {MAX_LIST_BYTES} bytes")
            root.verify(signed[:SIGNATURE_BYTES], _LABEL, signed[SIGNATURE_BYTES:])
            verified = cls.trusted(signed)
            if verified.organisation != organisation:
                raise VerificationError("it is another organisation's")
        except VerificationError as error:
            raise VerificationError(f"{organisation}'s revocation list is bad: {error}") from None
        return verified

    @classmethod
    @lru_cache(maxsize=256)  # every request is checked against the lists
    def trusted(cls, signed: bytes) -> Self:
        """Parse a list without checking its signature, as for one verified before it was stored."""
        try:
            body = _Body.model_validate_json(signed[SIGNATURE_BYTES:])
        except ValidationError:
            raise VerificationError("it is malformed") from None
        return cls(body.organisation, body.version, body.expires, frozenset(body.keys), signed)

    def require_current(self, now: float) -> None:
        if self.expires <= now:
            raise VerificationError(
                f"{self.organisation}'s revocation list has expired "
                f"(valid until {date(self.expires)})"
            )

    def revokes(self, key: bytes) -> bool:
        return bool(self.keys) and fingerprint(key) in self.keys

    def require_not_revoked(self, key: bytes) -> None:
        if self.revokes(key):
            raise VerificationError(f"its key was revoked by {self.organisation}")
