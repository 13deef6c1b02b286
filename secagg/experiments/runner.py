"""One run of a config on its engine, with summary.json kept true however the run ends."""

import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from secagg.errors import SecAggError
from secagg.training.config import Config
from secagg.training.results import RoundReport, Summary, claim_folder


def run_config(config: Config, out: Path, show: Callable[[RoundReport], None]) -> Summary:
    claim_folder(out)
    summary = Summary()

    def report(round_: RoundReport) -> None:
        summary.rounds.append(round_)
        summary.model_sha256 = round_.model_sha256
        summary.write(out)
        show(round_)

    try:
        # The run's keys and the sites' stored updates live here, and go when the run ends.
        with tempfile.TemporaryDirectory(prefix="secagg-") as scratch:
            engine = import_module(f"secagg.experiments.{config.engine}")
            engine.run(config, Path(scratch), out, report)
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
    return summary
