"""The invitation, and what a party keeps of it: where the coordinator is, and how to know it.

An invitation only opens the coordinator's board. It vouches for no root and for no plan.
"""

import base64
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import Field

from secagg.crypto.hashing import digest
from secagg.enrolment import tls
from secagg.errors import ConfigError
from secagg.storage.party_folder import JsonFile

LINK = "coordinator.json"
SECRET_BYTES = 15
_PIN_BYTES = 20
_FORM = re.compile(r"secagg-([a-z2-7]{56})@(\S+)")


class Anchor(JsonFile):
    """How a client knows the server at the coordinator's address."""

    certificates: str  # PEM; if empty, the authorities that the client's system trusts
    by_name: bool  # whether those are authorities, and not the server's own certificate

    @property
    def pin(self) -> bytes:
        return digest("anchor", self.certificates, int(self.by_name))[:_PIN_BYTES]

    def place(self, address: str) -> bytes:
        """Return what a pass signs, so that it opens no other coordinator's board."""
        return digest("board", self.pin, address.lower())

    def context(self) -> ssl.SSLContext:
        return tls.trusting(self.certificates, by_name=self.by_name)


@dataclass(frozen=True)
class Invitation:
    """The coordinator's address, a pin of its anchor, and the secret that admits a newcomer."""

    address: str
    pin: bytes
    secret: bytes = field(repr=False)

    def text(self) -> str:
        return f"secagg-{base64.b32encode(self.pin + self.secret).decode().lower()}@{self.address}"

    @classmethod
    def parse(cls, text: str) -> Self:
        # Mail programs break long lines.
        if not (found := _FORM.fullmatch("".join(text.split()).lower())):
            raise ConfigError(
                "that is not a whole invitation, nor a file that holds one: it is secagg-, then "
                "56 letters and digits, then @HOST:PORT"
            )
        raw = base64.b32decode(found[1].upper())
        return cls(found[2], raw[:_PIN_BYTES], raw[_PIN_BYTES:])


class Link(JsonFile):
    """What a folder keeps of its invitation."""

    address: str
    anchor: Anchor
    secret: bytes = Field(repr=False)

    @classmethod
    def find(cls, folder: Path) -> "Link | None":
        return cls.read(folder / LINK) if (folder / LINK).exists() else None

    def is_from(self, invitation: Invitation) -> bool:
        return Invitation(self.address, self.anchor.pin, self.secret) == invitation


def coordinator_context(folder: Path) -> ssl.SSLContext:
    """Return how a site knows the coordinator: by an authority, or as its bulletin vouches."""
    link = Link.find(folder)
    return link.anchor.context() if link and link.anchor.by_name else tls.pinning(folder)
