"""How a party comes to have a folder: it makes its keys, then accepts the organisations' word."""

import time
from collections.abc import Mapping
from pathlib import Path

from secagg.crypto.signing import SigningKey
from secagg.enrolment import tls
from secagg.enrolment.planning import require_name
from secagg.enrolment.public_files import Bulletin, Request, Role
from secagg.errors import ConfigError, VerificationError
from secagg.identity.evidence import software_evidence
from secagg.identity.revocation import RevocationList
from secagg.protocol.plan import COORDINATOR, REFEREE, Plan
from secagg.storage import party_folder as files
from secagg.storage.disk import folder_lock, write_private


def make_party(
    folder: Path, role: Role, name: str, organisation: Bulletin
) -> tuple[Request, SigningKey]:
    """Make whichever keys the folder lacks, and pin the root of the party's own organisation."""
    require_name("--name", name)
    if role == "site" and name in (COORDINATOR, REFEREE):
        raise ConfigError(f"--name: {name!r} is reserved")
    if (folder / files.ROOT_KEY).exists():
        raise ConfigError(f"{folder} holds an organisation's root: give the {role} its own folder")
    own_root = files.OwnRoot(organisation=organisation.name, root=organisation.key)
    if (folder / files.OWN_ROOT).exists():  # which is written last, so every key was there
        if files.OwnRoot.read(folder / files.OWN_ROOT) != own_root:
            raise ConfigError(f"{folder} already belongs to another root: use a new folder")
        if not (folder / files.KEY).exists():
            raise ConfigError(f"{folder / files.KEY} is missing: put it back, or use a new folder")
    key = files.KeyFile.settle(folder / files.KEY, name)
    link = tls.own_node_key(folder) if role == "site" else tls.own_certificate(folder, name)
    own_root.write(folder / files.OWN_ROOT)
    request = Request(
        name=name,
        key=key.public.raw,
        role=role,
        root=organisation.fingerprint,
        link=link,
        measurement=software_evidence().measurement,
    )
    return request, key


def accept(folder: Path, bulletins: Mapping[str, Bulletin]) -> None:
    """Trust runs from the party's own root to the plan that it signed, and on to the other roots.

    Nothing is written unless every bulletin is good.
    """
    name, key = files.read_party_key(folder)
    with folder_lock(folder):
        _accept(folder, name, key, bulletins)


def take_credentials(folder: Path, token: str, revoked: RevocationList) -> None:
    """Store a verified token and revocation list from the party's issuer."""
    # Without the lock, a renewal could write over a revocation accepted at the same time.
    with folder_lock(folder):
        lists = files.ByName.find(folder / files.REVOCATIONS)
        if revoked.version > RevocationList.trusted(lists[revoked.organisation]).version:
            lists[revoked.organisation] = revoked.signed
            files.ByName(entries=lists).write(folder / files.REVOCATIONS)
        write_private(folder / files.TOKEN, token.encode())


def _accept(folder: Path, name: str, key: SigningKey, bulletins: Mapping[str, Bulletin]) -> None:
    own = files.OwnRoot.read(folder / files.OWN_ROOT)
    held = files.read_file(folder / files.PLAN) if (folder / files.PLAN).exists() else b""
    text = _plan_text(own, bulletins.get(own.organisation), held)
    plan = files.parse_plan(folder / files.PLAN, text)
    if name not in (COORDINATOR, *plan.members):
        raise ConfigError(f"the plan that {own.organisation} signed does not name {name}")
    roots, lists, signatures, nodes = (
        files.ByName.find(folder / file)
        for file in (files.ROOTS, files.REVOCATIONS, files.SIGNATURES, files.NODES)
    )
    if text != held:
        signatures, nodes = {}, {}
    changed: dict[str, bytes] = {}
    for organisation, bulletin in bulletins.items():
        if organisation not in plan.roots:
            raise ConfigError(f"{organisation} is not in the plan: leave its bulletin out")
        if bulletin.fingerprint != plan.roots[organisation]:
            raise ConfigError(
                f"{organisation}'s bulletin has another root than the one that the plan names"
            )
        _require_fresh(
            bulletin, lists.get(organisation) if roots.get(organisation) == bulletin.key else None
        )
        roots[organisation], lists[organisation] = bulletin.key, bulletin.revocations
        # One that has since signed another plan can still revoke its members in this one.
        if bulletin.plan == text:
            signatures[organisation] = bulletin.plan_signature
        links = _links(plan, bulletin)
        nodes = {
            site: link
            for site, link in nodes.items()
            if plan.sites[site].organisation != organisation
        } | {site: link for site, link in links.items() if site in plan.sites}
        peer = REFEREE if name == COORDINATOR else COORDINATOR
        if plan.organisation_of(peer) == organisation:
            changed[tls.PEER] = links.get(peer, b"")  # empty while that peer is revoked
    if missing := [each for each in plan.organisations if each not in signatures]:
        raise ConfigError(
            f"the plan still needs the signature of {', '.join(missing)}: accept the bulletin "
            "that `secagg plan sign` writes there, along with the others"
        )
    if home := bulletins.get(own.organisation):
        listing = home.members.get(name)
        if listing is None or listing.token is None or listing.request.key != key.public.raw:
            raise ConfigError(
                f"{own.organisation}'s bulletin has no token for the key in {folder}: "
                "it was revoked, or its request was never enrolled"
            )
        changed[tls.ISSUER_CERTIFICATE] = home.issuer_certificate
        if text != held or not files.read_policy(folder).attestation:  # or it gets better ones
            changed[files.TOKEN] = listing.token.encode()
    for file, kept in {files.ROOTS: roots, files.REVOCATIONS: lists}.items():
        files.ByName(entries={each: kept[each] for each in plan.organisations}).write(folder / file)
    files.ByName(entries=signatures).write(folder / files.SIGNATURES)
    if name == COORDINATOR:
        files.ByName(entries=nodes).write(folder / files.NODES)
    # The plan goes last, so that running this again repairs whatever a crash left.
    for file, data in {**changed, files.PLAN: text}.items():
        write_private(folder / file, data)


def _plan_text(own: files.OwnRoot, home: Bulletin | None, held: bytes) -> bytes:
    if home and home.key != own.root:
        raise ConfigError(
            f"that bulletin of {own.organisation} has another root than this folder was made with"
        )
    if not (text := home.plan if home else held):
        raise ConfigError(
            f"this folder needs a plan: accept the bulletin that `secagg plan sign` writes at "
            f"{own.organisation}, along with the others"
        )
    return text


def _require_fresh(bulletin: Bulletin, held: bytes | None) -> None:
    offered = bulletin.revocation_list
    if held and offered.version < (version := RevocationList.trusted(held).version):
        raise ConfigError(
            f"{bulletin.name}'s bulletin is version {offered.version}, "
            f"older than version {version}, which this folder has"
        )
    try:
        offered.require_current(time.time())
    except VerificationError as error:
        raise ConfigError(f"{error}: ask it to run `secagg org renew`") from None


def _links(plan: Plan, bulletin: Bulletin) -> dict[str, bytes]:
    """An organisation speaks only for the names that the plan puts under it."""
    return {
        name: listing.request.link
        for name, listing in bulletin.members.items()
        if plan.organisation_of(name) == bulletin.name
    }
