"""A party's folder: the files in it, their formats, and how they become a Party."""

import codecs
import os
import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Literal, Self, TypeVar

import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationError

from secagg.crypto.signing import SigningKey, VerifyingKey
from secagg.errors import ConfigError, VerificationError
from secagg.identity.revocation import RevocationList
from secagg.protocol.party import Gatekeeper, Party
from secagg.protocol.plan import COORDINATOR, PLAN_LABEL, REFEREE, Plan, plan_digest
from secagg.protocol.policy import Policy
from secagg.protocol.revocations import Revocations
from secagg.protocol.store import Store
from secagg.storage.disk import DiskStore, write_private
from secagg.validation import as_config_error, explain, reading_file

KEY = "key.json"
ROOT_KEY = "root-key.json"
OWN_ROOT = "own-root.json"
TOKEN = "token.json"
PLAN = "plan.json"
SIGNATURES = "plan-signatures.json"
ROOTS = "roots.json"
REVOCATIONS = "revocations.json"
NODES = "nodes.json"
RELAYS = "relays.json"
POLICY = "policy.toml"
STATE = "state"

_MAX_FILE_BYTES = 2**26
_Model = TypeVar("_Model", bound=BaseModel)


class JsonFile(BaseModel):
    """The base of the versioned JSON files in a party's or a root's folder."""

    model_config = ConfigDict(extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    format: Literal[1] = 1

    def write(self, path: Path) -> None:
        write_private(path, self.text())

    def text(self) -> bytes:
        return f"{self.model_dump_json(indent=2)}\n".encode()

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path, read_file(path))

    @classmethod
    def parse(cls, path: Path, text: bytes) -> Self:
        with as_config_error(f"{path} is damaged: "):
            return cls.model_validate_json(text.removeprefix(codecs.BOM_UTF8))


class KeyFile(JsonFile):
    """A private signing key, and whose it is."""

    owner: str
    private_key: bytes

    @classmethod
    def load(cls, path: Path) -> tuple[str, SigningKey]:
        return _parse_key(path, read_file(path))

    @classmethod
    def settle(cls, path: Path, owner: str) -> SigningKey:
        """Return the key at `path`, which is made if there is none."""
        if not path.exists():
            cls(owner=owner, private_key=SigningKey.generate().raw).write(path)
        found, key = cls.load(path)
        if found != owner:
            raise ConfigError(f"{path} is the key of {found!r}: give {owner} a folder of its own")
        return key


@lru_cache(maxsize=16)  # a site reads its key for every message
def _parse_key(path: Path, text: bytes) -> tuple[str, SigningKey]:
    file = KeyFile.parse(path, text)
    with as_config_error(f"{path} is damaged: "):
        return file.owner, SigningKey(file.private_key)


class OwnRoot(JsonFile):
    """The root of the party's own organisation, where its trust begins."""

    organisation: str
    root: bytes


class ByName(JsonFile):
    """Organisations' roots, signatures or revocation lists; node keys; or relays' certificates."""

    entries: dict[str, bytes]

    @classmethod
    def find(cls, path: Path) -> dict[str, bytes]:
        return cls.read(path).entries if path.exists() else {}


def party_folder(federation: Path, name: str) -> Path:
    return federation / name if name in (COORDINATOR, REFEREE) else federation / "sites" / name


def site_folder(given: Path, index: object) -> Path:
    """Return a site's own folder, given that or all that `provision` wrote and its index."""
    if (given / KEY).exists():
        return given
    names = list(parse_plan(given / PLAN, read_file(given / PLAN)).sites)
    if not isinstance(index, int) or index not in range(len(names)):
        raise ConfigError(
            f"{given} has {len(names)} sites, and the partition-id here is {index!r}: "
            "provision a site for each node, or give SecureMod the site's own folder"
        )
    return party_folder(given, names[index])


def is_experiment(given: Path, site: Party) -> bool:
    """Whether one person holds all sites: whoever names the folder with every party's key does."""
    return site.policy.reproducible or not (given / KEY).exists()


def read_file(path: Path) -> bytes:
    with reading_file(path), path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > _MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than {_MAX_FILE_BYTES >> 20} MiB")
        return file.readall()


def read_party_key(folder: Path) -> tuple[str, SigningKey]:
    if not (folder / KEY).exists():
        if (folder / ROOT_KEY).exists():
            raise ConfigError(
                f"{folder} holds an organisation's root: give the folder of a site, a relay, the "
                "coordinator or the referee"
            )
        cause = (
            f"{folder} holds no party's key" if folder.is_dir() else f"there is no folder {folder}"
        )
        raise ConfigError(f"{cause}: give one that `secagg site init` or secagg.provision made")
    return KeyFile.load(folder / KEY)


@lru_cache(maxsize=4)  # a simulated site looks up its folder in the plan for every message
def parse_plan(path: Path, text: bytes) -> Plan:
    with as_config_error(f"{path} is not a plan that this release reads: "):
        return Plan.model_validate_json(text.removeprefix(codecs.BOM_UTF8))


def role_folder(folder: Path, role: str) -> Path:
    """Return the coordinator's or the referee's folder, given it or all that `provision` wrote."""
    return party_folder(folder, role) if party_folder(folder, role).is_dir() else folder


def open_role(folder: Path, role: str) -> tuple[Path, Party, DiskStore]:
    own = role_folder(folder, role)
    party, store = open_party(own)
    if party.name != role:
        raise ConfigError(f"{own} is the folder of {party.name}, not of the {role}")
    vouched_until(own, party, store)
    return own, party, store


def vouched_until(folder: Path, party: Party, store: Store) -> int:
    """Return when the party's credentials run out. Raises if its peers would refuse them now."""
    subject = party.plan.subject(party.name)
    try:
        identity = party.gate.verify_token(party.token, party.name, party.clock())
        if identity.key.raw != party.key.public.raw:
            raise VerificationError(f"its token is for another key than {KEY}")
        return Revocations(party, store).vouched_until(
            party.name, identity.key.raw, identity.expires
        )
    except VerificationError as error:
        remedy = (
            "`secagg token renew` asks its issuer for another"
            if party.policy.attestation
            else f"accept a new bulletin from {subject.organisation} (`secagg org renew`), "
            "name an issuer in its policy, or provision again"
        )
        raise ConfigError(f"{folder}: {error}; {remedy}") from None


def open_party(folder: Path) -> tuple[Party, DiskStore]:
    name, key = read_party_key(folder)
    if not (folder / PLAN).exists():
        raise ConfigError(f"{folder} has no {PLAN}: give it the bulletins with `secagg accept`")
    texts = [read_file(folder / file) for file in (PLAN, SIGNATURES, ROOTS, REVOCATIONS)]
    try:
        gate, lists = _verified_trust(*texts)
    except ConfigError as error:
        raise ConfigError(f"in {folder}, {error}") from None
    if name not in (COORDINATOR, *gate.plan.members):
        raise ConfigError(f"{folder / KEY} belongs to {name!r}, who is not in the plan")
    token = read_file(folder / TOKEN).decode(errors="replace")
    party = Party(
        name, key, token, gate.plan, gate.plan_digest, gate.roots, lists, read_policy(folder)
    )
    return party, DiskStore(folder / STATE)


def update_policy(folder: Path, **settings: object) -> None:
    """Change a policy's keys. Its comments are lost, so this is for folders that secagg runs."""
    policy = read_policy(folder).model_dump(exclude_defaults=True) | settings
    kept = {key: value for key, value in policy.items() if value is not None}
    write_private(folder / POLICY, tomli_w.dumps(kept).encode())


def read_policy(folder: Path) -> Policy:
    return read_toml(folder / POLICY, Policy) if (folder / POLICY).exists() else Policy()


def read_toml(path: Path, kind: type[_Model]) -> _Model:
    try:
        return kind.model_validate(tomllib.loads(read_file(path).decode("utf-8-sig")))
    except ValidationError as error:
        raise ConfigError(f"{path}: {explain(error, kind)}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"{path} is not UTF-8 TOML: {error}") from None


# A site opens its folder for every message, and the same bytes need verifying only once.
@lru_cache(maxsize=16)
def _verified_trust(
    text: bytes, signed: bytes, trusted: bytes, revoked: bytes
) -> tuple[Gatekeeper, dict[str, RevocationList]]:
    plan = parse_plan(Path(PLAN), text)
    signatures = ByName.parse(Path(SIGNATURES), signed).entries
    raw_roots = ByName.parse(Path(ROOTS), trusted).entries
    raw_lists = ByName.parse(Path(REVOCATIONS), revoked).entries
    if untrusted := [name for name in plan.organisations if name not in raw_roots]:
        raise ConfigError(f"{ROOTS} has no root for {untrusted[0]}, who is in the plan")
    roots, lists = {}, {}
    # Every trusted organisation must have signed, or one could write a plan without the others.
    for organisation, raw in raw_roots.items():
        try:
            root = roots[organisation] = VerifyingKey(raw)
            root.verify(signatures.get(organisation, b""), PLAN_LABEL, text)
        except VerificationError:
            raise ConfigError(
                f"{PLAN} is not signed by {organisation}: it was changed after signing, "
                "or belongs to another federation"
            ) from None
        with as_config_error(f"{REVOCATIONS} is damaged: "):
            signed_list = raw_lists.get(organisation, b"")
            lists[organisation] = RevocationList.verify(signed_list, root, organisation)
    return Gatekeeper(plan, plan_digest(text), roots), lists
