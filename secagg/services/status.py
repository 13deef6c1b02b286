"""The state of a folder, for a person to read."""

from collections.abc import Iterator
from pathlib import Path

from secagg.enrolment.organisation import open_organisation
from secagg.errors import ConfigError
from secagg.identity.tokens import date
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.revocations import Revocations
from secagg.protocol.site.machine import Site, latest_progress
from secagg.runs.results import Summary
from secagg.services import control
from secagg.storage.audit_files import MODELS
from secagg.storage.disk import DiskStore
from secagg.storage.model_file import MODEL
from secagg.storage.party_folder import PLAN, ROOT_KEY, open_party, read_party_key, vouched_until


def status(folder: Path) -> Iterator[str]:
    if (folder / ROOT_KEY).exists():
        yield from _of_organisation(folder)
    elif not (folder / PLAN).exists():
        yield f"{read_party_key(folder)[0]} has its keys, and no plan yet: see `secagg accept`"
    else:
        party, store = open_party(folder)
        yield from _of_party(folder, party, store)
        if party.name == COORDINATOR:
            yield from _of_coordinator(folder, party)
        elif party.name in party.plan.sites:
            yield from _of_site(folder, party, store)


def _of_organisation(folder: Path) -> Iterator[str]:
    with open_organisation(folder) as organisation:
        bulletin, plan = organisation.bulletin, organisation.plan
    revoked = bulletin.revocation_list
    yield f"{bulletin.name}, root {bulletin.fingerprint}"
    yield f"bulletin {revoked.version}, valid until {date(revoked.expires)}"
    yield f"signed plan {plan.federation}" if plan else "no plan signed yet"
    for name, listing in bulletin.members.items():
        yield f"member {name}, key {listing.request.fingerprint}"
    for key in sorted(revoked.keys):
        yield f"revoked key {key}"


def _of_party(folder: Path, party: Party, store: DiskStore) -> Iterator[str]:
    organisation = party.plan.subject(party.name).organisation
    yield f"{party.name} of {organisation}, in plan {party.plan.federation}"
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
    yield "running" if control.is_held(folder / control.SERVING) else "not running"
    progress = latest_progress(store)
    yield f"has begun {progress.begun if progress else 0} rounds"
    if latest := max((folder / MODELS).glob(f"*/{MODEL}"), default=None):
        yield f"its latest model is in {latest.parent}"
    if notice := Site(party, store).notice():
        yield f"the coordinator says that it is {notice}"


def _of_coordinator(folder: Path, party: Party) -> Iterator[str]:
    run = control.RunStatus.find(folder)
    yield _of_run(folder, run) if run else "no run yet"
    if not control.is_serving(folder):
        yield "the coordinator is not running"
        return
    with control.coordinator_client(folder) as client:
        connections = control.connections(client)
    for site in party.plan.sites:
        if (connection := connections.get(site)) is None:
            yield f"{site}: revoked"
            continue
        notes = ["connected" if connection.connected else "not connected"]
        if run and run.last and site in run.last.excluded:
            notes.append(f"left out of round {run.last.round}: {run.last.excluded[site]}")
        if run and run.links and site in run.links.flags:
            notes.append(f"FLAG: {run.links.flags[site]}")
        if connection.second_at:
            notes.append(
                f"FLAG: its key was on two connections at {date(int(connection.second_at))}"
            )
        yield f"{site}: {'; '.join(notes)}"


def _of_run(folder: Path, run: control.RunStatus) -> str:
    summary = Summary.find(run.out)
    if control.is_held(folder / control.RUNNING):
        state = "running"
    elif summary and summary.status == "completed":
        state = "completed"
    else:
        state = f"stopped ({summary.failure})" if summary and summary.failure else "stopped"
    done = len(summary.rounds) if summary else 0
    return f"run in {run.out}: {state}, {done} of {run.rounds} rounds done"
