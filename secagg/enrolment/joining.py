"""How a party comes to have a folder: it makes its keys, then accepts the organisations' word."""

import time
from collections.abc import Mapping
from pathlib import Path

from secagg.crypto.signing import SigningKey
from secagg.enrolment import succession, tls
from secagg.enrolment.bulletin_folder import BULLETINS, BulletinFolder
from secagg.enrolment.jobs import jobs_in
from secagg.enrolment.planning import require_name
from secagg.enrolment.public_files import Bulletin, Request
from secagg.enrolment.trust import Trust, held_plan
from secagg.errors import ConfigError, VerificationError
from secagg.identity.evidence import software_evidence
from secagg.identity.revocation import RevocationList
from secagg.identity.tokens import Role
from secagg.protocol.plan import COORDINATOR, REFEREE, RELAY, plan_digest
from secagg.storage import party_folder as files
from secagg.storage.disk import folder_lock, write_private


def make_party(
    folder: Path, role: Role, name: str, organisation: Bulletin
) -> tuple[Request, SigningKey]:
    """Make whichever keys the folder lacks, and pin the root of the party's own organisation."""
    require_name("--name", name)
    is_node = role in ("site", RELAY)
    if is_node and name in (COORDINATOR, REFEREE):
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
    link = tls.own_node_key(folder) if is_node else tls.own_certificate(folder, name)
    certificate = tls.own_certificate(folder, name) if role == RELAY else b""
    own_root.write(folder / files.OWN_ROOT)
    request = Request(
        name=name,
        key=key.public.raw,
        role=role,
        root=organisation.fingerprint,
        link=link,
        measurement=software_evidence().measurement,
        certificate=certificate,
    )
    return request, key


def take_credentials(folder: Path, token: str, revoked: RevocationList) -> None:
    """Store a verified token and revocation list from the party's issuer."""
    # Without the lock, a renewal could write over a revocation accepted at the same time.
    with folder_lock(folder):
        lists = files.ByName.find(folder / files.REVOCATIONS)
        if revoked.version > RevocationList.trusted(lists[revoked.organisation]).version:
            lists[revoked.organisation] = revoked.signed
            files.ByName(entries=lists).write(folder / files.REVOCATIONS)
        write_private(folder / files.TOKEN, token.encode())


def accept(
    folder: Path, bulletins: Mapping[str, Bulletin], *, in_run: bool = False, now: bool = False
) -> str | None:
    """Take renewals and revocations, and the plan that the party's organisation signed last.

    Nothing is written unless every bulletin is good. With `in_run`, a new plan is put by for the
    next run, unless it is wanted `now`. Returns a note if the folder does not follow that plan yet.
    """
    files.read_party_key(folder)
    own, copies = files.OwnRoot.read(folder / files.OWN_ROOT), BulletinFolder(folder)
    home = bulletins.get(own.organisation)
    if home and home.key != own.root:
        raise ConfigError(
            f"that bulletin of {own.organisation} has another root than this folder was made with"
        )
    with folder_lock(folder):
        held = held_plan(folder)
        wanted = (home.plan if home else b"") or held
        if home and any(home.plan == job.text for job in jobs_in(copies.all())):
            wanted = held  # a job waits for its turn, and the service passes the bulletin on
        elif home and home.has_cancelled(held) and not now:
            # Cancelling leaves an earlier plan as the last, which is no reason to go back to it.
            wanted = held if succession.why_closed(folder, plan_digest(wanted)) else wanted
        elif not wanted and not (folder / BULLETINS).exists():
            raise ConfigError(
                f"this folder needs a plan: accept the bulletin that `secagg plan sign` writes at "
                f"{own.organisation}, along with the others"
            )
        _require_good(folder, bulletins, [held, wanted, succession.next_plan(folder)])
        known = {**copies.all(), **bulletins}
        trust, following, note = _choose(folder, held, wanted, known, in_run and not now)
        cancelled = bool(home and trust and home.has_cancelled(trust.text))
        if home and trust and not cancelled and not following:
            trust.require_token()
        if following or (folder / BULLETINS).exists():
            for bulletin in bulletins.values():
                copies.keep(bulletin)
        if following:
            write_private(folder / succession.NEXT_PLAN, following.text)
        succession.note_cancelled(folder, known)
        if trust and trust.is_held:
            trust.write()
        elif trust:
            succession.move_to(trust)
    return note


def _choose(
    folder: Path, held: bytes, wanted: bytes, bulletins: Mapping[str, Bulletin], in_run: bool
) -> tuple[Trust | None, Trust | None, str | None]:
    """Return the plan to follow now, the one to follow from the next run, and a note on that."""
    if wanted == held:
        return Trust.gather(folder, held, bulletins) if held else None, None, None
    name = f"plan {files.parse_plan(folder / files.PLAN, wanted).federation}"
    try:
        new = Trust.gather(folder, wanted, bulletins)
    except ConfigError as error:
        old = Trust.gather(folder, held, bulletins) if held else None
        if old is None or old.token is None:
            raise
        return old, None, f"it cannot take {name} yet: {error}"
    new.require_token()
    if not (held and in_run):
        return new, None, None
    old = Trust.gather(folder, held, bulletins)
    # It could not go on with no token, nor hear of the next run from another coordinator.
    if old.token is None or old.plan.coordinator != new.plan.coordinator:
        return new, None, None
    note = f"a run is under way, so it takes {name} when the next begins; --now takes it at once"
    return old, new, note


def _require_good(folder: Path, bulletins: Mapping[str, Bulletin], texts: list[bytes]) -> None:
    """Each bulletin must be current, and come from a root that one of the plans names."""
    plans = [files.parse_plan(folder / files.PLAN, text) for text in texts if text]
    roots, lists = (files.ByName.find(folder / file) for file in (files.ROOTS, files.REVOCATIONS))
    own = files.OwnRoot.read(folder / files.OWN_ROOT).organisation
    for organisation, bulletin in bulletins.items():
        named = {plan.roots[organisation] for plan in plans if organisation in plan.roots}
        if not named and organisation != own:
            raise ConfigError(f"{organisation} is not in the plan: leave its bulletin out")
        if named and bulletin.fingerprint not in named:
            raise ConfigError(
                f"{organisation}'s bulletin has another root than the one that the plan names"
            )
        _require_fresh(
            bulletin, lists.get(organisation) if roots.get(organisation) == bulletin.key else None
        )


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
