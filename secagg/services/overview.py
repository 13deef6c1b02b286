"""How a federation stands at its coordinator, for the live page and for `secagg status`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from secagg.errors import ConfigError, SecAggError
from secagg.identity.tokens import date
from secagg.protocol.coordinator.directory import RUN, Directory
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.distance import in_words
from secagg.protocol.party import Party
from secagg.protocol.steps import Step
from secagg.runs.results import Summary
from secagg.services.control import RUNNING, Connection, RunStatus, is_held
from secagg.storage.disk import DiskStore, folder_lock
from secagg.storage.party_folder import open_party


@dataclass(frozen=True)
class CurrentStep:
    """The step of the protocol whose replies the coordinator is waiting for."""

    name: str
    part_of: str  # enrolment, training or a tally
    seconds: float
    awaited: list[str]
    answered: list[str]
    left_out: Mapping[str, str]  # of this round so far, and why

    @classmethod
    def find(cls, party: Party, store: DiskStore) -> Self | None:
        """Read it from what a run stores to survive a crash, which costs the run nothing."""
        try:
            seconds = time.time() - (store.root / RUN).stat().st_mtime
            directory, state = Directory.read(store), Ledger.last_state(store)
        except (FileNotFoundError, SecAggError):  # the run is only just starting
            return None
        if directory.step:
            names = [directory.site_at(address) for address in directory.waiting]
            awaited = sorted(filter(None, names))
            if unknown := names.count(None):  # a node's number would tell a person nothing
                awaited.append(f"{unknown} not yet known by name")
            return cls(directory.step, "enrolment", seconds, awaited, [], {})
        if state is None or state.step is None:
            return None
        ledger, step = Ledger(party, store, state), Step(state.step)
        answered = [name for name in state.asked if ledger.has_answered(step, name)]
        awaited = [name for name in state.asked if name not in {*answered, *state.lost}]
        part_of = "tally" if state.setup.train.tally else "training"
        return cls(step, part_of, seconds, awaited, answered, {**state.lost, **state.excluded})

    def __str__(self) -> str:
        waiting = f", waiting for {', '.join(self.awaited)}" if self.awaited else ""
        return f"{self.part_of}: step {self.name}, for {lasting(self.seconds)}{waiting}"


@dataclass(frozen=True)
class LatestRun:
    """The run that is under way, or else the last one."""

    status: RunStatus
    state: Literal["running", "completed", "stopped"]
    failure: str | None
    done: int
    step: CurrentStep | None

    @classmethod
    def of(
        cls,
        folder: Path,
        party: Party,
        store: DiskStore,
        status: RunStatus,
        summary: Summary | None,
    ) -> Self:
        done = len(summary.rounds) if summary else 0
        # The next run takes the lock a while before it says where its results go.
        if summary and summary.status == "completed":
            return cls(status, "completed", None, done, None)
        if is_held(folder / RUNNING):
            return cls(status, "running", None, done, CurrentStep.find(party, store))
        return cls(status, "stopped", summary.failure if summary else None, done, None)


@dataclass(frozen=True)
class SiteState:
    """One site of the plan: its connection, and how it fared in the latest round."""

    name: str
    connection: Literal["connected", "not connected", "revoked"]
    left_out: str | None  # why
    flags: list[str]
    distance: str | None = None  # in words, if it is connected


def site_states(
    party: Party, connections: Mapping[str, Connection], status: RunStatus | None
) -> list[SiteState]:
    last, links = (status.last, status.links) if status else (None, None)
    states = []
    for site in party.plan.sites:
        if (connection := connections.get(site)) is None:
            states.append(SiteState(site, "revoked", None, []))
            continue
        flags = [links.flags[site]] if links and site in links.flags else []
        if connection.second_at:
            flags.append(f"its key was on two connections at {date(int(connection.second_at))}")
        why = last.excluded.get(site) if last else None
        if connection.connected:
            trip = connection.round_trip
            distance = in_words(trip.microseconds if trip else None)
            states.append(SiteState(site, "connected", why, flags, distance))
        else:
            states.append(SiteState(site, "not connected", why, flags))
    return states


def relay_states(party: Party, connections: Mapping[str, Connection]) -> dict[str, str]:
    """Return whether each relay of the plan is connected, in words."""
    words = {
        name: "connected" if c.connected else "not connected" for name, c in connections.items()
    }
    return {relay: words.get(relay, "revoked") for relay in party.plan.relays}


def open_settled(folder: Path) -> tuple[Party, DiskStore]:
    """Open a party's folder, and wait if it is halfway through taking its next plan."""
    try:
        return open_party(folder)
    except ConfigError:
        with folder_lock(folder):
            return open_party(folder)


def lasting(seconds: float) -> str:
    """Return a length of time in the largest unit of which it has at least two."""
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
