"""One run of a config on its engine, with summary.json kept true however the run ends."""

import shutil
import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from secagg.errors import ConfigError, SecAggError
from secagg.federation.folder import STATE as STORE
from secagg.federation.folder import party_folder
from secagg.protocol.coordinator.evidence import EVIDENCE
from secagg.protocol.plan import COORDINATOR
from secagg.training.checkpoint import (
    STATE,
    federation_in,
    has_begun,
    require_no_results,
    require_same_config,
)
from secagg.training.config import Config
from secagg.training.results import RoundReport, Summary


def run_config(
    config: Config, out: Path, show: Callable[[RoundReport], None], *, resume: bool = False
) -> Summary:
    if resume and (earlier := Summary.find(out)) and earlier.status == "completed":
        _erase_state(out)
        return earlier
    _claim(config, out, resume)
    summary = Summary()

    def report(round_: RoundReport) -> None:
        summary.rounds.append(round_)
        summary.model_sha256 = round_.model_sha256
        summary.write(out)
        show(round_)

    try:
        with tempfile.TemporaryDirectory(prefix="secagg-") as scratch:
            host = "inprocess" if config.engine == "inprocess" else "supervised"
            import_module(f"secagg.experiments.{host}").run(config, Path(scratch), out, report)
        if all(round_.status == "void" for round_ in summary.rounds):
            raise SecAggError(
                f"every round was void, the last because {summary.rounds[-1].failure}"
            )
        summary.status = "completed"
    except KeyboardInterrupt:
        summary.status = "interrupted"
        raise
    except Exception as error:
        summary.status, summary.failure = "failed", str(error)
        raise
    finally:
        # A run that never began leaves no summary, so the same folder can be used again.
        if summary.rounds:
            summary.write(out)
    _erase_state(out)
    return summary


def _erase_state(out: Path) -> None:
    """The run's keys go, and any evidence against a liar stays."""
    evidence = party_folder(federation_in(out / STATE), COORDINATOR) / STORE / EVIDENCE
    if evidence.exists():
        shutil.copytree(evidence, out / EVIDENCE, dirs_exist_ok=True)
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
