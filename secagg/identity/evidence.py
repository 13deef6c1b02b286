"""The evidence behind a token."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from secagg.crypto.hashing import digest

_CODE = (".py", ".pyc", ".so", ".pyd")


@dataclass(frozen=True)
class Evidence:
    kind: Literal["software"]
    measurement: str


@cache
def software_evidence() -> Evidence:
    """A hash of the installed library. It shows drift, not honesty: no hardware vouches for it."""
    return Evidence("software", hash_sources([Path(__file__).parent.parent]))


def hash_sources(places: Iterable[Path]) -> str:
    """Each is a module's file or a package's folder. Where it is installed does not count."""
    parts: list[str | bytes] = []
    for place in places:
        for path in sorted(place.rglob("*") if place.is_dir() else [place], key=Path.as_posix):
            if path.suffix in _CODE and "__pycache__" not in path.parts:
                parts += [path.relative_to(place).as_posix(), path.read_bytes()]
    return f"sha256:{digest('software', *parts).hex()}"
