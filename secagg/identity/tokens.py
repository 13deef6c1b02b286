"""Identity tokens: a JWS with EAT claims, signed twice by an organisation's root."""

import json
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Literal, Self

from jwcrypto.common import JWException, base64url_decode
from jwcrypto.jwk import JWK
from jwcrypto.jws import JWS
from pydantic import Field, ValidationError

from secagg.crypto.signing import SigningKey, VerifyingKey
from secagg.errors import VerificationError, describe, printable
from secagg.identity.evidence import Evidence, Kind
from secagg.validation import StrictModel

MAX_TOKEN_BYTES = 16_384
PROFILE = "urn:secagg:token:1"

_ALGORITHMS = ("Ed25519", "ML-DSA-65")
_TEXT_PLAIN = 0  # the CoAP content format of a measurement
Role = Literal["site", "coordinator", "referee", "relay"]
Time = Annotated[int, Field(ge=0, lt=2**37)]


@dataclass(frozen=True)
class Subject:
    """Whom a token is for: a name in a role, under an organisation."""

    organisation: str
    role: Role
    name: str

    @property
    def issuer(self) -> str:
        return f"spiffe://{self.organisation}"

    @property
    def uri(self) -> str:
        return f"{self.issuer}/{self.role}/{self.name}"


@dataclass(frozen=True)
class Identity:
    """What a verified token says of its holder."""

    key: VerifyingKey
    expires: int
    evidence: Evidence


class _Ed25519Key(StrictModel):
    kty: Literal["OKP"]
    crv: Literal["Ed25519"]
    x: str


class _MlDsaKey(StrictModel):
    kty: Literal["AKP"]
    alg: Literal["ML-DSA-65"]
    pub: str


class _Confirmation(StrictModel):
    keys: tuple[_Ed25519Key, _MlDsaKey]


class Claims(StrictModel):
    """The signed content of a token."""

    iss: str
    sub: str
    aud: str
    iat: Time
    exp: Time
    eat_nonce: str
    eat_profile: Literal["urn:secagg:token:1"]
    measurements: tuple[tuple[Literal[0], str]]
    evidence: Kind
    cnf: _Confirmation

    @classmethod
    def parse(cls, payload: bytes) -> Self:
        try:
            return cls.model_validate_json(payload)
        except ValidationError as error:
            raise VerificationError(
                f"its token's claims are malformed: {describe(error)}"
            ) from None

    @classmethod
    def peek(cls, token: str) -> Self:
        """Return a token's claims without verifying them, and so only to show to a person."""
        try:
            return cls.parse(base64url_decode(_envelope(token).payload))
        except ValueError:
            raise VerificationError("its token's claims are not in base64") from None

    def key(self) -> VerifyingKey:
        ed25519, mldsa = self.cnf.keys
        try:
            return VerifyingKey(base64url_decode(ed25519.x) + base64url_decode(mldsa.pub))
        except ValueError:
            raise VerificationError("its token names a key that is not valid") from None


class _Signature(StrictModel):
    protected: str
    signature: str


class _Envelope(StrictModel):
    payload: str
    signatures: tuple[_Signature, _Signature]


def issue_token(
    root: SigningKey,
    subject: Subject,
    holder: VerifyingKey,
    audience: str,
    evidence: Evidence,
    *,
    now: float,
    lifetime: float,
) -> str:
    keys = [JWK.from_pyca(half).export_public(True) for half in (holder.ed25519, holder.mldsa)]
    claims = {
        "iss": subject.issuer,
        "sub": subject.uri,
        "aud": audience,
        "iat": int(now),
        "exp": int(now + lifetime),
        "eat_nonce": secrets.token_urlsafe(16),
        "eat_profile": PROFILE,
        "measurements": [[_TEXT_PLAIN, evidence.measurement]],
        "evidence": evidence.kind,
        "cnf": {"keys": [{k: v for k, v in key.items() if k != "kid"} for key in keys]},
    }
    token = JWS(json.dumps(claims).encode())
    for algorithm, half in zip(_ALGORITHMS, (root.ed25519, root.mldsa), strict=True):
        token.add_signature(JWK.from_pyca(half), protected={"alg": algorithm, "typ": "eat+jwt"})
    return str(token.serialize())


def verify_token(
    token: str, root: VerifyingKey, subject: Subject, audience: str, now: float
) -> Identity:
    """Return the token's holder. `root` is the verifier's own copy of its organisation's key."""
    claims = Claims.parse(_verified_payload(token, root.raw, subject.organisation))
    if (claims.iss, claims.sub) != (subject.issuer, subject.uri):
        raise VerificationError(f"its token names {printable(claims.sub)}, not {subject.uri}")
    if claims.aud != audience:
        raise VerificationError("its token is for another audience, not for this federation")
    require_current(claims.exp, now)
    return Identity(claims.key(), claims.exp, Evidence(claims.evidence, claims.measurements[0][1]))


def require_current(expires: int, now: float) -> None:
    if expires <= now:
        raise VerificationError(f"its token has expired (valid until {date(expires)})")


def _envelope(token: str) -> _Envelope:
    if len(token) > MAX_TOKEN_BYTES:
        raise VerificationError(f"its token is longer than {MAX_TOKEN_BYTES} bytes")
    try:
        return _Envelope.model_validate_json(token)
    except ValidationError:
        raise VerificationError(
            "its token is not a JWS with two signatures, Ed25519 and ML-DSA-65"
        ) from None


# Sites that share a process all verify the same tokens. A failure is never remembered.
@lru_cache(maxsize=256)
def _verified_payload(token: str, root_key: bytes, organisation: str) -> bytes:
    envelope, root = _envelope(token), VerifyingKey(root_key)
    # jwcrypto is content with any one good signature, so each is checked as a JWS of its own.
    halves = (root.ed25519, root.mldsa)
    for algorithm, half, signature in zip(_ALGORITHMS, halves, envelope.signatures, strict=True):
        single = JWS()
        single.allowed_algs = [algorithm]
        try:
            flattened = json.dumps({"payload": envelope.payload, **signature.model_dump()})
            single.deserialize(flattened, JWK.from_pyca(half), alg=algorithm)
        except (JWException, ValueError, RecursionError):
            raise VerificationError(
                f"its token has no valid {algorithm} signature by {organisation}'s root"
            ) from None
    return bytes(single.payload)


def date(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
