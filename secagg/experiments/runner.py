"""One run of a config on its engine."""

import tempfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from secagg.errors import ConfigError
from secagg.federation.folder import party_folder
from secagg.protocol.plan import COORDINATOR
from secagg.training.checkpoint import STATE, federation_in
from secagg.training.config import Config
from secagg.training.results import RoundReport, Summary
from secagg.training.running import keeping_results


def run_config(
    config: Config, out: Path, show: Callable[[RoundReport], None], *, resume: bool = False
) -> Summary:
    if config.data.split == "own":
        raise ConfigError('data.split: "own" is for a deployment, where each site names its data')

    def execute(report: Callable[[RoundReport], None]) -> None:
        with tempfile.TemporaryDirectory(prefix="secagg-") as scratch:
            host = "inprocess" if config.engine == "inprocess" else "supervised"
            import_module(f"secagg.experiments.{host}").run(config, Path(scratch), out, report)

    coordinator = party_folder(federation_in(out / STATE), COORDINATOR)
    return keeping_results(config, out, coordinator, execute, show, resume=resume)
