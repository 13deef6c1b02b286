"""How a request shows that it comes from a node: Flower's signed timestamp, in its headers."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from secagg.enrolment.tls import NODE_KEY_HEADER

_STAMP, _SIGNATURE = "flwr-timestamp", "flwr-signature"
_YOUNGEST, _OLDEST = -5, 305  # the age of a stamp that Flower takes, in seconds
_ECDSA = ec.ECDSA(hashes.SHA256())


def now() -> datetime:
    return datetime.now(UTC)


def public_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def signed_headers(key: ec.EllipticCurvePrivateKey) -> dict[str, str]:
    stamp = now().isoformat()
    return {
        NODE_KEY_HEADER: b64encode(public_pem(key)).decode(),
        _STAMP: stamp,
        _SIGNATURE: b64encode(key.sign(stamp.encode(), _ECDSA)).decode(),
        "accept-encoding": "identity",  # or a short answer could unpack to any size
    }


def is_signed(headers: Mapping[str, str], key: bytes) -> bool:
    """Flower checks this too, but only on its own routes, and once it has read the request."""
    try:
        stamp, public = headers[_STAMP], serialization.load_pem_public_key(key)
        age = (now() - datetime.fromisoformat(stamp)).total_seconds()
        if not (_YOUNGEST < age < _OLDEST and isinstance(public, ec.EllipticCurvePublicKey)):
            return False
        public.verify(b64decode(headers[_SIGNATURE]), stamp.encode(), _ECDSA)
    except (KeyError, ValueError, TypeError, InvalidSignature):
        return False
    return True
