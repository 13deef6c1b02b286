"""Reads the vectors, and derives as docs/protocol.md says, with none of secagg's code."""

import base64
import hashlib
import hmac
import json
from pathlib import Path

import numpy as np

ED25519_BYTES = 64  # the half of a signature that is the same every time


def _decoded(value):
    if value.keys() == {"hex"}:
        return bytes.fromhex(value["hex"])
    if value.keys() == {"base64"}:
        return base64.b64decode(value["base64"])
    if value.keys() == {"dtype", "shape", "data"}:
        return np.frombuffer(value["data"], value["dtype"]).reshape(value["shape"])
    return value


def load(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text(), object_hook=_decoded)


DERIVATIONS = load("derivations")


def compute(vector, parts, secret=None, tail=b""):
    pieces = [
        part if isinstance(part, bytes) else str(part).encode()
        for part in (f"secagg/1/{vector['label']}", *parts)
    ]
    framed = b"".join(len(piece).to_bytes(8) + piece for piece in pieces)
    if vector["function"] == "H":
        return hashlib.sha256(framed + tail).digest()
    if vector["function"] == "KDF":
        return hmac.digest(hmac.digest(bytes(32), secret, "sha256"), framed + b"\1", "sha256")
    return framed


def released(name, *parts, **more):
    """Return what the released derivation of that name gives for other parts."""
    return compute(DERIVATIONS[name], parts, **more)
