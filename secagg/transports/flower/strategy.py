"""The wrapper that puts a Flower strategy behind the protocol, and which strategies it takes."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Result, Strategy
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from secagg.enrolment.planning import checked_path
from secagg.errors import ConfigError, logger
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.storage import party_folder as files
from secagg.storage.audit_files import require_no_audit_log
from secagg.storage.model_file import model_bytes, write_model
from secagg.transports.flower.coordinator import GridCoordinator
from secagg.transports.flower.grid import SecureGrid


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
            secure_grid = SecureGrid(coordinator)
            with _restrained(self._strategy, coordinator.plan, secure_grid):
                result = self._strategy.start(secure_grid, initial_arrays, *args, **kwargs)
            if not result.arrays:  # as Flower leaves it when every round was void
                result.arrays = initial_arrays
            if self._audit:
                model = {name: array.numpy() for name, array in result.arrays.items()}
                write_model(self._audit, data := model_bytes(model))
                coordinator.finish(model, data)
        return result


@contextmanager
def _restrained(strategy: Strategy, plan: Plan, grid: SecureGrid) -> Iterator[None]:
    """Keep a strategy's own step from undoing what the protocol promises of the mean."""
    innermost = layers(strategy)[-1]
    with ExitStack() as stack:
        # A wrapper or a subclass may add noise for privacy, which the bare mean would take out.
        if plan.format > 1 and any(_behaves_as(innermost, kind) for kind in _TAKE_A_STEP):
            stack.enter_context(_after_aggregating(innermost, grid.restore_means))
        if plan.restrained:
            stack.enter_context(_after_aggregating(strategy, grid.hold_valid))
        yield


@contextmanager
def _after_aggregating(strategy: Strategy, amend: Callable[[ArrayRecord], None]) -> Iterator[None]:
    """Have `amend` change each new model in place, since FedAvgM keeps that very record."""
    aggregate, own = strategy.aggregate_train, vars(strategy)
    earlier = {name: own[name] for name in own.keys() & {"aggregate_train"}}

    def aggregate_train(*args: Any, **kwargs: Any) -> Any:
        arrays, metrics = aggregate(*args, **kwargs)
        if arrays is not None:
            amend(arrays)
        return arrays, metrics

    own["aggregate_train"] = aggregate_train
    try:
        yield
    finally:
        del own["aggregate_train"]
        own.update(earlier)


def _require_weight_key(plan: Plan, weight_key: str) -> None:
    if weight_key != plan.weight_key:
        raise ConfigError(
            f"the strategy weighs sites by {weight_key!r}, and the plan lets them reveal only "
            f"{plan.weight_key!r}: provision with weight_key={weight_key!r}"
        )


_TAKE_A_STEP = (flower.FedAvgM, flower.FedAdam, flower.FedYogi, flower.FedAdagrad)
_NEED_ONLY_THE_MEAN = (
    flower.FedAvg,
    flower.FedProx,
    *_TAKE_A_STEP,
    flower.DifferentialPrivacyClientSideFixedClipping,
)
_USE_THE_FILTER = 'use FedAvg, and reject poisoned updates with provision(..., filter="auto")'
_CLIP_ON_SITES = "use DifferentialPrivacyClientSideFixedClipping, with fixedclipping_mod on sites"
_NEED_EACH_UPDATE = {
    flower.FedMedian: _USE_THE_FILTER,
    flower.FedTrimmedAvg: _USE_THE_FILTER,
    flower.Krum: _USE_THE_FILTER,
    flower.MultiKrum: _USE_THE_FILTER,
    flower.Bulyan: _USE_THE_FILTER,
    flower.DifferentialPrivacyServerSideFixedClipping: _CLIP_ON_SITES,
    flower.DifferentialPrivacyServerSideAdaptiveClipping: _CLIP_ON_SITES,
    flower.DifferentialPrivacyClientSideAdaptiveClipping: _CLIP_ON_SITES,
    flower.QFedAvg: "use FedAvg or FedProx",
    flower.FedXgbBagging: "trees cannot be summed, so use FedAvg with a model that can",
    flower.FedXgbCyclic: "trees cannot be summed, so use FedAvg with a model that can",
}
_SEE_THE_REPLIES = ("start", "aggregate_train", "_check_and_log_replies")


def layers(strategy: flower.Strategy) -> list[flower.Strategy]:
    """A strategy and those that it wraps, outermost first."""
    inner = getattr(strategy, "strategy", None)
    return [strategy, *(layers(inner) if isinstance(inner, flower.Strategy) else [])]


def require_mean_only(strategy: flower.Strategy, *, vouched: bool) -> None:
    if not isinstance(strategy, flower.Strategy):
        raise ConfigError(
            "SecureStrategy takes an instance of a strategy from flwr.serverapp.strategy, "
            f"such as FedAvg(), not {type(strategy).__module__}.{type(strategy).__name__}"
        )
    for layer in layers(strategy):
        name = type(layer).__name__
        for kind, advice in _NEED_EACH_UPDATE.items():
            if isinstance(layer, kind):
                raise ConfigError(f"{name} needs individual updates, which are hidden: {advice}")
        if not vouched and not any(_behaves_as(layer, kind) for kind in _NEED_ONLY_THE_MEAN):
            raise ConfigError(
                f"{name} aggregates in a way of its own, and each reply will hold the same mean: "
                "if it needs only that mean, pass mean_only=True"
            )
        custom = getattr(layer, "train_metrics_aggr_fn", aggregate_metricrecords)
        if not vouched and custom is not aggregate_metricrecords:
            logger.warning(
                "secagg: train_metrics_aggr_fn will see each metric's mean, for every site"
            )


def _behaves_as(strategy: flower.Strategy, kind: type[flower.Strategy]) -> bool:
    return isinstance(strategy, kind) and all(
        method not in vars(strategy)
        and getattr(type(strategy), method, None) is getattr(kind, method, None)
        for method in _SEE_THE_REPLIES
    )
