"""What a finished or stopped run leaves for people and their tools, beside its summary."""

import time
from importlib.util import find_spec
from pathlib import Path

from secagg.config.model import STATS
from secagg.protocol.judges.verdict import SCORES
from secagg.reports.comparison import StoredRun
from secagg.reports.importance import IMPORTANCE, importance
from secagg.reports.pages import write_run_report
from secagg.reports.statistics import write_statistics
from secagg.runs.results import ROUNDS, SUMMARY
from secagg.storage.spreadsheet import write_csv


def export(out: Path) -> None:
    if not (out / SUMMARY).exists():
        return
    run = StoredRun.read(out)
    rows = (
        [
            *(report.round, site, run.verdict(report, site)),
            report.excluded.get(site) or report.flagged.get(site) or report.failure,
            site in run.attackers,
            *(report.scores.get(site, {}).get(name) for name in SCORES),
        ]
        for report in run.summary.rounds
        for site in run.sites
    )
    write_csv(out / ROUNDS, ["round", "site", "verdict", "reason", "attacker", *SCORES], rows)
    write_run_report(out)
    if run.config.trees and (shares := importance(out, run.config.data)):
        write_csv(out / IMPORTANCE, ["column", "share"], shares.items())
    if run.config.model.kind == STATS and run.summary.status == "completed":
        write_statistics(out)
    if find_spec("tensorboard"):
        _write_events(run, out / "tensorboard")


def _write_events(run: StoredRun, folder: Path) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for earlier in folder.glob("events.out.tfevents.*"):  # from before the run was resumed
        earlier.unlink()
    writer = EventFileWriter(str(folder))
    for report in run.summary.rounds:
        event = Event(step=report.round, wall_time=time.time())
        for name, value in {**report.metrics, "accepted": len(report.accepted)}.items():
            event.summary.value.add(tag=name, simple_value=value)
        writer.add_event(event)
    writer.close()
