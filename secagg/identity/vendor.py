"""Vendor evidence: the JWT in which an attestation service vouches for the holder's hardware."""

import hashlib
import json
import os
import re
import selectors
import signal
import subprocess
import time
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NoReturn

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwcrypto.common import JWException
from jwcrypto.jwk import JWK
from jwcrypto.jws import JWS
from pydantic import TypeAdapter, ValidationError

from secagg.errors import ConfigError, VerificationError, printable
from secagg.identity.evidence import (
    MAX_EVIDENCE_BYTES,
    MAX_MEASUREMENT,
    Appraiser,
    Attester,
    Evidence,
)
from secagg.identity.vendor_profiles import PROFILES, Profile, Rules, Shape, Value

NONCE_VARIABLE = "SECAGG_NONCE"
COMMAND_SECONDS = 60
CLOCK_SKEW = 60  # for `nbf` alone: a token is moments old, and the vendor's clock may be ahead

_MIN_RSA_BITS = 2048
_COMPACT = re.compile(r"[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
_BUNDLE = TypeAdapter(tuple[tuple[Literal["JWT"], str], dict[str, str]])
_KEY_SET = TypeAdapter(list[dict[str, Any]])


class VendorAppraiser(Appraiser):
    """Checks a vendor's token against pinned keys and reference values.

    `keys` is the text of a JWKS file. `claims` holds the reference values, by dotted path.
    """

    def __init__(
        self,
        profile: str,
        keys: bytes,
        claims: Mapping[str, Sequence[str | int | bool]],
        issuer: str | None = None,
        audience: str | None = None,
    ) -> None:
        if profile not in PROFILES:
            known = ", ".join(PROFILES)
            raise ConfigError(f"unknown vendor profile {printable(profile)}: use one of {known}")
        self._name = profile
        self._profile = PROFILES[profile]
        self._keys = _pinned_keys(keys, self._profile.algorithm)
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
            tokens = [evidence.strip().decode("ascii", "replace")]
        else:
            tokens = self._unbundle(evidence, self._profile.overall, binding, now)
        measurements = {self._measurement(self._open(token, binding, now)) for token in tokens}
        summary = f"{self._name} {','.join(sorted(measurements))}"
        return Evidence("vendor", printable(summary)[:MAX_MEASUREMENT])

    def _unbundle(self, evidence: bytes, rules: Rules, binding: bytes, now: float) -> list[str]:
        try:
            (_, token), devices = _BUNDLE.validate_json(evidence)
        except ValidationError:
            _refuse("is not a bundle of an overall token and one for each GPU")
        overall = self._open(token, binding, now)
        self._require(overall, rules, "does not report success")
        # Only the devices' tokens show debug mode, so none may be left out or swapped.
        digests = overall.get("submods")
        if not devices or not isinstance(digests, dict) or digests.keys() != devices.keys():
            _refuse("does not come with a token for each GPU that it lists, and no other")
        for name, device in devices.items():
            digest = hashlib.sha256(device.encode()).hexdigest()
            if digests[name] not in (["DIGEST", [tag, digest]] for tag in ("SHA-256", "SHA256")):
                _refuse(f"comes with a token for {printable(name)} that is not the one it lists")
        return list(devices.values())

    def _open(self, token: str, binding: bytes, now: float) -> dict[str, Any]:
        """Return the claims of a token that the vendor signed, lately, for this request."""
        claims = _parse_claims(self._verified_payload(token))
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

    def _verified_payload(self, token: str) -> bytes:
        if not _COMPACT.fullmatch(token):
            _refuse("is not a JWT")
        # The header chooses nothing: the algorithm is the profile's, and each pinned key is tried.
        algorithm = self._profile.algorithm
        for key in self._keys:
            signed = JWS()
            signed.allowed_algs = [algorithm]
            with suppress(JWException, ValueError, RecursionError):
                signed.deserialize(token, key, alg=algorithm)
                return bytes(signed.payload)
        _refuse(f"has no valid {algorithm} signature by a pinned key")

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


class VendorAttester(Attester):
    """Runs the operator's command, which asks the vendor for a token and prints it."""

    def __init__(self, command: Sequence[str]) -> None:
        if isinstance(command, str) or not command:
            raise ConfigError("the vendor command must be a list: a program and its arguments")
        self._command = list(command)

    def attest(self, binding: bytes, challenge: bytes) -> bytes:
        try:
            process = subprocess.Popen(
                self._command,
                env={**os.environ, NONCE_VARIABLE: binding.hex()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                start_new_session=True,  # so that a script's children can be ended with it
            )
        except (OSError, ValueError) as error:
            self._fail(f"cannot be started: {getattr(error, 'strerror', error)}")
        try:
            output = self._collect(process)
        except subprocess.TimeoutExpired:
            self._fail(f"did not finish within {COMMAND_SECONDS} seconds")
        finally:
            _end(process)
        if process.returncode != 0:
            self._fail(f"failed with status {process.returncode}")
        if not output.strip():
            self._fail("printed no token")
        return output

    def _collect(self, process: subprocess.Popen[bytes]) -> bytes:
        deadline = time.monotonic() + COMMAND_SECONDS
        output = b""
        with selectors.DefaultSelector() as selector:
            pipe = selector.register(process.stdout or -1, selectors.EVENT_READ).fd
            while selector.select(deadline - time.monotonic()):
                if not (chunk := os.read(pipe, MAX_EVIDENCE_BYTES)):
                    process.wait(deadline - time.monotonic())
                    return output
                output += chunk
                if len(output) > MAX_EVIDENCE_BYTES:
                    self._fail(f"printed more than {MAX_EVIDENCE_BYTES} bytes")
        raise subprocess.TimeoutExpired(self._command[0], COMMAND_SECONDS)

    def _fail(self, fault: str) -> NoReturn:
        # The arguments stay out of the text: they may hold the key to the vendor's API.
        raise ConfigError(f"the vendor command {printable(self._command[0])} {fault}") from None


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(OSError):  # a command that became root cannot be ended, or waited for
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if process.stdout:
        process.stdout.close()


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


def _pinned_keys(text: bytes, algorithm: str) -> list[JWK]:
    try:
        entries = _KEY_SET.validate_python(json.loads(text)["keys"])  # `loads` skips a BOM
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ConfigError('the vendor\'s keys are not a JWKS: {"keys": [...]}') from None
    if any(entry.get("kty") == "oct" for entry in entries):
        raise ConfigError("the vendor's keys include a symmetric key, which anyone could sign with")
    if any("d" in entry or "priv" in entry for entry in entries):
        raise ConfigError("the vendor's keys include a private key: pin only public keys")
    keys = [key for entry in entries if (key := _usable_key(entry, algorithm)) is not None]
    if not keys:
        kind = "on P-384" if algorithm == "ES384" else f"of at least {_MIN_RSA_BITS} bits"
        raise ConfigError(f"the vendor's keys include no {algorithm} signing key {kind}")
    return keys


def _usable_key(entry: dict[str, Any], algorithm: str) -> JWK | None:
    """A vendor's set also holds keys for other purposes, which are passed over."""
    if entry.get("alg", algorithm) != algorithm or entry.get("use", "sig") != "sig":
        return None
    try:
        if "n" in entry or "x" in entry:
            key = JWK(**entry).get_op_key("verify")
        else:  # the file itself is what is trusted, so the certificate only carries the key
            key = x509.load_der_x509_certificate(b64decode(entry["x5c"][0])).public_key()
    except (JWException, ValueError, LookupError, TypeError, UnsupportedAlgorithm):
        return None
    if algorithm == "ES384":
        fits = isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)
    else:
        fits = isinstance(key, rsa.RSAPublicKey) and key.key_size >= _MIN_RSA_BITS
    return JWK.from_pyca(key) if fits else None
