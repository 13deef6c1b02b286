"""The round loop that every engine runs."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, MessageType, RecordDict
from flwr.serverapp import Grid

from secagg.audit.records import AUDIT_LOG
from secagg.config.schema import SCAFFOLD, Config
from secagg.crypto.hashing import Bytes
from secagg.errors import ConfigError, SecAggError, Stalled, logger, printable
from secagg.protocol.coordinator.round import ATTEMPTS, Outcome
from secagg.protocol.plan import COORDINATOR, Plan
from secagg.protocol.privacy import epsilon_of
from secagg.runs.checkpoint import SPARE_LOG, STATE, Checkpoint, read_checkpoint, require_same_run
from secagg.runs.results import LINKS, RoundReport, finite
from secagg.runs.scaffold import ScaffoldStep
from secagg.runs.stopping import is_over, keep_if_best, note_scorers
from secagg.runs.strategies import ServerStep
from secagg.runs.summing import SummingStep
from secagg.storage.audit_files import mend_audit_log
from secagg.storage.disk import append
from secagg.storage.model_file import model_pieces, sha256, write_model
from secagg.storage.party_folder import open_role
from secagg.tensors.change import apply_change
from secagg.tensors.layout import Layout, Tensors, specs_of
from secagg.tensors.pages import reclaim
from secagg.training import riding_scores, scores
from secagg.training.trainer import SummingTrainer, Trainer
from secagg.transports.distances import RoundTrips
from secagg.transports.flower.coordinator import GridCoordinator
from secagg.transports.flower.records import TALLY, array_record, sole_tensors
from secagg.transports.links import LinkReport, LinkWatch
from secagg.transports.streams.shelf import Shelf

_CENSUS_ATTEMPTS = 3
SITES_REMEDY = "have those sites' operators run `secagg site check`"


@dataclass(frozen=True)
class Job:
    """All that the round loop needs from an engine, beside its Grid."""

    config: Config
    trainer: Trainer
    federation: Path
    referee: str | None  # its address
    out: Path
    report: Callable[[RoundReport], None]
    await_sites: Callable[[bool], None] | None = None  # told whether the round is its first
    watch: Callable[[RoundReport, LinkReport], None] = lambda report, links: None
    tell: Callable[[str], None] = lambda news: logger.warning("secagg: %s", news)  # of each wait
    round_trips: RoundTrips | None = None
    shelf: Shelf | None = None  # if models and uploads travel as streams


def run_rounds(job: Job, grid: Grid) -> None:
    """Train for all of the job's rounds, going on from its checkpoint if there is one."""
    state = job.out / STATE
    repairs: list[str] = []
    done = Checkpoint(model=job.trainer.hand_over(), statistics=job.trainer.statistics)
    reclaim(done.model)
    done = read_checkpoint(state, repairs.append) or done
    require_same_run(state, job.federation)
    _, party, _ = open_role(job.federation, COORDINATOR)
    mend_audit_log(party, job.out / AUDIT_LOG, state / SPARE_LOG, repairs.append)
    for repair in repairs:
        job.tell(repair)
    with GridCoordinator(
        grid,
        job.federation,
        job.referee,
        audit=job.out,
        spare_logs=[state / SPARE_LOG],
        resume_after=done.protocol_round,
        round_trips=job.round_trips,
        shelf=job.shelf,
    ) as coordinator:
        coordinator.timeout, coordinator.tell = job.config.aggregation.timeout, job.tell
        loop = _Loop(job, coordinator, done, repairs)
        del done  # or its model would stay for the whole run
        loop.run()


class _Loop:
    """Trains and scores round after round.

    It writes a checkpoint after every sum that is opened, so that none is ever asked for twice.
    """

    def __init__(
        self, job: Job, coordinator: GridCoordinator, done: Checkpoint, warnings: list[str]
    ) -> None:
        self._warnings = warnings  # for the next round's report
        self._job, self._coordinator, self._done = job, coordinator, done
        self._config, self._trainer = job.config, job.trainer
        self._server = _server_step(job.config, coordinator.plan, job.trainer, done.model)
        if any(each and each.status == "completed" for each in (*done.rounds, done.unscored)):
            self._server.restore(done.moments)
        self._watch = LinkWatch()
        self._first = True
        self._since = time.monotonic()
        self._trainer.statistics = done.statistics
        self._scores_ride = job.config.sites_score and job.config.evaluation.with_training
        if self._scores_ride:
            riding_scores.require_room(self._trainer.blank_scores())

    def run(self) -> None:
        if self._done.rounds and not self._done.unscored:
            write_model(self._job.out, *self._model_file())
        for report in self._done.rounds:
            self._job.report(report)
        self._take_census()
        while not is_over(self._config, self._done.rounds):
            report = self._done.unscored or self._train(len(self._done.rounds) + 1)[0]
            if self._scores_ride and report.round < self._config.rounds:
                self._score_in_next_round(report)
            else:
                self._score(report)
        self._coordinator.finish(self._done.model, b"".join(self._model_file()))

    def _take_census(self) -> None:
        if (census := self._trainer.census) is None:
            return
        while what := census.next_pass(known := self._done.statistics):
            for _ in range(_CENSUS_ATTEMPTS):
                total, outcome = self._tally(what, what, census.blank(what, known))
                most_rows = self._coordinator.plan.most_weight
                fault = census.fault(what, total, known, most_rows) if total else outcome.why
                if total and not fault:
                    self._trainer.statistics = census.after(what, total, known)
                self._keep(statistics=self._trainer.statistics)
                if not fault:
                    break
            else:
                # A hostile site's sums may have spoilt a pass, so a resumed run starts over.
                self._keep(statistics=known.model_copy(update={"passes": 0, "spans": []}))
                raise SecAggError(f"the {what} could not be summed: {fault}")

    def _train(self, number: int, **settings: str) -> tuple[RoundReport, Outcome]:
        self._await_sites()  # first, since a strategy looks at who is connected
        coordinator, config = self._coordinator, self._settings(**settings)
        request = self._server.request(number, self._done.model, config, coordinator.grid)
        model = self._held_once(request.content)
        origin = self._trainer.origin(model)
        tensors, label, sample = specs_of(origin), f"training {number}", self._sampler(number)
        outcome = self._unstalled(
            partial(
                coordinator.run_round,
                MessageType.TRAIN,
                request.content,
                tensors,
                label,
                sample=sample,
            )
        )
        if outcome.average:
            mean = apply_change(Layout(tensors), outcome.average.change, origin)
            model = self._server.next_model(number, model, mean, request, outcome.weights)
            del mean
        del request, origin
        coordinator.note_model(model)
        self._change(model=model, moments=self._server.state, protocol_round=outcome.round)
        reclaim(model)
        report = _report(number, outcome, sha256(*self._model_file()))
        report.warnings += self._trainer.warnings if number == 1 else ()
        if privacy := coordinator.plan.privacy:
            spent = epsilon_of(outcome.uploads * privacy.noise**-2, privacy.delta)
            report.epsilon = min(spent, privacy.epsilon)  # beyond which every site declines
        return report, outcome

    def _score(self, report: RoundReport) -> None:
        number, config, found = report.round, self._config, {}
        if config.has_test_set:
            found = self._trainer.evaluate(self._done.model)
        elif config.is_tallied(number):
            self._keep(unscored=report)
            blank = self._trainer.blank_scores()
            found = self._scores(report, *self._tally(scores.SCORES, f"scores {number}", blank))
        self._publish(report, found, self._links_of(number), self._model_file())

    def _score_in_next_round(self, report: RoundReport) -> None:
        """Have the sites score a round's model as they train it, which saves a tally's trips."""
        if self._done.unscored is None:
            self._keep(unscored=report)
        links, file = self._links_of(report.round), self._model_file()
        following, outcome = self._train(report.round + 1, **{riding_scores.ASKED: "yes"})
        metrics = outcome.average.metrics if outcome.average else {}
        total = riding_scores.total_in(metrics, self._trainer.blank_scores())
        self._publish(report, self._scores(report, total, outcome), links, file, following)

    def _links_of(self, number: int) -> LinkReport:
        least = self._coordinator.distances.microseconds
        links = self._watch.report(number, self._coordinator.take_trips(), least)
        links.seconds, self._since = time.monotonic() - self._since, time.monotonic()
        return links

    def _publish(
        self,
        report: RoundReport,
        found: dict[str, float],
        links: LinkReport,
        file: list[Bytes],
        unscored: RoundReport | None = None,
    ) -> None:
        report.metrics = finite(found) | report.metrics
        report.warnings, self._warnings = [*self._warnings, *report.warnings], []
        report.warnings += [f"{site}: {links.flags[site]}" for site in self._watch.newly_flagged]
        line = f"{links.model_dump_json()}\n".encode()
        length = append(self._job.out / LINKS, line, self._done.links_bytes)
        rounds = [*self._done.rounds, report]
        keep_if_best(self._config, rounds, self._job.out, *file)  # first, or a crash may lose it
        self._keep(rounds=rounds, unscored=unscored, links_bytes=length)
        write_model(self._job.out, *file)
        self._job.watch(report, links)
        self._job.report(report)

    def _scores(
        self, report: RoundReport, total: Tensors | None, outcome: Outcome
    ) -> dict[str, float]:
        """Return the scores on the sites' held-out rows, or warn in the report why it has none."""
        if not total:
            why = outcome.why if outcome.failure else "not every site gave them with its training"
            report.warnings.append(f"round {report.round} has no scores: {why}")
            return {}
        note_scorers(self._config, self._done.rounds, report, outcome.weights)
        report.calibration = scores.calibration(total)
        try:
            found = self._trainer.finish_scores(total)
        except ConfigError as error:  # one hostile site's sums could set this off
            cause = printable(str(error).splitlines()[-1])
            report.warnings.append(f"round {report.round} lacks the task's metrics: {cause}")
            found = scores.from_total(total, self._done.statistics)
        return found | {"scored_sites": len(outcome.weights)}

    def _tally(self, what: str, label: str, blank: Tensors) -> tuple[Tensors | None, Outcome]:
        """Return the sum of what the sites count, shaped like `blank`, or None if that failed."""
        self._await_sites()
        content = RecordDict(
            {"arrays": array_record(self._done.model), "config": self._settings(tally=what)}
        )
        self._held_once(content)
        outcome = self._unstalled(
            partial(self._coordinator.run_round, TALLY, content, specs_of(blank), label)
        )
        self._change(protocol_round=outcome.round)
        if outcome.average is None:
            return None, outcome
        sites = math.fsum(outcome.weights.values())
        return {name: mean * sites for name, mean in outcome.average.change.items()}, outcome

    def _held_once(self, content: RecordDict) -> Tensors:
        """Return the model as views of a request's copy of it, and free the one that it had."""
        self._change(model=sole_tensors(content))
        reclaim(self._done.model)
        return self._done.model

    def _unstalled(self, run_round: Callable[[], Outcome]) -> Outcome:
        """Run a round again if it stalls, and stop if it keeps stalling."""
        repeats: list[str] = []
        while remedy := self._remedy(outcome := run_round()):
            self._keep(protocol_round=outcome.round)
            if len(repeats) + 1 == ATTEMPTS:
                raise Stalled(outcome.why, remedy).stopping_the_run()
            repeats.append(f"the round was repeated, because {outcome.failure}")
            self._job.tell(f"trying the round again, because {outcome.why}")
            self._await_sites()
        return replace(outcome, warnings=(*dict.fromkeys(repeats), *outcome.warnings))

    def _remedy(self, outcome: Outcome) -> str | None:
        faults = self._config.faults
        # Only real sites come back, and a simulated fault is there to show what it costs.
        real = self._job.await_sites and not (faults.dropouts or faults.stragglers)
        return SITES_REMEDY if outcome.short_handed and real else outcome.remedy

    def _settings(self, **more: str) -> ConfigRecord:
        return ConfigRecord({"statistics": self._done.statistics.model_dump_json(), **more})

    def _sampler(self, number: int) -> Callable[[list[str]], list[str]] | None:
        """By name, so that every engine asks the same sites."""
        fraction = self._config.strategy.fraction
        if fraction == 1:
            return None
        rng = np.random.default_rng([self._config.seed, number, 2**32 - 1])
        size = max(round(fraction * self._config.sites), self._coordinator.plan.min_sites)
        return lambda names: [str(name) for name in rng.permutation(sorted(names))[:size]]

    def _await_sites(self) -> None:
        if self._job.await_sites:
            self._job.await_sites(self._first)
        elif self._first:
            self._coordinator.await_nodes()
        if self._first:
            self._first, self._since = False, time.monotonic()

    def _change(self, **changes: Any) -> None:
        self._done = self._done.model_copy(update=changes)

    def _keep(self, **changes: Any) -> None:
        self._change(**changes)
        self._done.write(self._job.out / STATE)

    def _model_file(self) -> list[Bytes]:
        return model_pieces(self._done.model, self._trainer.card())


def _server_step(config: Config, plan: Plan, trainer: Trainer, model: Tensors) -> ServerStep:
    if isinstance(trainer, SummingTrainer):
        return SummingStep(plan, trainer)
    if config.strategy.name == SCAFFOLD:
        return ScaffoldStep(config, plan, model, trainer.buffers)
    return ServerStep(config.strategy, plan, trainer.buffers)


def _report(number: int, outcome: Outcome, model_sha256: str) -> RoundReport:
    return RoundReport(
        round=number,
        status="completed" if outcome.average else "void",
        failure=outcome.failure,
        accepted=list(outcome.weights),
        excluded=outcome.excluded_texts,
        causes={site: reason.cause for site, reason in outcome.excluded.items()},
        flagged=dict(outcome.flagged),
        warnings=list(outcome.warnings),
        metrics=finite(outcome.average.metrics if outcome.average else {}),
        model_sha256=model_sha256,
        scores=outcome.scores,
    )
