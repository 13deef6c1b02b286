"""The round loop that every engine runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from secagg.errors import SecAggError
from secagg.flower.grid import SecureGrid
from secagg.training.config import Config
from secagg.training.results import RoundReport, write_model
from secagg.training.task import Task


@dataclass(frozen=True)
class Job:
    config: Config
    task: Task
    federation: Path
    referee: str | None  # its address
    out: Path
    report: Callable[[RoundReport], None]


def run_rounds(job: Job, grid: Grid) -> None:
    config = job.config
    strategy = FedAvg(min_train_nodes=config.sites, min_available_nodes=config.sites)
    with SecureGrid(grid, job.federation, strategy.weighted_by_key, job.referee) as secure:
        _loop(job, strategy, secure)


def _loop(job: Job, strategy: FedAvg, secure: SecureGrid) -> None:
    config = job.config
    arrays = ArrayRecord({name: Array(values) for name, values in job.task.initial_model().items()})
    for number in range(1, config.rounds + 1):
        messages = strategy.configure_train(number, arrays, ConfigRecord(), secure)
        replies = secure.send_and_receive(messages, timeout=config.aggregation.timeout)
        arrays = strategy.aggregate_train(number, replies)[0] or arrays
        if (outcome := secure.last_outcome) is None:
            raise SecAggError(f"the strategy chose no site for round {number}")
        model = {name: array.numpy() for name, array in arrays.items()}
        metrics = {
            **job.task.evaluate(model),
            **(outcome.average.metrics if outcome.average else {}),
        }
        job.report(
            RoundReport(
                round=number,
                status="completed" if outcome.average else "void",
                failure=outcome.failure,
                accepted=list(outcome.weights),
                excluded=dict(outcome.excluded),
                flagged=dict(outcome.flagged),
                warnings=list(outcome.warnings),
                metrics={
                    name: value
                    for name, value in metrics.items()
                    if isinstance(value, float) and math.isfinite(value)
                },
                model_sha256=write_model(job.out, model),
            )
        )
