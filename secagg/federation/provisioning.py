"""Setting up a whole federation on one machine."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from secagg.crypto.signing import SigningKey
from secagg.errors import ConfigError
from secagg.federation import folder as files
from secagg.federation import tls
from secagg.federation.disk_store import write_private
from secagg.federation.planning import FilterSettings, draft_plan, party_token, plan_text
from secagg.protocol.plan import COORDINATOR, REFEREE, Plan


def provision(
    folder: str | os.PathLike[str],
    sites: int | Sequence[str] = 10,
    scheme: str = "mask",
    filter: FilterSettings = "auto",
    *,
    referee: bool = False,
    weights: Sequence[float] | None = None,
    colluders: int = 1,
    min_sites: int | None = None,
    weight_key: str = "num-examples",
    max_scalars: int = 64,
) -> Path:
    """Write a signed plan and one folder for each party, and return `folder`.

    Calling it again with the same arguments renews the tokens and replaces no key.

    Args:
        folder: Where to write.
        sites: How many sites there are, or their names.
        scheme: How updates are hidden: "mask" or "ckks".
        filter: A rule's name or import string, "none", or a mapping like a config's [filter].
        referee: Whether a referee judges the sketches. CKKS always has one.
        weights: The weight that each site is known to have, usually its number of examples.
        colluders: How many sites may collude with the coordinator.
        min_sites: The fewest sites whose sum may be opened. By default `colluders + 2`.
        weight_key: The metric that holds a site's weight: the strategy's `weighted_by_key`.
        max_scalars: How many scalars a reply to `evaluate` or `query` may carry.
    """
    plan = draft_plan(
        sites,
        scheme=scheme,
        filter=filter,
        colluders=colluders,
        min_sites=min_sites,
        referee=referee,
        weights=weights,
        weight_key=weight_key,
        max_scalars=max_scalars,
    )
    try:
        write_federation(Path(folder), plan)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
    return Path(folder)


def write_federation(federation: Path, wanted: Plan) -> None:
    plan, text = _settle_plan(federation / files.PLAN, wanted)
    folders = {name: files.party_folder(federation, name) for name in (COORDINATOR, *plan.members)}
    root_files = {name: federation / "roots" / f"{name}.json" for name in plan.organisations}
    # Keys are written before any token. So once a token exists, a missing key was taken away.
    if any((folder / files.TOKEN).exists() for folder in folders.values()):
        for path in (*root_files.values(), *(folder / files.KEY for folder in folders.values())):
            if not path.exists():
                raise ConfigError(f"{path} is missing: put it back, or provision a new folder")
    roots = {name: _key(path, name) for name, path in root_files.items()}
    keys = {name: _key(folder / files.KEY, name) for name, folder in folders.items()}
    if plan.referee:
        tls.introduce(folders[COORDINATOR], folders[REFEREE])
    trusted = {name: root.public.raw for name, root in roots.items()}
    signatures = {name: root.sign(files.PLAN_LABEL, text) for name, root in roots.items()}
    for name, folder in folders.items():
        write_private(folder / files.PLAN, text)
        files.ByOrganisation(organisations=signatures).write(folder / files.SIGNATURES)
        files.ByOrganisation(organisations=trusted).write(folder / files.ROOTS)
        root = roots[plan.subject(name).organisation]
        token = party_token(plan, name, root, keys[name], time.time())
        write_private(folder / files.TOKEN, token.encode())


def _settle_plan(path: Path, wanted: Plan) -> tuple[Plan, bytes]:
    if not path.exists():
        write_private(path, plan_text(wanted))
    text = files.read_file(path)
    plan = files.parse_plan(path, text)
    wanted = wanted.replace(federation=plan.federation)
    for field in Plan.model_fields:
        if getattr(plan, field) != getattr(wanted, field):
            raise ConfigError(
                f"{path.parent} already holds a plan with a different {field!r}: "
                "provision a new folder"
            )
    return plan, text


def _key(path: Path, owner: str) -> SigningKey:
    if not path.exists():
        files.KeyFile(owner=owner, private_key=SigningKey.generate().raw).write(path)
    return files.KeyFile.read(path)[1]
