"""The fit workflow that puts an app on Flower's older API behind the protocol."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.common import EvaluateRes, Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid

from secagg.errors import ConfigError, VerificationError
from secagg.tensors.layout import Tensors
from secagg.transports.flower import legacy, records
from secagg.transports.flower.coordinator import GridCoordinator
from secagg.transports.flower.grid import SecureGrid, no_model
from secagg.transports.flower.mean_only import LEGACY_API, override
from secagg.transports.flower.questions import QUESTIONS
from secagg.transports.flower.strategy import SecuredServer

_TIMEOUT = 3600.0  # as in the Message API


class SecureWorkflow(SecuredServer):
    """Takes the place of `SecAggPlusWorkflow` as the `fit_workflow` of a `DefaultWorkflow`.

    Args:
        folder: What `provision` wrote, or the coordinator's own folder.
        mean_only: Vouch that a strategy with its own `aggregate_fit` needs only the mean.
        referee: The `HOST:PORT` of `secagg referee serve`, if the plan has a referee.
        audit: A folder for the run's audit log and its last model, for `secagg audit verify`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        mean_only: bool = False,
        referee: str | None = None,
        audit: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(folder, referee, audit)
        self._mean_only = mean_only
        self._run: _Run | None = None

    def __call__(self, grid: Grid, context: Context) -> None:
        """Train for one round. Flower says nothing of a run's end, so the last round ends it."""
        if not isinstance(context, LegacyContext):
            raise ConfigError("SecureWorkflow needs a LegacyContext, as SecAggPlusWorkflow does")
        number = legacy.round_in(context)
        run, self._run = self._run, None
        if run is None or number == 1:
            LEGACY_API.require_mean_only(context.strategy, vouched=self._mean_only)
            names = legacy.names_of(list(_model_in(context).values()))
            run = _Run(self._begin(grid), names, context.config.round_timeout or _TIMEOUT)
        with ExitStack() as ending:
            ending.enter_context(run.coordinator)
            run.fit(context)
            if number == context.config.num_rounds:
                self._finish(run, dict(zip(run.names, _model_in(context).values(), strict=True)))
            else:
                ending.pop_all()
                self._run = run


class _Run(SecureGrid):
    """One run's Grid. It names the arrays on their way out, and gives the mean as `FitRes`."""

    def __init__(self, coordinator: GridCoordinator, names: list[str], timeout: float) -> None:
        super().__init__(coordinator)
        self.names, self._timeout = names, timeout
        self._unguard: Callable[[], None] = lambda: None
        self._sign_questions(coordinator.grid)

    def fit(self, context: LegacyContext) -> None:
        self._unguard()
        amends = (partial(self._amend, each) for each in (self.restore_means, self.hold_valid))
        with LEGACY_API.restrained(context.strategy, self.coordinator.plan, *amends):
            DefaultWorkflow().fit_workflow(self, context)
        self._guard_evaluation(context.strategy)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        batch, named = list(messages), dict[object, RecordDict]()
        for message in batch:  # those that are alike share their content, which is hashed once
            arrays = message.content.array_records[legacy.FIT_MODEL].values()
            key = (*(id(each.data) for each in arrays), repr(message.content.config_records))
            named[key] = named.get(key) or self._named(message.content)
            message.content = named[key]
        replies = super().send_and_receive(batch, timeout=self._timeout)
        for reply in replies:
            if reply.has_content():
                reply.content = self._as_fit_result(reply.content)
        return replies

    def _named(self, content: RecordDict) -> RecordDict:
        given = list(content.array_records[legacy.FIT_MODEL].values())
        if len(given) != len(self.names):
            raise ConfigError(
                f"the strategy sends {len(given)} arrays, and the model has {len(self.names)}: "
                "put all that the clients exchange in initial_parameters"
            )
        arrays = dict(zip(self.names, given, strict=True))
        # Averaging makes a counter a float, and a site knows a batch norm by its integer.
        for name in (name for name in arrays if name.endswith("num_batches_tracked")):
            arrays |= records.array_record({name: np.rint(arrays[name].numpy()).astype(np.int64)})
        return RecordDict({**content, legacy.FIT_MODEL: ArrayRecord(arrays)})

    def _as_fit_result(self, content: RecordDict) -> RecordDict:
        metrics: dict[str, Any] = dict(content.metric_records["metrics"])
        examples = max(1, round(metrics.pop(self.coordinator.plan.weight_key)))
        scalars = {name: value for name, value in metrics.items() if not isinstance(value, list)}
        return legacy.fit_result(content.array_records["arrays"], examples, scalars)

    def _amend(self, amend: Callable[[ArrayRecord], None], model: Parameters) -> None:
        arrays = parameters_to_ndarrays(model)
        if len(arrays) == len(self.names):
            amend(record := records.array_record(dict(zip(self.names, arrays, strict=True))))
            model.tensors = ndarrays_to_parameters(record.to_numpy_ndarrays()).tensors

    def _sign_questions(self, grid: Grid) -> None:
        """Flower asks for scores and properties on its own Grid, also after the last round."""
        plain = grid.send_and_receive

        def signing(messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
            batch = list(messages)
            if batch and all(records.category(each) in QUESTIONS for each in batch):
                return self._ask(batch, timeout)
            return list(plain(batch, timeout=timeout))

        override(grid, "send_and_receive", signing)

    def _guard_evaluation(self, strategy: Any) -> None:
        """Flower evaluates on its own Grid. A node that has not proved who it is gets no model."""
        configure, aggregate = strategy.configure_evaluate, strategy.aggregate_evaluate

        def of_members(*args: Any, **kwargs: Any) -> list[Any]:
            self._unguard()
            directory, asked = self.coordinator.directory, configure(*args, **kwargs)
            members = [each for each in asked if not directory.absence_at(str(each[0].node_id))]
            if members:
                self._unguard = override(strategy, "aggregate_evaluate", of_usable)
            return members

        def of_usable(server_round: int, results: list[Any], failures: list[Any]) -> Any:
            """One site's NaN, or its count of rows, would spoil or end the scoring of all."""
            self._unguard()
            usable = [each for each in results if _is_usable(each[1])]
            odd = [each for each in results if not _is_usable(each[1])]
            return aggregate(server_round, usable, failures + odd)

        self._unguard = override(strategy, "configure_evaluate", of_members)


def _is_usable(scores: EvaluateRes) -> bool:
    return scores.num_examples > 0 and math.isfinite(scores.loss)


def _model_in(context: LegacyContext) -> Tensors:
    if (record := legacy.model_in(context)) is None:
        raise ConfigError(
            "there is no model to start from: give the strategy initial_parameters, since a site "
            "never answers get_parameters, which could show what it has learnt"
        )
    try:
        return records.sole_tensors(RecordDict({records.MODEL: record}))
    except VerificationError as error:
        raise no_model(error) from None
