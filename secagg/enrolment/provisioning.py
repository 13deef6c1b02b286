"""Setting up a whole federation on one machine."""

import os
from collections.abc import Sequence
from pathlib import Path

from secagg.enrolment.code_pins import import_strings
from secagg.enrolment.joining import accept, make_party
from secagg.enrolment.organisation import found_organisation, open_organisation
from secagg.enrolment.planning import FilterSettings, checked_path, draft_plan, plan_text
from secagg.errors import ConfigError
from secagg.protocol.plan import COORDINATOR, REFEREE, Plan
from secagg.storage import party_folder as files
from secagg.storage.disk import write_private


def provision(
    folder: str | os.PathLike[str],
    sites: int | Sequence[str] = 10,
    scheme: str = "mask",
    filter: FilterSettings = "auto",
    *,
    referee: bool = False,
    judge: str | None = None,
    weights: Sequence[float] | None = None,
    colluders: int = 1,
    min_sites: int | None = None,
    weight_key: str = "num-examples",
    max_scalars: int = 64,
    bits: int = 32,
) -> Path:
    """Write a signed plan and one folder for each party, and return `folder`.

    Calling it again with the same arguments renews the tokens and replaces no key. A plan that
    is there already keeps its judge.

    Args:
        folder: Where to write.
        sites: How many sites there are, or their names.
        scheme: How updates are hidden: "mask", "mk-ckks" or "ckks".
        filter: A rule's name or import string, "none", or a mapping like a config's [filter].
        referee: Whether a referee judges the sketches. "ckks" always has one.
        judge: With no referee: "sites", a jury that shows nobody a sketch, or "coordinator". By
            default it is the sites, if there are at least `3 * colluders + 2`, and five.
        weights: The weight that each site is known to have, usually its number of examples.
        colluders: How many sites may collude with the coordinator.
        min_sites: The fewest sites whose sum may be opened. By default `colluders + 2`.
        weight_key: The metric that holds a site's weight: the strategy's `weighted_by_key`.
        max_scalars: How many scalars a reply to `evaluate` or `query` may carry.
        bits: For each floating-point value: 32, or 16 with no filter.
    """
    plan = draft_plan(
        sites,
        scheme=scheme,
        filter=filter,
        colluders=colluders,
        min_sites=min_sites,
        referee=referee,
        judge=judge,
        weights=weights,
        weight_key=weight_key,
        max_scalars=max_scalars,
        bits=bits,
    )
    write_federation(checked_path("folder", folder), plan, any_judge=judge is None)
    return Path(folder)


def write_federation(federation: Path, wanted: Plan, *, any_judge: bool = False) -> None:
    """Do on one machine what separate organisations do with the commands."""
    earlier = _earlier_plan(federation / files.PLAN, wanted, any_judge)
    homes = {name: federation / "roots" / name for name in wanted.organisations}
    folders = {
        name: files.party_folder(federation, name) for name in (COORDINATOR, *wanted.members)
    }
    # Keys are written before the plan. So once it exists, a missing key was taken away.
    keys = [home / files.ROOT_KEY for home in homes.values()]
    keys += [folder / files.KEY for folder in folders.values()]
    if earlier and (missing := [path for path in keys if not path.exists()]):
        raise ConfigError(f"{missing[0]} is missing: put it back, or provision a new folder")
    roots, bulletins = {}, {}
    for name, folder in folders.items():
        found_organisation(homes[name], name)
        with open_organisation(homes[name]) as organisation:
            role = wanted.subject(name).role
            organisation.enrol(make_party(folder, role, name, organisation.bulletin)[0])
            roots[name] = organisation.bulletin.fingerprint
    plan = earlier or wanted.replace(roots=roots)
    write_private(federation / files.PLAN, plan_text(plan))
    for name, home in homes.items():
        with open_organisation(home) as organisation:
            organisation.sign(plan)
            bulletins[name] = organisation.bulletin
    for folder in folders.values():
        accept(folder, bulletins)
    for site in plan.sites if plan.opens_histograms else ():  # whoever provisions holds the data
        files.update_policy(folders[site], share_histograms=True)
    # Whoever provisions has chosen the rule, and holds the referee's keys.
    rule = import_strings(plan.filter.rule)
    if rule and plan.referee and not (folders[REFEREE] / files.POLICY).exists():
        files.update_policy(folders[REFEREE], code=rule)


def _earlier_plan(path: Path, wanted: Plan, any_judge: bool) -> Plan | None:
    if not path.exists():
        return None
    plan = files.parse_plan(path, files.read_file(path))
    wanted = wanted.replace(format=plan.format, federation=plan.federation, roots=plan.roots)
    wanted = wanted.replace(tagged=plan.tagged)
    wanted = wanted.replace(jury=plan.jury) if any_judge else wanted
    for field in Plan.model_fields:
        if getattr(plan, field) != getattr(wanted, field):
            argument = "judge" if field == "jury" else field
            raise ConfigError(
                f"{path.parent} already holds a plan with a different {argument!r}: "
                "provision a new folder"
            )
    return plan
