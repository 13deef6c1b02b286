"""Vendor evidence: the JWT in which an attestation service vouches for the holder's hardware."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

from jwcrypto.common import JWException, base64url_decode
from jwcrypto.jwk import JWK
from jwcrypto.jws import JWS
from pydantic import TypeAdapter, ValidationError

from secagg.errors import ConfigError, VerificationError, printable
from secagg.identity.certificates import Certificate
from secagg.identity.evidence import (
    MAX_EVIDENCE_BYTES,
    MAX_MEASUREMENT,
    Appraiser,
    Evidence,
)
from secagg.identity.vendor_keys import certified_key, pinned_keys
from secagg.identity.vendor_profiles import PROFILES, Profile, Rules, Shape, Value

CLOCK_SKEW = 60  # for `nbf` alone: a token is moments old, and the vendor's clock may be ahead

_COMPACT = re.compile(r"[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
_Overall = tuple[Literal["JWT"], str]
_KeySet = dict[Literal["keys"], list[dict[str, Any]]]
# The holder may add the service's current keys, which count only if a pinned root certifies them.
_BUNDLE: TypeAdapter[tuple[Any, ...]] = TypeAdapter(
    tuple[_Overall, dict[str, str]] | tuple[_Overall, dict[str, str], _KeySet]
)
_HEADER = TypeAdapter(dict[str, Any])


class VendorAppraiser(Appraiser):
    """Checks a vendor's token against pinned keys and reference values.

    `keys` is the text of a JWKS file, and `roots` are authorities that certify the vendor's keys.
    `claims` holds the reference values, by dotted path.
    """

    def __init__(
        self,
        profile: str,
        keys: bytes | None,
        claims: Mapping[str, Sequence[str | int | bool]],
        issuer: str | None = None,
        audience: str | None = None,
        roots: Sequence[Certificate] = (),
    ) -> None:
        if profile not in PROFILES:
            known = ", ".join(PROFILES)
            raise ConfigError(f"unknown vendor profile {printable(profile)}: use one of {known}")
        self._name = profile
        self._profile = PROFILES[profile]
        if keys is None and not roots:
            raise ConfigError("vendor evidence needs keys, or roots that certify them")
        self._keys = [] if keys is None else pinned_keys(keys, self._profile.algorithm)
        self._roots = roots
        self._shape = _choose_shape(profile, self._profile, claims)
        self._references = {**self._shape.defaults, **_reference_values(claims)}
        issuer = self._profile.issuer if issuer is None else issuer
        if not issuer:
            raise ConfigError(f"the {profile} profile needs an issuer: the service's URL")
        self._issuer = issuer
        self._audience = audience

    def appraise(
        self, offer: bytes, evidence: bytes, binding: bytes, secret: bytes, now: float
    ) -> Evidence:
        if len(evidence) > MAX_EVIDENCE_BYTES:
            _refuse(f"is longer than {MAX_EVIDENCE_BYTES} bytes")
        if self._profile.overall is None:
            opened = [self._open(evidence.strip().decode("ascii", "replace"), [], binding, now)]
        else:
            opened = self._unbundle(evidence, self._profile.overall, binding, now)
        measurements = {self._measurement(claims) for claims in opened}
        summary = f"{self._name} {','.join(sorted(measurements))}"
        return Evidence("vendor", printable(summary)[:MAX_MEASUREMENT])

    def _unbundle(
        self, evidence: bytes, rules: Rules, binding: bytes, now: float
    ) -> list[dict[str, Any]]:
        """Return the claims about each device."""
        try:
            (_, token), devices, *key_set = _BUNDLE.validate_json(evidence)
        except ValidationError:
            _refuse("is not a bundle of an overall token and one for each GPU")
        offered = key_set[0].get("keys", []) if key_set else []
        overall = self._open(token, offered, binding, now)
        self._require(overall, rules, "does not report success")
        # Only the devices' tokens show debug mode, so none may be left out or swapped.
        digests = overall.get("submods")
        if not devices or not isinstance(digests, dict) or digests.keys() != devices.keys():
            _refuse("does not come with a token for each GPU that it lists, and no other")
        for name, device in devices.items():
            digest = hashlib.sha256(device.encode()).hexdigest()
            if digests[name] not in (["DIGEST", [tag, digest]] for tag in ("SHA-256", "SHA256")):
                _refuse(f"comes with a token for {printable(name)} that is not the one it lists")
        return [self._open(device, offered, binding, now) for device in devices.values()]

    def _open(
        self, token: str, offered: list[dict[str, Any]], binding: bytes, now: float
    ) -> dict[str, Any]:
        """Return the claims of a token that the vendor signed, lately, for this request."""
        claims = _parse_claims(self._verified_payload(token, offered, now))
        self._require_shape(claims)
        self._require(claims, {"iss": [self._issuer]}, "is from another issuer")
        audience = claims.get("aud")
        audiences = audience if isinstance(audience, list) else [audience]
        if self._audience is not None and self._audience not in audiences:
            _refuse("is for another audience")
        expires, starts = claims.get("exp"), claims.get("nbf", 0)
        if type(expires) is not int or type(starts) is not int:
            _refuse("does not give exp and nbf in whole seconds")
        if expires <= now:
            _refuse("has expired")
        if starts > now + CLOCK_SKEW:
            _refuse("is not valid yet")
        nonce = {self._shape.nonce: self._shape.spell(binding)}
        self._require(claims, nonce, "does not hold this request's nonce")
        return claims

    def _verified_payload(self, token: str, offered: list[dict[str, Any]], now: float) -> bytes:
        if not _COMPACT.fullmatch(token):
            _refuse("is not a JWT")
        try:
            header = _HEADER.validate_json(base64url_decode(token.partition(".")[0]))
        except ValueError:
            _refuse("is not a JWT")
        # The header chooses no algorithm, and no key that is not pinned or certified.
        algorithm = self._profile.algorithm
        fault = f"has no valid {algorithm} signature"
        if header.get("alg") != algorithm:
            _refuse(f"{fault}: its algorithm is {_show(header.get('alg'))}")
        for key in self._keys:
            if (payload := _signed_by(key, token, algorithm)) is not None:
                return payload
        if not self._roots:
            _refuse(f"{fault} by a pinned key")
        named = (entry for entry in offered if entry.get("kid") == header.get("kid"))
        try:
            key = certified_key(next(named, header).get("x5c"), self._roots, algorithm, now)
        except VerificationError as error:
            _refuse(f"{fault} by a key that a pinned root certifies: {error}")
        if (payload := _signed_by(key, token, algorithm)) is None:
            _refuse(f"{fault} by the key in its certificate")
        return payload

    def _require_shape(self, claims: dict[str, Any]) -> None:
        """Name what the token is, before a claim that it keeps elsewhere is called missing."""
        if _find(claims, self._shape.measurement) is not None:
            return
        for path, what in self._profile.unsupported.items():
            if _find(claims, path) is not None:
                _refuse(f"is {what}")
        for other in self._profile.shapes:
            if _find(claims, other.measurement) is not None:
                _refuse(
                    f"is for other hardware: it has {other.measurement}, and the reference "
                    f"values are for {self._shape.measurement}"
                )

    def _measurement(self, claims: dict[str, Any]) -> str:
        self._require(claims, self._shape.debug, "does not rule out debug mode")
        self._require(claims, self._shape.required, f"does not fit the {self._name} profile")
        self._require(claims, self._references, "does not match the reference values")
        measurement = _find(claims, self._shape.measurement)
        if not isinstance(measurement, str) or not measurement:
            _refuse(f"has no text in {self._shape.measurement}")
        return measurement

    def _require(self, claims: dict[str, Any], rules: Rules, fault: str) -> None:
        for path, allowed in rules.items():
            found = _find(claims, path)
            items = found if isinstance(found, list) and path in self._profile.lists else [found]
            # Types count, or 0 would pass for false and 1.0 for 1.
            if not any(type(a) is type(b) and a == b for a in items for b in allowed):
                _refuse(f"{fault}: {path} is {_show(found)}")


def _signed_by(key: JWK, token: str, algorithm: str) -> bytes | None:
    signed = JWS()
    signed.allowed_algs = [algorithm]
    try:
        signed.deserialize(token, key, alg=algorithm)
    except (JWException, ValueError, RecursionError):
        return None
    return bytes(signed.payload)


def _refuse(fault: str) -> NoReturn:
    raise VerificationError(f"its vendor token {fault}") from None


def _parse_claims(payload: bytes) -> dict[str, Any]:
    try:
        claims = json.loads(payload, parse_constant=int)  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        claims = None
    if not isinstance(claims, dict):
        _refuse("has claims that are not a JSON object")
    return claims


def _find(claims: object, path: str) -> object:
    for name in path.split("."):
        claims = claims.get(name) if isinstance(claims, dict) else None
    return claims


def _show(value: object) -> str:
    if isinstance(value, list | dict):
        return "a list without an allowed value" if isinstance(value, list) else "an object"
    return "missing" if value is None else json.dumps(value)[:MAX_MEASUREMENT]


def _choose_shape(name: str, profile: Profile, claims: Rules) -> Shape:
    shapes = [s for s in profile.shapes if s.measurement in claims or not profile.needs_reference]
    if len(shapes) != 1:
        paths = " or ".join(shape.measurement for shape in profile.shapes)
        raise ConfigError(f"the {name} profile needs reference values for one measurement: {paths}")
    return shapes[0]


def _reference_values(claims: Rules) -> Rules:
    for path, allowed in claims.items():
        listed = isinstance(allowed, Sequence) and not isinstance(allowed, str | bytes)
        if not listed or not allowed or not all(isinstance(value, Value) for value in allowed):
            raise ConfigError(
                f"the claim {printable(path)} needs a list of one or more allowed values,"
                " each a string, an integer or a boolean"
            )
    return {path: tuple(allowed) for path, allowed in claims.items()}
