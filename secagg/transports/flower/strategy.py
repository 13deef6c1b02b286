"""The wrapper that puts a Flower strategy behind the protocol."""

import os
from contextlib import nullcontext
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from secagg.enrolment.planning import checked_path
from secagg.errors import ConfigError
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.storage import party_folder as files
from secagg.storage.audit_files import require_no_audit_log
from secagg.storage.model_file import model_bytes, write_model
from secagg.tensors.layout import Tensors
from secagg.transports.flower.coordinator import GridCoordinator
from secagg.transports.flower.grid import SecureGrid
from secagg.transports.flower.mean_only import MESSAGE_API, averaging_once


class SecuredServer:
    """How a run begins and ends in a user's own ServerApp, under either of Flower's APIs."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        referee: str | None,
        audit: str | os.PathLike[str] | None,
    ) -> None:
        self._referee = referee
        self._audit = None if audit is None else checked_path("audit", audit).absolute()
        self._folder = checked_path("folder", folder).absolute()

    def _begin(self, grid: Grid) -> GridCoordinator:
        if self._audit:
            require_no_audit_log(self._audit)
        coordinator = GridCoordinator(grid, self._folder, self._referee, audit=self._audit)
        coordinator.await_nodes()
        return coordinator

    def _finish(self, grid: SecureGrid, model: Tensors) -> None:
        if self._audit:
            write_model(self._audit, data := model_bytes(model))
            grid.coordinator.finish(model, data)
        grid.require_trained()


class SecureStrategy(SecuredServer):
    """Runs a Flower strategy on hidden updates. It must be the outermost wrapper.

    Args:
        strategy: One that needs only the weighted mean, such as FedAvg or FedAdam.
        folder: What `provision` wrote, or the coordinator's own folder.
        mean_only: Vouch that a strategy with its own aggregation needs only that mean.
        referee: The `HOST:PORT` of `secagg referee serve`, if the plan has a referee.
        audit: A folder for the run's audit log and its last model, for `secagg audit verify`.
    """

    def __init__(
        self,
        strategy: Strategy,
        folder: str | os.PathLike[str],
        *,
        mean_only: bool = False,
        referee: str | None = None,
        audit: str | os.PathLike[str] | None = None,
    ) -> None:
        MESSAGE_API.require_mean_only(strategy, vouched=mean_only)
        super().__init__(folder, referee, audit)
        self._strategy = strategy

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """Takes the arguments of the strategy's own `start`, and returns its result.

        Raises:
            RoundAborted: Every round was void, so nothing was trained.
        """
        strategy = self._strategy
        innermost = MESSAGE_API.layers(strategy)[-1]
        only_reads = MESSAGE_API.only_reads_replies(strategy)
        weight_key = getattr(innermost, "weighted_by_key", "num-examples")
        _require_weight_key(files.open_role(self._folder, COORDINATOR)[1].plan, weight_key)
        with self._begin(grid) as coordinator:
            secure = SecureGrid(coordinator, only_reads=only_reads)
            amends = secure.restore_means, secure.hold_valid
            with (
                MESSAGE_API.restrained(strategy, coordinator.plan, *amends),
                averaging_once(innermost) if only_reads else nullcontext(),
            ):
                result = strategy.start(secure, initial_arrays, *args, **kwargs)
            if not result.arrays:  # as Flower leaves it when no round gave a model
                result.arrays = initial_arrays
            kept = result.arrays.items() if self._audit else ()
            self._finish(secure, {name: array.numpy() for name, array in kept})
        return result


def _require_weight_key(plan: Plan, weight_key: str) -> None:
    if weight_key != plan.weight_key:
        raise ConfigError(
            f"the strategy weighs sites by {weight_key!r}, and the plan lets them reveal only "
            f"{plan.weight_key!r}: provision with weight_key={weight_key!r}"
        )
