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
from secagg.training.tables import SITE
from secagg.training.trainer import resolved


def run_config(
    config: Config, out: Path, show: Callable[[RoundReport], None], *, resume: bool = False
) -> Summary:
    if config.data.split == "own" and SITE not in (config.data.path or ""):
        raise ConfigError(
            f'data.split: "own" needs a data.path with {SITE}, for each site\'s number'
        )
    config = resolved(config)

    def execute(report: Callable[[RoundReport], None]) -> None:
        with tempfile.TemporaryDirectory(prefix="secagg-") as scratch:
            host = "inprocess" if config.engine == "inprocess" else "supervised"
            import_module(f"secagg.experiments.{host}").run(config, Path(scratch), out, report)

    coordinator = party_folder(federation_in(out / STATE), COORDINATOR)
    return keeping_results(config, out, coordinator, execute, show, resume=resume)
