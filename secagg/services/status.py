"""The state of a folder, for a person to read."""

from collections.abc import Iterator
from pathlib import Path

from secagg.enrolment.organisation import open_organisation
from secagg.enrolment.succession import next_plan, why_closed
from secagg.errors import ConfigError
from secagg.identity.tokens import date
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.revocations import Revocations
from secagg.protocol.site.machine import Site, latest_progress
from secagg.runs.results import Summary
from secagg.services import control
from secagg.services.board.following import has_board
from secagg.services.overview import LatestRun, open_settled, relay_states, site_states
from secagg.storage.audit_files import MODELS
from secagg.storage.disk import DiskStore
from secagg.storage.model_file import MODEL
from secagg.storage.party_folder import (
    PLAN,
    ROOT_KEY,
    parse_plan,
    read_party_key,
    vouched_until,
)


def status(folder: Path) -> Iterator[str]:
    if (folder / ROOT_KEY).exists():
        yield from _of_organisation(folder)
    elif not (folder / PLAN).exists():
        command = "job list" if has_board(folder) else "accept"
        yield f"{read_party_key(folder)[0]} has its keys, and no plan yet: see `secagg {command}`"
        yield from _live_page(folder)
    else:
        party, store = open_settled(folder)
        yield from _of_party(folder, party, store)
        if party.name == COORDINATOR:
            yield from _of_coordinator(folder, party, store)
        elif party.name != REFEREE:
            yield "running" if control.is_held(folder / control.SERVING) else "not running"
        if party.name in party.plan.sites:
            yield from _of_site(folder, party, store)


def _of_organisation(folder: Path) -> Iterator[str]:
    with open_organisation(folder) as organisation:
        bulletin, plans = organisation.bulletin, organisation.plans
    revoked = bulletin.revocation_list
    yield f"{bulletin.name}, root {bulletin.fingerprint}"
    yield f"bulletin {revoked.version}, valid until {date(revoked.expires)}"
    yield from [f"signed plan {plan.federation}" for plan in plans] or ["no plan signed yet"]
    for name, listing in bulletin.members.items():
        yield f"member {name}, key {listing.request.fingerprint}"
    for key in sorted(revoked.keys):
        yield f"revoked key {key}"


def _of_party(folder: Path, party: Party, store: DiskStore) -> Iterator[str]:
    organisation = party.plan.subject(party.name).organisation
    yield f"{party.name} of {organisation}, in plan {party.plan.federation}"
    if closed := why_closed(folder, party.plan_digest):
        yield f"that plan {closed}"
    if text := next_plan(folder):
        yield f"its next run is under plan {parse_plan(folder, text).federation}"
    try:
        yield f"vouched for until {date(vouched_until(folder, party, store))}"
    except ConfigError as error:
        yield f"NOT vouched for: {error}"
    lists = Revocations(party, store)
    for newest in map(lists.newest, party.plan.organisations):
        yield (
            f"  {newest.organisation}: bulletin {newest.version}, valid until "
            f"{date(newest.expires)}, {len(newest.keys)} revoked"
        )


def _of_site(folder: Path, party: Party, store: DiskStore) -> Iterator[str]:
    progress = latest_progress(store)
    yield f"has begun {progress.begun if progress else 0} rounds"
    if latest := max((folder / MODELS).glob(f"*/{MODEL}"), default=None):
        yield f"its latest model is in {latest.parent}"
    if notice := Site(party, store).notice():
        yield f"the coordinator says that it is {notice}"


def _of_coordinator(folder: Path, party: Party, store: DiskStore) -> Iterator[str]:
    if status := control.RunStatus.find(folder):
        run = LatestRun.of(folder, party, store, status, Summary.find(status.out))
        state = f"{run.state} ({run.failure})" if run.failure else run.state
        yield f"run in {status.out}: {state}, {run.done} of {status.rounds} rounds done"
        if run.step:
            yield f"  {run.step}"
    else:
        yield "no run yet"
    if not control.is_serving(folder):
        yield "the coordinator is not running"
        return
    yield from _live_page(folder)
    with control.coordinator_client(folder) as client:
        connections = control.connections(client)
    for site in site_states(party, connections, status):
        notes: list[str] = [site.connection]
        if site.left_out and status and status.last:
            notes.append(f"left out of round {status.last.round}: {site.left_out}")
        notes += [f"FLAG: {flag}" for flag in site.flags]
        notes += [site.distance] if site.distance else []
        yield f"{site.name}: {'; '.join(notes)}"
    for relay, connection in relay_states(party, connections).items():
        yield f"{relay}, a relay: {connection}"


def _live_page(folder: Path) -> Iterator[str]:
    if control.is_serving(folder) and (page := control.Control.read(folder / control.CONTROL).page):
        yield f"live page at http://{page}/"
