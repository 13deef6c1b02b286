"""A Grid that runs the protocol whenever a strategy sends `train` messages through it."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid
from flwr.supercore.run import Run as FlowerRun

from secagg.errors import ConfigError, SecAggError, UpdateError, VerificationError, printable
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.coordinator.enrolment import signed_roster
from secagg.protocol.coordinator.exchange import Failure, RefereeLink, Reply
from secagg.protocol.coordinator.journal import Brief
from secagg.protocol.coordinator.ledger import OF_A_ROUND
from secagg.protocol.coordinator.round import Outcome
from secagg.protocol.coordinator.run import Run
from secagg.protocol.derivations import model_digest
from secagg.protocol.messages import TensorSpecs
from secagg.protocol.plan import COORDINATOR, REFEREE, Plan
from secagg.protocol.wire import Packet
from secagg.storage import party_folder as files
from secagg.storage.audit_files import open_audit_log, read_audit_log
from secagg.storage.buffered import FleetingStore
from secagg.storage.model_file import sha256
from secagg.tensors.change import apply_change
from secagg.tensors.layout import Layout, Tensors, kind_of
from secagg.transports.flower import records
from secagg.transports.flower.mod import REFUSED
from secagg.transports.flower.referee_link import referee_link
from secagg.transports.flower.scalars import excess, odd_scores
from secagg.transports.flower.transport import GridTransport, round_trips
from secagg.transports.links import Trip

_ARRIVAL_SECONDS = 10
_PARTING_SECONDS = 600
_KEPT_TRIPS = 2**16

_log = logging.getLogger("flwr.secagg")


class SecureGrid(Grid):
    """The strategy gets one reply for each accepted site, and each holds the same mean."""

    def __init__(
        self,
        grid: Grid,
        folder: Path,
        weight_key: str,
        referee: str | None,
        *,
        audit: Path | None = None,
        resume_after: int | None = None,
    ) -> None:
        own, self._party, disk = files.open_role(folder, COORDINATOR)
        if weight_key != self._party.plan.weight_key:
            raise ConfigError(
                f"the strategy weighs sites by {weight_key!r}, and the plan lets them reveal only "
                f"{self._party.plan.weight_key!r}: provision with weight_key={weight_key!r}"
            )
        self._grid = grid
        self._weight_key = weight_key
        self._ends_on_error = resume_after is None  # resuming needs the sites' secrets
        self._timeout: float | None = None
        link = referee_link(self._party.plan, folder, own, referee, lambda: self._timeout)
        self._folder = own
        self._trips: list[Trip] = []
        timed = partial(self._timed, link) if link else None
        # After a crash, one that cannot resume begins a new run, which erases these.
        store = self._store = FleetingStore(disk, OF_A_ROUND) if resume_after is None else disk
        self._audit_log = read_audit_log(audit, self._party) if audit else None
        self._run = Run(
            self._party, store, timed, journal=self._audit_log, resume_after=resume_after
        )
        if self._audit_log:
            open_audit_log(self._audit_log, own, Directory.read(store).run)
        self._asked = 0
        self.label = ""  # of the next round, in the audit log
        self.sample: Callable[[list[str]], list[str]] | None = None  # among the sites, by name
        self._directory: Directory | None = None
        self._last_transport: GridTransport | None = None
        self._integer_tensors: set[str] = set()
        self.last_outcome: Outcome | None = None

    def await_nodes(self) -> None:
        """Nodes connect while the ServerApp starts, and a strategy samples only those it sees."""
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while len(self.get_node_ids()) < self._party.site_count and time.monotonic() < deadline:
            time.sleep(0.05)

    def take_trips(self) -> list[Trip]:
        """Those since the last call. One to a node that never proved who it is has no site."""
        members = self._directory.sites if self._directory else {}
        names = {entry.address: site for site, entry in members.items()}
        known = [trip for trip in self._trips if trip.site in names]
        self._trips.clear()
        return [trip.model_copy(update={"site": names[trip.site]}) for trip in known]

    @property
    def plan(self) -> Plan:
        return self._party.plan

    def note_model(self, model: Tensors) -> None:
        if self._audit_log:
            self._audit_log.note_model(model_digest(model))

    def tally(
        self, model: Tensors, settings: ConfigRecord, blank: Tensors, timeout: float
    ) -> tuple[Tensors | None, Outcome]:
        """The sum of what the sites count with `model`, shaped like `blank`. No filter sees it."""
        content = RecordDict({"arrays": records.array_record(model), "config": settings})
        brief = replace(records.brief_of(records.TALLY, content), label=self.label)
        self._timeout = timeout
        transport = GridTransport(self._grid, records.TALLY, timeout, content, self._trips)
        directory = self._enrol(transport)
        tensors: TensorSpecs = tuple((name, each.shape, "float64") for name, each in blank.items())
        cohort, absent = (
            set(directory.ready.values()) - {REFEREE},
            directory.absences(self.plan.sites),
        )
        outcome = self.last_outcome = self._run.aggregate(transport, cohort, tensors, brief, absent)
        if outcome.average is None:
            return None, outcome
        sites = math.fsum(outcome.weights.values())
        return {name: mean * sites for name, mean in outcome.average.change.items()}, outcome

    def finish(self, model: Tensors, file: bytes) -> None:
        """End the run, hand the sites the model that it made, and close the audit log."""
        log = self._audit_log
        if log is None or log.is_closed:
            return
        transport = GridTransport(
            self._grid, MessageType.TRAIN, self._timeout or _PARTING_SECONDS, RecordDict(), []
        )
        if self._last_transport is None:  # it was resumed after its last round
            self._enrol(transport)
        log.before_round(signed_roster(self._store), model_digest(model))
        log.close(sha256(file), *self._run.end(self._last_transport or transport, file))
        self._last_transport = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._last_transport and (
            error is None or (self._ends_on_error and issubclass(error, SecAggError))
        ):
            self._run.end(self._last_transport)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        batch, self._timeout = list(messages), timeout
        training = [each for each in batch if records.category(each) == MessageType.TRAIN]
        others = [each for each in batch if records.category(each) != MessageType.TRAIN]
        replies = self._train(training, timeout) if training else []
        return replies + (self._ask(others, timeout) if others else [])

    def get_node_ids(self) -> list[int]:
        return sorted(self._grid.get_node_ids())

    def set_run(self, run: FlowerRun) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> FlowerRun:
        return self._grid.run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return self._grid.create_message(content, message_type, dst_node_id, group_id, ttl)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise ConfigError("under SecureStrategy, a strategy must use grid.send_and_receive")

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        raise ConfigError("under SecureStrategy, a strategy must use grid.send_and_receive")

    def _transport(self, sample: Message, timeout: float | None) -> GridTransport:
        kind = sample.metadata.message_type
        return GridTransport(self._grid, kind, timeout, sample.content, self._trips)

    def _timed(self, link: RefereeLink, request: Packet) -> Reply:
        started = time.monotonic()
        reply = link(request)
        self._trips.append(Trip.of(REFEREE, request, reply, started))
        return reply

    def _enrol(self, transport: GridTransport) -> Directory:
        self._last_transport = transport
        self._run.renew(files.open_role(self._folder, COORDINATOR)[1])
        self._directory = self._run.enrol(transport, [str(node) for node in self.get_node_ids()])
        return self._directory

    def _train(self, messages: list[Message], timeout: float | None) -> list[Message]:
        del self._trips[:-_KEPT_TRIPS]  # if nobody takes them
        self._asked += 1
        brief = replace(self._common_brief(messages), label=self.label or f"training {self._asked}")
        model, tensors = self._model(messages[0].content)
        transport = self._transport(messages[0], timeout)
        directory = self._enrol(transport)
        by_name = {_name(directory, message): message for message in messages}
        absent = {
            name: reason for name, each in by_name.items() if (reason := _absence(directory, each))
        }
        cohort = by_name.keys() - absent.keys()
        if self.sample:
            cohort = set(self.sample(sorted(cohort)))
        absent = directory.absences(self._party.plan.sites) | absent
        outcome = self.last_outcome = self._run.aggregate(transport, cohort, tensors, brief, absent)
        for name, reason in outcome.excluded.items():
            _log.warning("secagg: excluded %s: %s", name, reason)
        for name, reason in outcome.flagged.items():
            _log.warning("secagg: flagged %s: %s", name, reason)
        for warning in outcome.warnings:
            _log.warning("secagg: %s", warning)
        if outcome.average is None:
            _log.warning("secagg: the round is void: %s", outcome.failure)
            return [_error(each, f"the round is void: {outcome.failure}") for each in messages]
        mean = apply_change(Layout(tensors), outcome.average.change, model)
        arrays = {name: Array(values) for name, values in mean.items()}
        replies = []
        for site, weight in outcome.weights.items():
            metrics = MetricRecord({**outcome.average.metrics, self._weight_key: weight})
            content = RecordDict({"arrays": ArrayRecord(array_dict=arrays), "metrics": metrics})
            replies.append(Message(content, reply_to=by_name.get(site, messages[0])))
        left_out = [name for name in outcome.excluded if name in by_name]
        return replies + [_error(by_name[n], f"{n}: {outcome.excluded[n]}") for n in left_out]

    def _common_brief(self, messages: list[Message]) -> Brief:
        # Strategies usually put one content in every message, so it is hashed only once.
        distinct = {(each.metadata.message_type, id(each.content)): each for each in messages}
        try:
            briefs = {records.brief_of(kind, each.content) for (kind, _), each in distinct.items()}
        except VerificationError as error:
            raise _no_model(error) from None
        if len(briefs) > 1:
            raise ConfigError(
                "the strategy sends sites different models or configs, which could expose one "
                "site's update: send all the same, and put a site's own settings in node_config"
            )
        return briefs.pop()

    def _model(self, content: RecordDict) -> tuple[Tensors, TensorSpecs]:
        try:
            model = records.sole_tensors(content)
            kinds = {name: kind_of(name, values.dtype) for name, values in model.items()}
        except (VerificationError, UpdateError) as error:
            raise _no_model(error) from None
        # Averaging turns a counter into a float. It must still stay out of the sketch.
        self._integer_tensors |= {name for name, kind in kinds.items() if kind == "integer"}
        return model, tuple(
            (name, values.shape, "integer" if name in self._integer_tensors else kinds[name])
            for name, values in model.items()
        )

    def _ask(self, messages: list[Message], timeout: float | None) -> list[Message]:
        directory = self._directory
        nodes = {str(message.metadata.dst_node_id) for message in messages}
        if directory is None or not nodes <= set(directory.connected):
            directory = self._enrol(self._transport(messages[0], timeout))
        # These may carry the model, so a node that has not proved who it is gets none.
        replies = [_error(each, why) for each in messages if (why := _absence(directory, each))]
        allowed = {id(each.metadata): each for each in messages if not _absence(directory, each)}
        contents, faults = {}, {}
        for request, reply in round_trips(self._grid, allowed.values(), timeout):
            if isinstance(reply, Failure):
                faults[id(request)] = reply.reason
            elif fault := excess(reply, self._party.plan.max_scalars):
                faults[id(request)] = fault
            else:
                contents[id(request)] = reply
        if records.category(messages[0]) == MessageType.EVALUATE:
            faults |= odd_scores(contents, self._weight_key)
        return replies + [
            _error(request, printable(faults[key]))
            if key in faults
            else Message(contents[key], reply_to=request)
            for key, request in allowed.items()
        ]


def _no_model(error: SecAggError) -> ConfigError:
    return ConfigError(f"the strategy's train message has no usable model: {error}")


def _name(directory: Directory, message: Message) -> str:
    address = str(message.metadata.dst_node_id)
    return directory.site_at(address) or directory.claimant(address) or f"node {address}"


def _absence(directory: Directory, message: Message) -> str | None:
    address = str(message.metadata.dst_node_id)
    return None if address in directory.ready else directory.refused.get(address, "vanished")


def _error(request: Message, reason: str) -> Message:
    return Message(Error(REFUSED, reason), reply_to=request)
