"""The evidence behind a token: the two roles of RFC 9334, and the plainest kind, `software`."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Protocol

from pydantic import Field

from secagg.crypto.hashing import digest
from secagg.errors import VerificationError, printable

_CODE = (".py", ".pyc", ".c", ".so", ".pyd")
_LIBRARY = Path(__file__).parent.parent
# They differ from one machine to the next, so in what machines compare their source stands in.
_BUILT_HERE = (_LIBRARY / "tensors/_kernels.abi3.so", _LIBRARY / "crypto/_field.abi3.so")


MAX_EVIDENCE_BYTES = 65_536  # also of an offer, and of a challenge
MAX_MEASUREMENT = 256

Kind = Literal["software", "tpm", "tpm-emulated", "vendor"]
EVERYONE = "*"
# By organisation. An emulator proves nothing about a machine, so it must be asked for by name.
Requirements = dict[str, Annotated[list[Kind], Field(min_length=1)]]
_UNLESS_SAID: list[Kind] = ["software", "tpm", "vendor"]


@dataclass(frozen=True)
class Evidence:
    """What an issuer concluded, and put in a token."""

    kind: Kind
    measurement: str


class Attester(Protocol):
    """The holder's side. It raises a ConfigError if its own machine cannot produce the evidence."""

    def offer(self) -> bytes:
        """Return what the appraiser must see before it sets a challenge: by default, nothing."""
        return b""

    def attest(self, binding: bytes, challenge: bytes) -> bytes:
        """Return evidence that holds `binding`, 32 bytes that cover the nonce and the keys."""


class Appraiser(Protocol):
    """The issuer's side. Whatever is wrong with a stranger's bytes, it raises VerificationError."""

    def challenge(self, offer: bytes, secret: bytes) -> bytes:
        """Return what the attester needs beside the nonce: by default, nothing.

        `secret` is 32 fresh bytes, which only the true attester can learn from the challenge.
        """
        return b""

    def appraise(
        self, offer: bytes, evidence: bytes, binding: bytes, secret: bytes, now: float
    ) -> Evidence: ...


def allowed_kinds(requirements: Requirements, organisation: str) -> list[Kind]:
    return requirements.get(organisation) or requirements.get(EVERYONE) or _UNLESS_SAID


def require_kind(
    evidence: Evidence, requirements: Requirements, organisation: str, whose: str
) -> None:
    if evidence.kind not in (allowed := allowed_kinds(requirements, organisation)):
        raise VerificationError(
            f"its token rests on {evidence.kind} evidence, and {whose} takes only "
            f"{' or '.join(allowed)} from {organisation}"
        )


@cache
def software_evidence() -> Evidence:
    """A hash of the installed library. It shows drift, not honesty: no hardware vouches for it."""
    return Evidence("software", hash_sources([_LIBRARY], without=_BUILT_HERE))


def hash_sources(places: Iterable[Path], without: Collection[Path] = ()) -> str:
    """Return the hash of modules' files or packages' folders, wherever they are installed."""
    parts: list[str | bytes] = []
    for place in places:
        for path in sorted(place.rglob("*") if place.is_dir() else [place], key=Path.as_posix):
            if path.suffix in _CODE and "__pycache__" not in path.parts and path not in without:
                parts += [path.relative_to(place).as_posix(), path.read_bytes()]
    return f"sha256:{digest('software', *parts).hex()}"


class SoftwareAttester(Attester):
    """Reports the hash of the installed library."""

    def attest(self, binding: bytes, challenge: bytes) -> bytes:
        return binding + software_evidence().measurement.encode()


@dataclass(frozen=True)
class SoftwareAppraiser(Appraiser):
    """Accepts a reported hash if it is one of the reference values."""

    measurements: Collection[str]

    def appraise(
        self, offer: bytes, evidence: bytes, binding: bytes, secret: bytes, now: float
    ) -> Evidence:
        if not evidence.startswith(binding):
            raise VerificationError("its evidence is for another nonce or key")
        measurement = evidence.removeprefix(binding).decode(errors="replace")
        if measurement not in self.measurements:
            raise VerificationError(
                f"its code has the hash {printable(measurement)}, which is not a reference value"
            )
        return Evidence("software", measurement)
