"""A party's folder: the files in it, their formats, and how they become a Party."""

import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from secagg.crypto.signing import SigningKey, VerifyingKey
from secagg.errors import ConfigError, VerificationError, describe
from secagg.federation.disk_store import DiskStore, write_private
from secagg.federation.planning import plan_digest
from secagg.identity.tokens import verify_token
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE, Plan
from secagg.protocol.policy import Policy

KEY = "key.json"
TOKEN = "token.json"
PLAN = "plan.json"
SIGNATURES = "plan-signatures.json"
ROOTS = "roots.json"
POLICY = "policy.toml"
STATE = "state"
PLAN_LABEL = "plan"


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1] = 1

    def write(self, path: Path) -> None:
        write_private(path, f"{self.model_dump_json(indent=2)}\n".encode())

    @classmethod
    def parse(cls, path: Path, text: bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise ConfigError(f"{path} is damaged: {describe(error)}") from None


class KeyFile(_File):
    owner: str
    private_key: bytes

    @classmethod
    def read(cls, path: Path) -> tuple[str, SigningKey]:
        file = cls.parse(path, read_file(path))
        try:
            return file.owner, SigningKey(file.private_key)
        except VerificationError as error:
            raise ConfigError(f"{path} is damaged: {error}") from None


class ByOrganisation(_File):
    """Each organisation's public root, or its signature on the plan."""

    organisations: dict[str, bytes]


def party_folder(federation: Path, name: str) -> Path:
    return federation / name if name in (COORDINATOR, REFEREE) else federation / "sites" / name


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def parse_plan(path: Path, text: bytes) -> Plan:
    try:
        return Plan.model_validate_json(text)
    except ValidationError as error:
        raise ConfigError(
            f"{path} is not a plan that this release reads: {describe(error)}"
        ) from None


def open_role(folder: Path, role: str) -> tuple[Path, Party, DiskStore]:
    """The coordinator or the referee, from its own folder or from all that `provision` wrote."""
    own = folder if (folder / KEY).exists() else party_folder(folder, role)
    party, store = open_party(own)
    if party.name != role:
        raise ConfigError(f"{own} is the folder of {party.name}, not of the {role}")
    subject = party.plan.subject(role)
    try:
        root = party.roots[subject.organisation]
        verify_token(party.token, root, subject, party.plan.audience, party.clock())
    except VerificationError as error:
        raise ConfigError(f"{own}: {error}; to renew it, provision again") from None
    return own, party, store


def open_party(folder: Path) -> tuple[Party, DiskStore]:
    if not (folder / KEY).exists():
        raise ConfigError(f"{folder} holds no party's key: make one with secagg.provision")
    name, key = KeyFile.read(folder / KEY)
    text = read_file(folder / PLAN)
    plan, roots = _verified_plan(
        folder, text, read_file(folder / SIGNATURES), read_file(folder / ROOTS)
    )
    if name not in (COORDINATOR, *plan.members):
        raise ConfigError(f"{folder / KEY} belongs to {name!r}, who is not in the plan")
    token = read_file(folder / TOKEN).decode(errors="replace")
    party = Party(name, key, token, plan, plan_digest(text), roots, _policy(folder / POLICY))
    return party, DiskStore(folder / STATE)


# A site opens its folder for every message, and the same bytes need verifying only once.
@lru_cache(maxsize=256)
def _verified_plan(
    folder: Path, text: bytes, signatures_text: bytes, roots_text: bytes
) -> tuple[Plan, dict[str, VerifyingKey]]:
    plan = parse_plan(folder / PLAN, text)
    signatures = ByOrganisation.parse(folder / SIGNATURES, signatures_text).organisations
    trusted = ByOrganisation.parse(folder / ROOTS, roots_text).organisations
    if untrusted := [name for name in plan.organisations if name not in trusted]:
        raise ConfigError(f"{folder / ROOTS} has no root for {untrusted[0]}, who is in the plan")
    roots = {}
    # Every trusted organisation must have signed, or one could write a plan without the others.
    for organisation, root in trusted.items():
        try:
            roots[organisation] = VerifyingKey(root)
            roots[organisation].verify(signatures.get(organisation, b""), PLAN_LABEL, text)
        except VerificationError:
            raise ConfigError(
                f"{folder / PLAN} is not signed by {organisation}: it was changed after signing, "
                "or belongs to another federation"
            ) from None
    return plan, roots


def _policy(path: Path) -> Policy:
    if not path.exists():
        return Policy()
    try:
        return Policy.model_validate(tomllib.loads(read_file(path).decode("utf-8-sig")))
    except ValidationError as error:
        raise ConfigError(f"{path}: {describe(error)}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not UTF-8 TOML: {error}") from None
