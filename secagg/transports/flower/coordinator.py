"""The coordinator of a run whose sites are the nodes of a Flower Grid."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from flwr.app import MessageType, RecordDict
from flwr.serverapp import Grid

from secagg.audit.records import AUDIT_LOG
from secagg.errors import SecAggError, logger
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.coordinator.enrolment import signed_roster
from secagg.protocol.coordinator.exchange import Reply
from secagg.protocol.coordinator.ledger import OF_A_ROUND
from secagg.protocol.coordinator.round import Outcome
from secagg.protocol.coordinator.run import Run
from secagg.protocol.derivations import model_digest
from secagg.protocol.messages import TensorSpecs
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.wire import Packet, Signed
from secagg.storage import party_folder as files
from secagg.storage.audit_files import open_audit_log, read_audit_log
from secagg.storage.disk import BufferedStore
from secagg.storage.model_file import sha256
from secagg.tensors.layout import Tensors
from secagg.transports.distances import DistanceLimit, RoundTrips
from secagg.transports.flower import records
from secagg.transports.flower.dispatch import Dispatch
from secagg.transports.flower.referee_link import Call, patient_call, referee_call
from secagg.transports.flower.transport import GridTransport
from secagg.transports.links import Trip
from secagg.transports.streams.shelf import Shelf

_ARRIVAL_SECONDS = 10
_PATIENCE_SECONDS = 600
_LONGEST_WAIT = 3600.0  # for the referee or a stream, if the strategy gives no timeout
_KEPT_TRIPS = 2**16


class GridCoordinator:
    """Runs rounds of the protocol over a Grid. Leaving its `with` block ends the run.

    Args:
        grid: Flower's connection to the nodes.
        folder: What `provision` wrote, or the coordinator's own folder.
        referee: The referee's address, if it runs elsewhere.
        audit: A folder for the audit log, if one is kept.
        spare_logs: Files that get a copy of each record of that log.
        resume_after: For a run that can be resumed, the last round whose outcome was kept, or 0.
        round_trips: Gives the times that bound the sites' distances, if the engine measures them.
        shelf: Where models and uploads lie, if the engine carries them as streams.
    """

    def __init__(
        self,
        grid: Grid,
        folder: Path,
        referee: str | None,
        *,
        audit: Path | None = None,
        spare_logs: Sequence[Path] = (),
        resume_after: int | None = None,
        round_trips: RoundTrips | None = None,
        shelf: Shelf | None = None,
    ) -> None:
        self._folder, party, disk = files.open_role(folder, COORDINATOR)
        self.grid, self.plan = grid, party.plan
        self.distances = DistanceLimit(self.plan, round_trips)
        self.timeout: float | None = _PATIENCE_SECONDS  # for each reply, in seconds
        self._shelf = shelf
        self._resumable = resume_after is not None
        self._trips: list[Trip] = []
        self._message_type: str | None = None  # one that the nodes handle, while the run lasts
        self.tell: Callable[[str], None] = partial(logger.warning, "secagg: %s")  # of each wait
        call = referee_call(self.plan, folder, self._folder, referee)
        timed = partial(self._ask_referee, call) if call else None
        # After a crash, one that cannot resume begins a new run, which erases these.
        store = self._store = BufferedStore(disk, OF_A_ROUND) if resume_after is None else disk
        self._audit_log = read_audit_log(party, audit / AUDIT_LOG, *spare_logs) if audit else None
        self._run = Run(party, store, timed, journal=self._audit_log, resume_after=resume_after)
        self.directory = Directory.read(store)  # as the latest enrolment left it
        if self._audit_log:
            open_audit_log(self._audit_log, self._folder, self.directory.run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        # Resuming needs the sites' secrets, which they erase when a run ends.
        if self._message_type and (
            error is None or (not self._resumable and issubclass(error, SecAggError))
        ):
            self._run.end(self._transport(self._message_type))

    def await_nodes(self) -> None:
        """Give nodes a moment to connect, since they do so while the ServerApp starts."""
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while len(self._addresses()) < len(self.plan.sites) and time.monotonic() < deadline:
            time.sleep(0.05)

    def enrol(self, message_type: str) -> Directory:
        """Enrol whoever is connected and not yet known, and return who is behind each node."""
        self._message_type = message_type
        self._run.renew(files.open_role(self._folder, COORDINATOR)[1])
        self.directory = self._run.enrol(self._transport(message_type), self._addresses())
        return self.directory

    def run_round(
        self,
        message_type: str,
        content: RecordDict,
        tensors: TensorSpecs,
        label: str,
        *,
        nodes: Iterable[int] | None = None,
        sample: Callable[[list[str]], list[str]] | None = None,
    ) -> Outcome:
        """Send `content` to the sites, sum their hidden replies, and return the round's outcome.

        Args:
            message_type: That of training, or `records.TALLY`.
            content: The model and its config.
            tensors: What each site's reply must hold.
            label: The round's name in the audit log.
            nodes: The only nodes to ask, if not all.
            sample: Picks the sites to ask, from the names of those that are ready.
        """
        del self._trips[:-_KEPT_TRIPS]  # if nobody takes them
        instructions = replace(records.instructions_of(message_type, content), label=label)
        directory = self.enrol(message_type)
        addresses = set(directory.connected if nodes is None else map(str, nodes)) - {REFEREE}
        found = {directory.name_at(each): directory.absence_at(each) for each in sorted(addresses)}
        found = {name: why for name, why in found.items() if name not in self.plan.relays}
        found |= self._too_far([name for name, why in found.items() if not why])
        absent = self._absences() | {name: why for name, why in found.items() if why}
        ready = sorted(name for name, why in found.items() if not why)
        cohort = sample(ready) if sample else ready
        transport = self._transport(message_type, content, instructions.model)
        is_bare = instructions.tally or self.plan.opens_histograms
        model = None if is_bare else records.all_tensors(content)
        outcome = self._run.aggregate(transport, cohort, tensors, instructions, absent, model)
        _log_outcome(outcome)
        return outcome

    def question(self, content: bytes) -> Signed:
        return self._run.question(content)

    def take_trips(self) -> list[Trip]:
        """Return the members' trips since the last call, under their names."""
        names = {entry.address: site for site, entry in self.directory.sites.items()}
        known = [trip for trip in self._trips if trip.site in names]
        self._trips.clear()
        return [trip.model_copy(update={"site": names[trip.site]}) for trip in known]

    def note_model(self, model: Tensors) -> None:
        if self._audit_log:
            self._audit_log.note_model(model_digest(model))

    def finish(self, model: Tensors, file: bytes) -> None:
        """End the run, hand the sites the model that it made, and close the audit log."""
        log = self._audit_log
        if log is None or log.is_closed:
            return
        if self._message_type is None:  # it was resumed after its last round
            self.enrol(MessageType.TRAIN)
        transport = self._transport(self._message_type or MessageType.TRAIN)
        log.before_round(signed_roster(self._store), model_digest(model))
        log.close(sha256(file), *self._run.end(transport, file))
        self._message_type = None

    def _too_far(self, ready: Iterable[str]) -> dict[str, Reason]:
        beyond = self.distances.beyond({s: self.directory.sites[s].member.key for s in ready})
        if self._audit_log:
            self._audit_log.note_round_trips(self.distances.microseconds)
        return beyond

    def _absences(self) -> dict[str, Reason]:
        """A revoked site has not vanished: the coordinator's own port keeps it out."""
        admitted = files.ByName.find(self._folder / files.NODES) or self.plan.sites
        revoked = Reason("its organisation has revoked its key", Cause.INVALID)
        absences = self.directory.absences(self.plan.sites)
        return {site: why if site in admitted else revoked for site, why in absences.items()}

    def _addresses(self) -> list[str]:
        return [str(node) for node in sorted(self.grid.get_node_ids())]

    def _transport(
        self, message_type: str, content: RecordDict | None = None, model: bytes | None = None
    ) -> GridTransport:
        given, seconds = content or RecordDict(), self.timeout or _LONGEST_WAIT
        shelf = self._shelf
        dispatch = Dispatch(shelf, self.directory, seconds, given, model) if shelf else None
        return GridTransport(self.grid, message_type, self.timeout, given, self._trips, dispatch)

    def _ask_referee(self, call: Call, request: Packet) -> Reply:
        started, timeout = time.monotonic(), self.timeout or _LONGEST_WAIT
        reply = patient_call(call, request, timeout, self.tell, resumable=self._resumable)
        self._trips.append(Trip.of(REFEREE, request, reply, started))
        return reply


def _log_outcome(outcome: Outcome) -> None:
    for name, reason in outcome.excluded.items():
        logger.warning("secagg: excluded %s: %s", name, reason)
    for name, flag in outcome.flagged.items():
        logger.warning("secagg: flagged %s: %s", name, flag)
    for warning in outcome.warnings:
        logger.warning("secagg: %s", warning)
    if outcome.failure:
        logger.warning("secagg: the round is void: %s", outcome.failure)
