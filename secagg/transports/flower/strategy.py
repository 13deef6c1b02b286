"""The wrapper that puts a user's own Flower strategy behind the protocol."""

import os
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
from secagg.transports.flower.coordinator import GridCoordinator
from secagg.transports.flower.grid import SecureGrid
from secagg.transports.flower.vetting import layers, require_mean_only


class SecureStrategy:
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
        require_mean_only(strategy, vouched=mean_only)
        self._strategy = strategy
        self._referee = referee
        self._audit = None if audit is None else checked_path("audit", audit).absolute()
        self._folder = checked_path("folder", folder).absolute()

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """Takes the arguments of the strategy's own `start`, and returns its result."""
        weight_key = getattr(layers(self._strategy)[-1], "weighted_by_key", "num-examples")
        if self._audit:
            require_no_audit_log(self._audit)
        _require_weight_key(files.open_role(self._folder, COORDINATOR)[1].plan, weight_key)
        with GridCoordinator(grid, self._folder, self._referee, audit=self._audit) as coordinator:
            coordinator.await_nodes()
            result = self._strategy.start(SecureGrid(coordinator), initial_arrays, *args, **kwargs)
            if not result.arrays:  # as Flower leaves it when every round was void
                result.arrays = initial_arrays
            if self._audit:
                model = {name: array.numpy() for name, array in result.arrays.items()}
                write_model(self._audit, data := model_bytes(model))
                coordinator.finish(model, data)
        return result


def _require_weight_key(plan: Plan, weight_key: str) -> None:
    if weight_key != plan.weight_key:
        raise ConfigError(
            f"the strategy weighs sites by {weight_key!r}, and the plan lets them reveal only "
            f"{plan.weight_key!r}: provision with weight_key={weight_key!r}"
        )
