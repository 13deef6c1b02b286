"""How a request shows that it comes from a node: Flower's signed timestamp, in its headers."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import datetime

from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.date import now
from flwr.supercore.primitives.asymmetric import (
    bytes_to_public_key,
    public_key_to_bytes,
    sign_message,
    verify_signature,
)


def signed_headers(key: ec.EllipticCurvePrivateKey) -> dict[str, str]:
    stamp = now().isoformat()
    return {
        FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(public_key_to_bytes(key.public_key())).decode(),
        TIMESTAMP_HEADER: stamp,
        FLEET_HTTP_SIGNATURE_HEADER: b64encode(sign_message(key, stamp.encode())).decode(),
        "accept-encoding": "identity",  # since an answer is bounded as it arrives
    }


def is_signed(headers: Mapping[str, str], key: bytes) -> bool:
    """Flower checks this too, but only on its own routes, and once it has read the request."""
    try:
        signature = b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
        stamp = headers[TIMESTAMP_HEADER]
        age = (now() - datetime.fromisoformat(stamp)).total_seconds()
        fresh = -SYSTEM_TIME_TOLERANCE < age < TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE
        return fresh and verify_signature(bytes_to_public_key(key), stamp.encode(), signature)
    except (KeyError, ValueError, TypeError):
        return False
