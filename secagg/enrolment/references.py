"""An issuer's file of reference values: what evidence each member must show."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cryptography import x509
from pydantic import Field

from secagg.errors import ConfigError, VerificationError
from secagg.identity.evidence import EVERYONE, Appraiser, SoftwareAppraiser
from secagg.identity.tpm_appraiser import TpmAppraiser
from secagg.identity.vendor import VendorAppraiser
from secagg.storage.party_folder import read_file, read_toml
from secagg.validation import StrictModel

_Pcr = Annotated[str, Field(pattern="^[0-9]{1,2}$")]
_Sha256 = Annotated[str, Field(pattern="^(0x)?[0-9a-fA-F]{64}$")]  # tpm2_pcrread prints 0x


class _Software(StrictModel):
    kind: Literal["software"]
    measurements: Annotated[list[str], Field(min_length=1)]

    def appraiser(self, folder: Path) -> Appraiser:
        return SoftwareAppraiser(self.measurements)


class _Tpm(StrictModel):
    kind: Literal["tpm"]
    roots: list[str] = []
    emulator_roots: list[str] = []
    intermediates: list[str] = []
    chips: list[str] = []
    pcrs: dict[_Pcr, list[_Sha256]]

    def appraiser(self, folder: Path) -> Appraiser:
        pcrs = {
            int(pcr): [bytes.fromhex(value.removeprefix("0x")) for value in values]
            for pcr, values in self.pcrs.items()
        }
        return TpmAppraiser(
            _certificates(folder, self.roots),
            _certificates(folder, self.emulator_roots),
            _certificates(folder, self.intermediates),
            pcrs,
            _certificates(folder, self.chips),
        )


class _Vendor(StrictModel):
    kind: Literal["vendor"]
    profile: str
    keys: str
    claims: dict[str, list[str | int | bool]] = {}
    issuer: str | None = None
    audience: str | None = None

    def appraiser(self, folder: Path) -> Appraiser:
        keys = read_file(folder / self.keys)
        return VendorAppraiser(self.profile, keys, self.claims, self.issuer, self.audience)


class _File(StrictModel):
    format: Literal[1] = 1
    # Peers stop counting on a token ten minutes before its end, and it is renewed halfway.
    token_minutes: Annotated[int, Field(ge=30, le=43_200)] = 480
    members: dict[str, Annotated[_Software | _Tpm | _Vendor, Field(discriminator="kind")]]


@dataclass(frozen=True)
class Reference:
    """The evidence that one member must show, and what checks it."""

    kind: str
    appraiser: Appraiser
    pcrs: list[int]


@dataclass(frozen=True)
class References:
    """An issuer's reference values for all members, and how long its tokens last."""

    lifetime: int
    members: dict[str, Reference]

    @classmethod
    def read(cls, path: Path) -> "References":
        file, members = read_toml(path, _File), {}
        for name, table in file.members.items():
            try:
                pcrs = sorted(map(int, table.pcrs)) if isinstance(table, _Tpm) else []
                members[name] = Reference(table.kind, table.appraiser(path.parent), pcrs)
            except ConfigError as error:
                raise ConfigError(f"{path}: members.{name}: {error}") from None
        return cls(60 * file.token_minutes, members)

    def of(self, name: str, kind: str) -> Reference:
        if (reference := self.members.get(name) or self.members.get(EVERYONE)) is None:
            raise VerificationError("the issuer has no reference values for it")
        if kind != reference.kind:
            raise VerificationError(f"the issuer takes only {reference.kind} evidence from it")
        return reference


def _certificates(folder: Path, names: Iterable[str]) -> list[x509.Certificate]:
    found = []
    for name in names:
        try:
            found += x509.load_pem_x509_certificates(read_file(folder / name))
        except ValueError:
            raise ConfigError(
                f"{name} holds no PEM certificate: convert it with `openssl x509 -inform der`"
            ) from None
    return found
