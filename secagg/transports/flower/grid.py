"""A Grid that runs the protocol whenever a strategy sends `train` messages through it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.serverapp import Grid
from numpy.typing import DTypeLike

from secagg.errors import (
    ConfigError,
    RoundAborted,
    SecAggError,
    Stalled,
    UpdateError,
    VerificationError,
    printable,
)
from secagg.protocol.coordinator.exchange import Failure
from secagg.protocol.coordinator.round import ATTEMPTS, Outcome
from secagg.protocol.messages import TensorSpecs
from secagg.protocol.plan import SITES
from secagg.protocol.reasons import Cause
from secagg.protocol.restraints import held_step
from secagg.tensors.change import apply_change
from secagg.tensors.layout import OF_RECORD, Layout, Tensors, kind_of
from secagg.transports.flower import records
from secagg.transports.flower.coordinator import GridCoordinator
from secagg.transports.flower.failures import error_reply
from secagg.transports.flower.questions import sign_question, verified_answer
from secagg.transports.flower.scalars import odd_scores
from secagg.transports.flower.transport import round_trips


class SecureGrid(Grid):
    """The Grid that SecureStrategy hands to a strategy.

    Its `train` messages become one round of the protocol. It gets back one reply for each accepted
    site, and each holds the same mean. If the strategy `only_reads` them, they share its memory.
    """

    def __init__(self, coordinator: GridCoordinator, *, only_reads: bool = False) -> None:
        self.coordinator = coordinator
        self._only_reads = only_reads
        self._grid, self._plan = coordinator.grid, coordinator.plan
        self._rounds = 0
        self._void: list[Outcome] = []
        self._integer_tensors: set[str] = set()
        self._types: dict[str, DTypeLike] = {}  # as first sent, since averaging widens them
        self._sent: Tensors = {}  # the latest round's model
        self._means: Tensors = {}  # and its mean of each tensor that takes no step
        self._prefix = ""  # of the model's names, if it is one of several records

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        batch, self.coordinator.timeout = list(messages), timeout
        training = [each for each in batch if records.category(each) == MessageType.TRAIN]
        others = [each for each in batch if records.category(each) != MessageType.TRAIN]
        replies = self._train(training) if training else []
        return replies + (self._ask(others, timeout) if others else [])

    def require_trained(self) -> None:
        """Raise if every round was void, since a strategy then returns as if it had trained."""
        if self._void and len(self._void) == self._rounds:
            last, sites = self._void[-1], list(self._plan.sites)
            reasons = last.excluded_texts
            details = "".join(f"; {site}: {why}" for site, why in reasons.items())
            rejected = any(why.cause is Cause.REJECTED for why in last.excluded.values())
            if rejected and not any(site.weight for site in self._plan.sites.values()):
                details += "; if sites differ much in size, provision with weights="
            raise RoundAborted(
                f"every round was void, the last because {last.failure}{details}",
                {sites.index(site): why for site, why in reasons.items() if site in sites},
            )

    def restore_means(self, stepped: ArrayRecord) -> None:
        """Undo a strategy's own step on the tensors that no optimiser should move."""
        for name in list(stepped):
            if (mean := self._means.get(self._prefix + name)) is not None:
                stepped[name] = Array(np.asarray(mean, stepped[name].dtype))

    def hold_valid(self, stepped: ArrayRecord) -> None:
        """Put back each value of the latest round's model that a strategy's step made invalid."""
        for name in list(stepped):
            old = self._sent.get(whole := self._prefix + name)
            if old is not None and (new := records.view(name, stepped[name])).shape == old.shape:
                held = held_step(self._plan, whole, old, new, self._types[whole])
                if held is not new:
                    stepped[name] = Array(held)

    def get_node_ids(self) -> list[int]:
        return sorted(self._grid.get_node_ids())

    def set_run(self, run: Any) -> None:
        self._grid.set_run(run)

    @property
    def run(self) -> Any:
        return self._grid.run

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self._grid.create_message(*args, **kwargs)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        raise ConfigError("under SecureStrategy, a strategy must use grid.send_and_receive")

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        raise ConfigError("under SecureStrategy, a strategy must use grid.send_and_receive")

    def _train(self, messages: list[Message]) -> list[Message]:
        coordinator, first = self.coordinator, messages[0]
        _require_same_instructions(messages)
        model, tensors = self._model(first.content)
        self._rounds += 1
        self._sent, self._means = model, {}
        by_node = {message.metadata.dst_node_id: message for message in messages}
        kind, label = first.metadata.message_type, f"training {self._rounds}"
        for _ in range(ATTEMPTS):  # a juror must not be able to use up the strategy's rounds
            outcome = coordinator.run_round(kind, first.content, tensors, label, nodes=by_node)
            if outcome.remedy is None or self._plan.judge != SITES:
                break
        else:
            raise Stalled(f"{outcome.why}. To go on, {outcome.remedy}", outcome.remedy or "")
        if outcome.average is None:
            self._void.append(outcome)
            return [error_reply(each, f"the round is void: {outcome.failure}") for each in messages]

        by_name = {coordinator.directory.name_at(str(node)): each for node, each in by_node.items()}
        mean = apply_change(Layout(tensors), outcome.average.change, model)
        self._means = {
            name: values
            for name, values in mean.items()
            if name in self._integer_tensors or self._plan.takes_no_step(name)
        }
        record = records.read_only_record if self._only_reads else records.array_record
        arrays = {key: record(own) for key, own in records.by_record(mean).items()}
        replies = []
        for site, weight in outcome.weights.items():
            metrics = MetricRecord({**outcome.average.metrics, self._plan.weight_key: weight})
            if not self._only_reads:  # each reply needs records of its own
                arrays = {key: records.record_of(each) for key, each in arrays.items()}
            content = RecordDict({**arrays, "metrics": metrics})
            replies.append(Message(content, reply_to=by_name.get(site, first)))
        left_out = [name for name in outcome.excluded if name in by_name]
        return replies + [error_reply(by_name[n], f"{n}: {outcome.excluded[n]}") for n in left_out]

    def _model(self, content: RecordDict) -> tuple[Tensors, TensorSpecs]:
        try:
            model = records.all_tensors(content)
            kinds = {name: kind_of(name, values.dtype) for name, values in model.items()}
        except (VerificationError, UpdateError) as error:
            raise no_model(error) from None
        if len(content.array_records) > 1 and self._plan.filtered and not self._plan.grouped:
            raise ConfigError(
                "this plan's filter sees several ArrayRecords as one, so a long one could hide "
                "poison in another: provision a new folder"
            )
        # Of several records, it is the model that a strategy's aggregate_train returns.
        key = records.MODEL if records.MODEL in content else next(iter(content.array_records))
        self._prefix = key + OF_RECORD if len(content.array_records) > 1 else ""
        self._types = {name: values.dtype for name, values in model.items()} | self._types
        # Averaging turns a counter into a float, in this run or in the one that gave its first
        # model. It must still stay out of the sketch.
        self._integer_tensors |= {
            name
            for name, kind in kinds.items()
            if kind == "integer" or self._plan.counts_forwards(name)
        }
        return model, tuple(
            (name, values.shape, "integer" if name in self._integer_tensors else kinds[name])
            for name, values in model.items()
        )

    def _ask(self, messages: list[Message], timeout: float | None) -> list[Message]:
        directory = self.coordinator.directory
        addresses = [str(message.metadata.dst_node_id) for message in messages]
        if not set(addresses) <= set(directory.connected):
            directory = self.coordinator.enrol(messages[0].metadata.message_type)
        # These may carry the model, so a node that has not proved who it is gets none.
        absences = list(zip(messages, map(directory.absence_at, addresses), strict=True))
        replies = [error_reply(each, str(why)) for each, why in absences if why]
        allowed = {id(each.metadata): each for each, why in absences if not why}
        asked = {
            key: sign_question(each, self.coordinator.question) for key, each in allowed.items()
        }
        contents, faults = {}, {}
        for request, reply in round_trips(self._grid, allowed.values(), timeout):
            if isinstance(reply, Failure):
                faults[id(request)] = reply.reason
                continue
            site = directory.name_at(str(request.dst_node_id))
            key = directory.sites[site].member.key
            try:
                contents[id(request)] = verified_answer(
                    asked[id(request)], reply, site, key, self._plan
                )
            except VerificationError as error:
                faults[id(request)] = str(error)
        if records.category(messages[0]) == MessageType.EVALUATE:
            faults |= odd_scores(contents, self._plan.weight_key)
        return replies + [
            error_reply(request, printable(faults[key]))
            if key in faults
            else Message(contents[key], reply_to=request)
            for key, request in allowed.items()
        ]


def no_model(error: SecAggError) -> ConfigError:
    return ConfigError(f"the strategy's train message has no usable model: {error}")


def _require_same_instructions(messages: list[Message]) -> None:
    # Strategies usually put one content in every message, which then needs no hashing here.
    distinct = {(each.metadata.message_type, id(each.content)): each for each in messages}
    if len(distinct) == 1:
        return
    try:
        given = {
            records.instructions_of(kind, each.content) for (kind, _), each in distinct.items()
        }
    except VerificationError as error:
        raise no_model(error) from None
    if len(given) > 1:
        raise ConfigError(
            "the strategy sends sites different models or configs, which could expose one "
            "site's update: send all the same, and put a site's own settings in node_config"
        )
