"""From a user's arguments to a plan, and from a plan to the parties' credentials."""

import os
import re
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import get_args

import numpy as np

from secagg.crypto.signing import SigningKey
from secagg.errors import ConfigError
from secagg.filters.catalogue import check_rule
from secagg.identity.evidence import software_evidence
from secagg.identity.issuer import Applicant
from secagg.identity.revocation import RevocationList
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE, RELAY, SITES, JudgeChoice, Plan, plan_digest
from secagg.protocol.schemes.traits import needs_referee
from secagg.protocol.wire import MAX_SITES, NAME
from secagg.validation import as_config_error

DAY = 86_400
TOKEN_DAYS = 30
TOKEN_LIFETIME = TOKEN_DAYS * DAY

FilterSettings = str | Mapping[str, object]  # a rule, or all that a config's [filter] table holds


def require_name(key: str, name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(NAME, name)):
        raise ConfigError(
            f"{key}: {name!r} is not a name: use up to 63 of a-z, 0-9, '.', '_' and '-'"
        )


def checked_path(key: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"{key}: must be a path")
    return Path(path)


def site_names(sites: int | Sequence[str]) -> list[str]:
    return _names("site", sites, 1)


def relay_names(relays: int | Sequence[str]) -> list[str]:
    return _names(RELAY, relays, 0)


def _names(role: str, given: int | Sequence[str], fewest: int) -> list[str]:
    """Return the names of the sites or of the relays, given those or how many there are."""
    if isinstance(given, int | np.integer) and fewest <= given <= MAX_SITES:
        return [f"{role}-{index}" for index in range(given)]
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise ConfigError(
            f"{role}s: must be a whole number from {fewest} to {MAX_SITES}, or a list of names"
        )
    for name in given:
        require_name(f"{role}s", name)
    if twice := [name for name, count in Counter(given).items() if count > 1]:
        raise ConfigError(f"{role}s: {twice[0]!r} is listed twice")
    return list(given)


def checked_weights(weights: Sequence[float], sites: int) -> list[float]:
    if isinstance(weights, Mapping | Set | str):  # which can be iterated, to give the wrong thing
        raise ConfigError("weights: must be a list of numbers, in the order of the sites")
    try:
        numbers = [float(weight) for weight in weights]
    except (TypeError, ValueError, OverflowError):
        raise ConfigError("weights: must be a list of numbers") from None
    if len(numbers) != sites:
        raise ConfigError(f"weights: there are {len(numbers)} for {sites} sites")
    return numbers


def draft_plan(
    sites: int | Sequence[str],
    *,
    scheme: str,
    filter: FilterSettings,
    colluders: int,
    min_sites: int | None,
    referee: bool = False,
    relays: int | Sequence[str] = 0,
    judge: str | None = None,
    weights: Sequence[float] | None = None,
    organisations: Mapping[str, str] | None = None,
    **more: object,
) -> Plan:
    """Return an unsigned plan for a user's arguments, or raise a ConfigError.

    A party that `organisations` does not list is an organisation of its own.
    """
    names = site_names(sites)
    if filter is None:
        raise ConfigError('filter: for no filter, give "none"')
    if callable(filter):
        raise ConfigError(
            'filter: a plan names a rule, so give its import string, "module:function"'
        )
    if not isinstance(colluders, int):
        raise ConfigError("colluders: must be a whole number")
    if judge not in (None, *get_args(JudgeChoice)):
        raise ConfigError('judge: must be "sites" or "coordinator"')
    if judge and (referee or needs_referee(scheme)):
        raise ConfigError("judge: a referee is the judge wherever there is one, as under CKKS")
    declared: Sequence[float | None] = [None] * len(names)
    if weights is not None:
        declared = checked_weights(weights, len(names))
    homes = organisations or {}
    fields = {
        "federation": secrets.token_hex(16),
        "coordinator": homes.get(COORDINATOR, COORDINATOR),
        "referee": homes.get(REFEREE, REFEREE) if referee or needs_referee(scheme) else None,
        "sites": {
            name: {"organisation": homes.get(name, name), "weight": weight}
            for name, weight in zip(names, declared, strict=True)
        },
        "relays": {name: homes.get(name, name) for name in relay_names(relays)},
        "jury": judge == SITES or None,
        "scheme": scheme,
        "tagged": needs_referee(scheme) or None,
        "filter": dict(filter) if isinstance(filter, Mapping) else {"rule": filter},
        "colluders": colluders,
        "min_sites": colluders + 2 if min_sites is None else min_sites,
    }
    with as_config_error():
        plan = Plan.model_validate({**fields, **more})
    check_rule(plan.filter.rule, plan.filter.options, len(names))
    if not plan.filtered:
        return plan.replace(jury=None)
    # A sketch of histograms gives them away, however many there are.
    wants_jury = plan.seats >= plan.steady_jurors or plan.opens_histograms
    if judge is None and not plan.referee and wants_jury:
        with as_config_error():
            plan = Plan.model_validate({**dict(plan), "jury": True})
    return plan.replace(format=2)


def plan_text(plan: Plan) -> bytes:
    return f"{plan.model_dump_json(indent=2)}\n".encode()


def party_token(plan: Plan, name: str, root: SigningKey, key: SigningKey, now: float) -> str:
    applicant = Applicant(plan.subject(name), key.public, plan.audience)
    return applicant.token(root, software_evidence(), now, TOKEN_LIFETIME)


def parties_in_memory(
    plan: Plan, now: float, roots: Mapping[str, SigningKey] | None = None
) -> dict[str, Party]:
    """Return everyone in the plan, with fresh keys and tokens that never reach a disk."""
    roots = roots or {organisation: SigningKey.generate() for organisation in plan.organisations}
    trusted = {organisation: root.public for organisation, root in roots.items()}
    lists = {
        organisation: RevocationList.issue(root, organisation, 1, now + TOKEN_LIFETIME, [])
        for organisation, root in roots.items()
    }
    signed = plan_digest(plan_text(plan))
    parties = {}
    for name in (COORDINATOR, *plan.members):
        key = SigningKey.generate()
        token = party_token(plan, name, roots[plan.subject(name).organisation], key, now)
        parties[name] = Party(name, key, token, plan, signed, trusted, lists)
    return parties
