"""The evidence behind a token."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from secagg.crypto.hashing import digest


@dataclass(frozen=True)
class Evidence:
    kind: Literal["software"]
    measurement: str


@cache
def software_evidence() -> Evidence:
    """A hash of the installed library. It shows drift, not honesty: no hardware vouches for it."""
    package = Path(__file__).parent.parent
    files = sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py"))
    parts = (part for name in files for part in (name.encode(), (package / name).read_bytes()))
    return Evidence("software", f"sha256:{digest('software', *parts).hex()}")
