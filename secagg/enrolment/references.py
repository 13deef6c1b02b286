"""An issuer's file of reference values: what evidence each member must show."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from secagg.errors import ConfigError, VerificationError
from secagg.identity.certificates import Certificate, read_certificates
from secagg.identity.endorsement import Endorsement, Makers
from secagg.identity.evidence import EVERYONE, Appraiser, SoftwareAppraiser
from secagg.identity.tokens import date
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
        makers = Makers(
            _certificates(folder, self.roots),
            _certificates(folder, self.emulator_roots),
            _certificates(folder, self.intermediates),
        )
        return TpmAppraiser(makers, pcrs, _certificates(folder, self.chips))


class _Vendor(StrictModel):
    kind: Literal["vendor"]
    profile: str
    keys: str | None = None
    roots: list[str] = []
    claims: dict[str, list[str | int | bool]] = {}
    issuer: str | None = None
    audience: str | None = None

    def appraiser(self, folder: Path) -> Appraiser:
        keys = None if self.keys is None else read_file(folder / self.keys)
        roots = _certificates(folder, self.roots)
        return VendorAppraiser(self.profile, keys, self.claims, self.issuer, self.audience, roots)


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


def explain_endorsement(
    path: Path, roots: Iterable[Path], intermediates: Iterable[Path]
) -> Iterator[str]:
    """Yield why an issuer would accept a TPM's certificate, line by line, or raise the cause."""
    offered = _certificates_in([path])
    makers = Makers(_certificates_in(roots), intermediates=_certificates_in(intermediates))
    try:
        endorsement = Endorsement.of(offered)
        _, chain = makers.vouch(endorsement, time.time())
    except VerificationError as error:
        raise VerificationError(f"{path} would be refused: {error}") from None
    yield f"key          {endorsement.kind.name}"
    for authority in chain[1:]:
        yield f"signed by    {authority.name}"
    yield f"valid until  {date(min(each.expires for each in chain))}"
    yield "an issuer with these roots would accept it, from the TPM that holds this key"


def _certificates_in(paths: Iterable[Path]) -> list[Certificate]:
    """Return the certificates in these files, each of which is in PEM or DER."""
    found = []
    for path in paths:
        try:
            found += read_certificates(read_file(path))
        except VerificationError as error:
            raise ConfigError(f"{path}: {error}") from None
    return found


def _certificates(folder: Path, names: Iterable[str]) -> list[Certificate]:
    return _certificates_in(folder / name for name in names)
