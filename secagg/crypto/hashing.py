"""Hashing and key derivation, each under a label that keeps one use apart from all others."""

from collections.abc import Iterator

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

DIGEST_BYTES = 32
SEED_BYTES = 32

Bytes = bytes | bytearray | memoryview
Part = Bytes | str | int


def _pieces(label: str, parts: tuple[Part, ...]) -> Iterator[Bytes]:
    # Every part carries its length, so no two lists of parts give the same bytes.
    for part in (f"secagg/1/{label}", *parts):
        data = str(part).encode() if isinstance(part, (str, int)) else part
        yield len(data).to_bytes(8)
        yield data


def frame(label: str, *parts: Part) -> bytes:
    return b"".join(_pieces(label, parts))


def hasher(label: str, *parts: Part) -> hashes.Hash:
    """Return a SHA-256 that has taken in the label and the parts, ready for one last part."""
    state = hashes.Hash(hashes.SHA256())
    for piece in _pieces(label, parts):
        state.update(piece)
    return state


def digest(label: str, *parts: Part) -> bytes:
    return hasher(label, *parts).finalize()


def sha256(data: Bytes) -> bytes:
    """Return a hash with no label, to match the one that `sha256sum` or a TPM computes."""
    return hashes.Hash.hash(hashes.SHA256(), data)


def derive(secret: bytes, label: str, *parts: Part) -> bytes:
    return HKDF(hashes.SHA256(), SEED_BYTES, salt=None, info=frame(label, *parts)).derive(secret)
