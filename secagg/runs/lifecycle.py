"""A run's folder of results, with summary.json kept true however the run ends."""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from secagg.audit.receipts import RECEIPTS
from secagg.config.schema import Config
from secagg.enrolment.planning import relay_names
from secagg.errors import ConfigError, DiskError, SecAggError
from secagg.protocol.coordinator.evidence import EVIDENCE
from secagg.runs.checkpoint import (
    STATE,
    federation_in,
    has_begun,
    require_no_results,
    require_same_config,
    run_in,
)
from secagg.runs.results import LOG, SITES, RoundReport, Summary, keep_site_model
from secagg.runs.stopping import best_round
from secagg.storage.audit_files import MODELS
from secagg.storage.disk import write_private
from secagg.storage.model_file import LOCAL
from secagg.storage.party_folder import STATE as STORE
from secagg.training.site_notes import COMPARISON

Report = Callable[[RoundReport], None]


def keeping_results(
    config: Config,
    out: Path,
    coordinator: Path,
    execute: Callable[[Report], None],
    show: Report,
    *,
    resume: bool,
    deployed: bool = False,
    relays: Sequence[str] = (),
) -> Summary:
    if resume and (earlier := Summary.find(out)) and earlier.status == "completed":
        _erase_state(out, coordinator)
        return earlier
    is_new = not out.exists()
    _claim(config, out, resume)
    summary = Summary(deployed=deployed, relays=relay_names(relays or config.relays))

    def report(round_: RoundReport) -> None:
        summary.rounds.append(round_)
        summary.model_sha256 = round_.model_sha256
        summary.best_round = best_round(config, summary.rounds)
        summary.write(out)
        show(round_)

    try:
        execute(report)
        if all(round_.status == "void" for round_ in summary.rounds):
            raise SecAggError(
                f"every round was void, the last because {summary.rounds[-1].failure}"
            )
        summary.status = "completed"
    except (KeyboardInterrupt, SystemExit):  # the second is how rich meets a closed stdout
        summary.status = "interrupted"
        _keep_last_word(summary, out)
        raise
    except Exception as error:
        summary.status, summary.failure = "failed", str(error)
        _keep_last_word(summary, out)
        if is_new:
            with suppress(OSError):  # unless it holds something
                out.rmdir()
        raise
    summary.write(out)
    _erase_state(out, coordinator)
    return summary


@contextmanager
def logging_to(out: Path) -> Iterator[None]:
    """Flower's log goes to a file, and not between the lines of progress. Import Flower first."""
    logger = logging.getLogger("flwr")
    to_file = logging.FileHandler(out / LOG, encoding="utf-8", delay=True)
    console, logger.handlers = logger.handlers, [to_file]
    try:
        yield
    finally:
        logger.handlers = console
        with suppress(OSError):  # a full disk is reported by the write that mattered
            to_file.close()


def _keep_last_word(summary: Summary, out: Path) -> None:
    # A run that never began leaves no summary, so the same folder can be used again.
    if summary.rounds:
        with suppress(DiskError):  # which must not hide why the run stopped
            summary.write(out)


def _erase_state(out: Path, coordinator: Path) -> None:
    """Erase the run's keys. Evidence stays, as does what simulated sites kept of the run."""
    if run := run_in(out / STATE):
        for case in (coordinator / STORE / EVIDENCE).glob(f"{run.hex()}-*"):
            shutil.copytree(case, out / EVIDENCE / case.name, dirs_exist_ok=True)
    for kept in federation_in(out / STATE).glob(f"sites/*/{RECEIPTS}"):
        (out / "receipts").mkdir(exist_ok=True)
        kept.replace(out / "receipts" / f"{kept.parent.name}.jsonl")
    for kept in federation_in(out / STATE).glob(f"sites/*/{MODELS}/*/{LOCAL}"):
        keep_site_model(out, kept.parents[2].name, kept)
    for kept in federation_in(out / STATE).glob(f"sites/*/{COMPARISON}"):
        write_private(out / SITES / kept.parent.name / COMPARISON, kept.read_bytes())
    shutil.rmtree(out / STATE, ignore_errors=True)


def _claim(config: Config, out: Path, resume: bool) -> None:
    state = out / STATE
    if has_begun(state):
        if not resume:
            raise ConfigError(
                f"{out} holds an unfinished run: add --resume, or choose another --out"
            )
        require_same_config(state, config)
    else:
        require_no_results(out)
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {out}: {error.strerror}") from None
