"""The round loop that every engine runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from secagg.errors import SecAggError
from secagg.federation.disk_store import append
from secagg.federation.links import LinkReport, LinkWatch
from secagg.federation.model_file import model_bytes, sha256, write_model
from secagg.flower.grid import SecureGrid
from secagg.protocol.coordinator.round import Outcome
from secagg.protocol.derivations import model_digest
from secagg.training.checkpoint import STATE, Checkpoint, read_checkpoint, require_same_run
from secagg.training.config import Config
from secagg.training.results import LINKS, RoundReport
from secagg.training.task import Task


@dataclass(frozen=True)
class Job:
    config: Config
    task: Task
    federation: Path
    referee: str | None  # its address
    out: Path
    report: Callable[[RoundReport], None]
    await_sites: Callable[[bool], None] | None = None  # told whether the round is its first
    watch: Callable[[RoundReport, LinkReport], None] = lambda report, links: None


def run_rounds(job: Job, grid: Grid) -> None:
    """Goes on from the checkpoint and the protocol's stored state, if there are any."""
    config, state = job.config, job.out / STATE
    done = read_checkpoint(state) or Checkpoint(job.task.initial_model(), [], 0, {})
    require_same_run(state, job.federation)
    if done.rounds:
        write_model(job.out, model_bytes(done.model))
    for report in done.rounds:
        job.report(report)
    # Flower would wait for ever for missing nodes. The plan says how many a round needs.
    strategy = FedAvg(min_train_nodes=0, min_available_nodes=0)
    arrays = ArrayRecord({name: Array(values) for name, values in done.model.items()})
    watch, first = LinkWatch(), len(done.rounds) + 1
    with SecureGrid(
        grid,
        job.federation,
        strategy.weighted_by_key,
        job.referee,
        audit=job.out,
        resume_after=done.protocol_round,
    ) as secure:
        for number in range(first, config.rounds + 1):
            if job.await_sites:
                job.await_sites(number == first)
            elif number == first:
                secure.await_nodes()
            secure.label = f"training {number}"
            messages = strategy.configure_train(number, arrays, ConfigRecord(), secure)
            replies = secure.send_and_receive(messages, timeout=config.aggregation.timeout)
            arrays = strategy.aggregate_train(number, replies)[0] or arrays
            if not replies or secure.last_outcome is None:
                raise SecAggError(f"no site is connected in round {number}")
            model = {name: array.numpy() for name, array in arrays.items()}
            data = model_bytes(model)
            if secure.audit_log:
                secure.audit_log.note_model(model_digest(model))
            report = _report(number, secure.last_outcome, job.task.evaluate(model), sha256(data))
            links = watch.report(number, secure.last_trips())
            report.warnings += [f"{site}: {links.flags[site]}" for site in watch.newly_flagged]
            lengths = {
                LINKS: _append(job.out / LINKS, done, f"{links.model_dump_json()}\n".encode())
            }
            done = Checkpoint(model, [*done.rounds, report], secure.last_outcome.round, lengths)
            done.write(state)
            write_model(job.out, data)
            job.watch(report, links)
            job.report(report)
        secure.finish(done.model, done.rounds[-1].model_sha256)


def _append(path: Path, done: Checkpoint, data: bytes) -> int:
    return append(path, data, done.lengths.get(path.name, 0))


def _report(
    number: int, outcome: Outcome, scores: dict[str, float], model_sha256: str
) -> RoundReport:
    metrics = {**scores, **(outcome.average.metrics if outcome.average else {})}
    return RoundReport(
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
        model_sha256=model_sha256,
    )
