"""How a request for a stream shows who sent it: a signature by the sender's node key.

It names the server and the request, so that a relay cannot use a site's pass anywhere else.
"""

import time
from base64 import b64decode, b64encode
from collections.abc import Mapping

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from secagg.crypto.hashing import frame

PASS_HEADER = "secagg-stream-pass"
_LIFE_SECONDS = 305  # as for Flower's requests, so that one slow clock does not fail only here


def signed_bytes(server: str, sender: str, request: str, stamp: int) -> bytes:
    return frame("stream pass", server, sender, request, stamp)


def issue(key: ec.EllipticCurvePrivateKey, server: str, sender: str, request: str) -> str:
    stamp = int(time.time())
    signature = key.sign(signed_bytes(server, sender, request, stamp), ec.ECDSA(SHA256()))
    return f"{sender} {stamp} {b64encode(signature).decode()}"


def bearer(text: str, server: str, request: str, keys: Mapping[str, bytes]) -> str | None:
    """Return the party whose pass this is, if it is a fresh one for this very request."""
    try:
        sender, stamp, signature = text.split(" ")
        key = load_pem_public_key(keys[sender])
        if not isinstance(key, ec.EllipticCurvePublicKey):
            return None
        signed = signed_bytes(server, sender, request, int(stamp))
        key.verify(b64decode(signature), signed, ec.ECDSA(SHA256()))
        return sender if abs(int(time.time()) - int(stamp)) < _LIFE_SECONDS else None
    except (KeyError, ValueError, InvalidSignature):
        return None
