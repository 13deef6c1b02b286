"""What a person sees while a run goes on."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from secagg.config.model import STATS
from secagg.config.schema import Config
from secagg.reports.figures import own_metrics
from secagg.runs.results import SITES, SUMMARY, RoundReport, Summary
from secagg.storage.model_file import BEST, MODEL
from secagg.training.site_notes import COMPARISON, warnings_in

_SCORES_EACH_ROUND = ("accuracy", "auroc", "rmse", "r2", "backdoor_success")
_SCORES_AT_THE_END = ("accuracy", "sensitivity", "specificity", "auroc", "mae", "rmse", "r2")


class RunDisplay:
    """Shows a run's progress. It prints only `Text`, so that no site's words become markup."""

    def __init__(self, name: str, config: Config, where: str) -> None:
        self._where = where
        self._name = name
        self._config = config
        self._started = time.monotonic()
        self._warned: set[str] = set()
        self._console = Console(soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._bar = self._progress.add_task("starting", total=config.rounds)

    def __enter__(self) -> Self:
        config = self._config
        referee = "a referee, " if config.aggregation.has_referee else ""
        how = f"scheme {config.aggregation.scheme}, {referee}filter {config.filter.rule}"
        if config.baseline:
            how = f"UNPROTECTED baseline {config.baseline}"
        self._print(Text(f"{self._name}: {config.subject}, {how}, {self._where}", "bold"))
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def show_round(self, report: RoundReport) -> None:
        total = self._config.rounds
        line = Text(f"round {report.round:>{len(str(total))}}/{total}")
        if scores := _scores(report, _SCORES_EACH_ROUND):
            line.append(f"  {scores}", "bold")
        if report.epsilon is not None:
            line.append(f"  ε {report.epsilon:.2f}")
        if report.failure:
            line.append(f"  void: {report.failure}", "red")
        else:
            line.append(f"  {len(report.accepted)} accepted")
        for word, sites in (("excluded", report.excluded), ("flagged", report.flagged)):
            if sites:
                reasons = "; ".join(f"{site}: {why}" for site, why in sites.items())
                line.append(f"  {word} {reasons}", "yellow")
        self._print(line)
        for warning in report.warnings:
            if warning not in self._warned:
                self._warned.add(warning)
                self._print(Text(f"  warning: {warning}", "yellow"))
        self._progress.update(self._bar, completed=report.round, description="training")

    def note(self, text: str) -> None:
        self._print(Text(text, "yellow"))

    def show_end(self, summary: Summary, out: Path) -> None:
        if not self._progress.tasks[0].completed:
            self._print(Text(f"the run in {out} was already complete, so nothing was done"))
            return
        for comparison in sorted(out.glob(f"{SITES}/*/{COMPARISON}")):
            for warning in warnings_in(comparison):
                self.note(f"  warning: at {comparison.parent.name}, {warning}")
        if self._config.model.kind == STATS:
            self._print(Text(statistics_written(out)))
            return
        scores = _scores(summary.rounds[-1], _SCORES_AT_THE_END)
        where = "test" if self._config.has_test_set else "held-out"
        seconds = time.monotonic() - self._started
        self._print(
            Text(f"{where} {scores or 'scores missing'} after {seconds:.0f} s", "bold green")
        )
        files = [MODEL] * bool(summary.model_sha256)
        if summary.best_round:
            best, metric = summary.rounds[summary.best_round - 1], self._config.evaluation.metric
            line = f"best {metric} {best.metrics[metric or '']:.3f}, in round {best.round}"
            early = len(summary.rounds) < self._config.rounds
            self._print(Text(f"{line}, so the run stopped early" if early else line))
            files += [BEST] * len(files)
        self._print(Text(f"wrote {', '.join([*files, SUMMARY])} and report.html to {out}"))

    def _print(self, text: Text) -> None:
        # A terminal that is not UTF-8 gets a stand-in for a sign like ×, not a crash.
        encoding = self._console.encoding
        text.plain = text.plain.encode(encoding, "replace").decode(encoding)
        self._console.print(text)


def statistics_written(out: Path) -> str:
    from secagg.reports.statistics import COUNTS, PAGE, SUMMARIES

    return f"wrote {SUMMARIES}, {COUNTS} and {PAGE} to {out}"


def _scores(report: RoundReport, names: Sequence[str]) -> str:
    """Return the task's own metrics and those named. With none of the latter, the loss."""
    usual = [name for name in names if name in report.metrics] or ["loss"]
    shown = [name for name in (*own_metrics(report.metrics), *usual) if name in report.metrics]
    return "  ".join(f"{name} {report.metrics[name]:.3f}" for name in shown)
