"""What a site or a relay can check before it starts. Each failure says how to put it right."""

import base64
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path

import httpx

from secagg.config.schema import Config
from secagg.enrolment import tls
from secagg.enrolment.code_pins import code_hash, import_strings, require_pinned, search_code_in
from secagg.enrolment.invitation import Link, coordinator_context
from secagg.enrolment.planning import DAY
from secagg.enrolment.succession import in_line
from secagg.enrolment.trust import held_plan
from secagg.errors import ConfigError, Declined, SecAggError
from secagg.identity.tokens import date
from secagg.protocol.distance import in_words
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE, RELAY, Plan, plan_digest
from secagg.protocol.revocations import Revocations
from secagg.protocol.site.machine import latest_progress
from secagg.services.board.client import unreachable
from secagg.services.board.following import sync
from secagg.services.control import PLAN_HEADER, PROBE_ROUTE
from secagg.services.state_check import require_whole_state
from secagg.storage.disk import DiskStore
from secagg.storage.party_folder import (
    NODES,
    POLICY,
    RELAYS,
    STATE,
    ByName,
    open_party,
    read_party_key,
    read_policy,
    vouched_until,
)
from secagg.training.catalogue import load_trainer
from secagg.transports.addresses import host_and_port
from secagg.transports.distances import why_beyond
from secagg.transports.streams.client import relay_at
from secagg.transports.streams.connection import StreamFailed

_SKEW_SECONDS = 5  # a SuperLink refuses a node whose clock is further ahead
_PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Check:
    """The result of one thing that `secagg site check` looks at."""

    name: str
    passed: bool
    finding: str


def open_site(folder: Path) -> tuple[Party, Config]:
    party, _ = open_party(folder)
    search_code_in(folder)
    if party.name not in party.plan.sites:
        raise _wrong_folder(folder, party, "site")
    return party, Config.of_party(party, folder)


def open_relay(folder: Path) -> Party:
    party, _ = open_party(folder)
    if party.name not in party.plan.relays:
        raise _wrong_folder(folder, party, RELAY)
    return party


def _wrong_folder(folder: Path, party: Party, wanted: str) -> ConfigError:
    role = party.plan.subject(party.name).role
    whose = f"the {role}" if role == party.name else f"a {role}"
    return ConfigError(f"{folder} is {whose}'s folder, not a {wanted}'s")


def site_checks(folder: Path, coordinator: str | None, relay: str | None = None) -> Iterator[Check]:
    yield from _node_checks(folder, coordinator, open_site, own_checks)
    if relay and held_plan(folder):
        yield _check("relay", partial(_relay, folder, relay))


def relay_checks(folder: Path, coordinator: str | None) -> Iterator[Check]:
    return _node_checks(folder, coordinator, open_relay, _own_relay_checks)


def _node_checks(
    folder: Path,
    coordinator: str | None,
    require_role: Callable[[Path], object],
    own: Callable[[Path], Iterator[Check]],
) -> Iterator[Check]:
    link = Link.find(folder)
    if not (coordinator := coordinator or (link.address if link else None)):
        raise ConfigError("--coordinator: give the coordinator's HOST:PORT")
    if link:
        yield (board := _check("board", partial(_board, folder)))
        if not board.passed or not held_plan(folder):
            return
    require_role(folder)
    yield from network_checks(folder, coordinator)
    yield from own(folder)


def plan_checks(folder: Path, plan: Plan) -> Iterator[Check]:
    """Whether a party could do its part under a plan that it does not follow yet."""
    name, key = read_party_key(folder)
    if not plan.organisation_of(name) or name in plan.relays:  # a relay runs no code of a plan
        return
    search_code_in(folder)
    party = Party(name, key, "", plan, b"", {}, {}, read_policy(folder))
    if name == REFEREE:
        yield _check("code", partial(_code, party, import_strings(plan.filter.rule)))
        return
    config = Config.of_party(party, folder)
    if name == COORDINATOR:
        yield _check("code", partial(_code, party, config.coordinator_imports))
    else:
        yield _check("policy", partial(_policy, folder, party))
        yield from _work_checks(party, config)


def own_checks(folder: Path) -> Iterator[Check]:
    party, config = open_site(folder)
    yield (state := _check("state", partial(require_whole_state, folder)))
    if state.passed:  # these two read it
        yield _check("token", partial(_token, folder))
        yield _check("policy", partial(_policy, folder, party))
    yield from _work_checks(party, config)


def _own_relay_checks(folder: Path) -> Iterator[Check]:
    yield _check("token", partial(_token, folder))
    yield _check("serving", partial(_serving, folder))


def _work_checks(party: Party, config: Config) -> Iterator[Check]:
    yield (code := _check("code", partial(_code, party, config.site_imports)))
    if code.passed:  # reading the data runs that code
        yield _check("data", partial(_data, party, config))


def network_checks(folder: Path, coordinator: str) -> Iterator[Check]:
    host_and_port("--coordinator", coordinator)
    party, _ = open_party(folder)
    headers = {tls.NODE_KEY_HEADER: base64.b64encode(tls.public_pem(folder)).decode()}
    try:
        with (
            httpx.Client(verify=coordinator_context(folder), timeout=_PATIENCE_SECONDS) as client,
            client.stream("GET", f"https://{coordinator}{PROBE_ROUTE}", headers=headers) as answer,
        ):
            now = time.time()
    except httpx.HTTPError as error:
        what = "certificate" if tls.BAD_CERTIFICATE in str(error) else "network"
        yield Check(what, False, unreachable(coordinator, str(error) or "no answer"))
        return
    yield Check("network", True, f"{coordinator} answers")
    yield Check("certificate", True, f"it is that of {party.plan.coordinator}'s coordinator")
    yield _check("clock", partial(_clock, answer.headers.get("date", ""), now))
    yield _check("admission", partial(_admission, folder, party, answer))
    is_limited = party.plan.max_km and party.name in party.plan.sites
    if is_limited and answer.headers.get(PLAN_HEADER) == party.plan_digest.hex():
        yield _check("distance", partial(_distance, folder, party, coordinator))


def _check(name: str, look: Callable[[], str]) -> Check:
    try:
        return Check(name, True, look())
    except SecAggError as error:
        return Check(name, False, str(error))


def _board(folder: Path) -> str:
    joined = ", ".join(sync(folder).bulletins)
    return f"it lists {joined}" + "; this party is in no job yet" * (not held_plan(folder))


def _token(folder: Path) -> str:
    party, store = open_party(folder)
    until = vouched_until(folder, party, store)
    days = (until - party.clock()) / DAY
    version = Revocations(party, store).about(party.name).version
    return f"valid until {date(until)}, for {days:.0f} more days (bulletin {version})"


def _relay(folder: Path, address: str) -> str:
    host_and_port("--relay", address)
    if not (certificates := ByName.find(folder / RELAYS)):
        raise ConfigError("the plan has no relay, or all are revoked: leave out --relay")
    try:
        if found := relay_at(address, certificates, _PATIENCE_SECONDS):
            return f"{address} answers, with the certificate of {found[0]}"
    except StreamFailed as error:
        raise ConfigError(
            f"cannot reach {address} ({error}): check that the relay is running, and that the "
            "firewalls at both ends allow this port"
        ) from None
    raise ConfigError(
        f"the certificate of {address} is not that of {' or '.join(certificates)}: check the "
        "address, and accept the latest bulletins"
    )


def _serving(folder: Path) -> str:
    tls.serving(folder / tls.CERTIFICATE, folder / tls.KEY)
    return f"it admits {', '.join(ByName.read(folder / NODES).entries) or 'no site'}"


def _policy(folder: Path, party: Party) -> str:
    policy, plan = party.policy, party.plan
    progress = latest_progress(DiskStore(folder / STATE))
    try:
        policy.require_allows(plan, party.name)
        policy.require_can_be_met(plan, party.name)
        policy.require_evidence_suffices(plan)
        policy.require_another_round(progress.begun if progress else 0)
    except Declined as error:
        raise ConfigError(f"{error}: change {folder / POLICY}, or ask for another plan") from None
    return "it allows the plan"


def _code(party: Party, imports: list[str]) -> str:
    require_pinned(imports, party.policy)
    return code_hash(imports)


def _data(party: Party, config: Config) -> str:
    key = "data" if config.data.split == "own" else "shared_data"
    try:
        trainer, site = load_trainer(config), list(party.plan.sites).index(party.name)
        trainer.rehearse(site)
        examples = trainer.weight(site)
    except ConfigError as error:
        raise ConfigError(str(error).replace("data.path:", f"{key} in {POLICY}:", 1)) from None
    declared = party.plan.sites[party.name].weight
    capped = declared is not None and party.plan.filtered and declared < examples
    if capped and party.plan.opens_histograms:
        raise ConfigError(
            f"it has {examples:,} rows to train on, and trees need a declared weight of at least "
            f"that, not {declared:,g}: declare more with --weight, and propose again"
        )
    found = f"{examples:,} examples" + (
        f", which count as the plan's {declared:,g}" if capped else ""
    )
    return "; ".join([found, *(f"warning: {each}" for each in trainer.data_warnings(site))])


def _clock(theirs: str, now: float) -> str:
    try:
        # The header drops the fraction of a second, and is itself up to a second old.
        skew = now - parsedate_to_datetime(theirs).timestamp() - 1
    except ValueError:
        raise ConfigError("the coordinator did not say the time: check the address") from None
    if abs(skew) >= _SKEW_SECONDS - 1:
        side = "ahead of" if skew > 0 else "behind"
        raise ConfigError(
            f"this clock is {abs(skew):.0f} s {side} the coordinator's: turn on NTP at both ends"
        )
    return "it agrees with the coordinator's"


def _distance(folder: Path, party: Party, coordinator: str) -> str:
    from secagg.services.responses import answer_burst  # which a referee's install cannot load

    try:
        least = answer_burst(folder, party, coordinator)
    except httpx.HTTPError:
        raise ConfigError("the coordinator did not time this site: check its token") from None
    if why := why_beyond(party.plan, least):
        raise ConfigError(f"it is {why}: find a shorter route, or ask for another plan")
    return in_words(least)


def _admission(folder: Path, party: Party, answer: httpx.Response) -> str:
    own = party.plan.subject(party.name)
    if not answer.is_success:
        raise ConfigError(
            f"the coordinator does not admit this {own.role}'s key: it is not in the current plan, "
            f"it was revoked, or the coordinator has yet to accept {own.organisation}'s latest "
            "bulletin"
        )
    if answer.headers.get(PLAN_HEADER) in (plan_digest(text).hex() for text in in_line(folder)):
        return (
            f"the coordinator knows this {own.role}, and has a plan that this {own.role} can take"
        )
    if answer.headers.get(PLAN_HEADER) != party.plan_digest.hex():
        raise ConfigError(
            "the coordinator has another plan: accept the latest bulletins at both ends"
        )
    return f"the coordinator knows this {own.role}, and has the same plan"
