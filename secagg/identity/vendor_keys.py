"""The keys that may sign a vendor's token: pinned ones, and those that a pinned root certifies."""

import json
from base64 import b64decode
from collections.abc import Sequence
from typing import Annotated, Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwcrypto.common import JWException
from jwcrypto.jwk import JWK
from pydantic import Field, TypeAdapter

from secagg.errors import ConfigError, VerificationError
from secagg.identity.certificates import MAX_OFFERED, MIN_RSA_BITS, Certificate, chain_to_root

_KEY_SET = TypeAdapter(list[dict[str, Any]])
_CHAIN: TypeAdapter[list[str]] = TypeAdapter(
    Annotated[list[str], Field(min_length=1, max_length=MAX_OFFERED)]
)


def pinned_keys(text: bytes, algorithm: str) -> list[JWK]:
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
        kind = "on P-384" if algorithm == "ES384" else f"of at least {MIN_RSA_BITS} bits"
        raise ConfigError(f"the vendor's keys include no {algorithm} signing key {kind}")
    return keys


def certified_key(x5c: object, roots: Sequence[Certificate], algorithm: str, now: float) -> JWK:
    """Return the key of a stranger's chain, in RFC 7515's form, if it leads to one of `roots`."""
    try:
        leaf, *links = (Certificate.parse(b64decode(each)) for each in _CHAIN.validate_python(x5c))
    except ValueError:
        raise VerificationError(
            f"no chain of 1 to {MAX_OFFERED} certificates (x5c) came with its key"
        ) from None
    chain_to_root(leaf, links, roots, now)
    usage = leaf.extension(x509.KeyUsage)
    if leaf.is_authority or (usage is not None and not usage.digital_signature):
        raise VerificationError(f"{leaf.name} is not for a key that signs tokens")
    if (key := _fitting(leaf.key, algorithm)) is None:
        raise VerificationError(f"{leaf.name} is not for an {algorithm} key")
    return key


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
    return _fitting(key, algorithm)


def _fitting(key: object, algorithm: str) -> JWK | None:
    if algorithm == "ES384":
        fits = isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)
    else:
        fits = isinstance(key, rsa.RSAPublicKey) and key.key_size >= MIN_RSA_BITS
    return JWK.from_pyca(key) if fits else None
