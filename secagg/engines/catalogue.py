"""Which engine a config names. Importing one takes seconds, so only the chosen one is."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from secagg.config.schema import Config
from secagg.runs.lifecycle import Report

if TYPE_CHECKING:
    from secagg.engines.apps import Apps

# It is given a scratch folder and the folder of results, and reports each round as it ends.
Engine = Callable[[Config, Path, Path, Report], None]


def engine_of(config: Config, ray: str) -> Engine:
    if config.baseline:
        from secagg.engines.baselines import run
    elif config.engine == "inprocess":
        from secagg.engines.inprocess import run
    else:
        from secagg.engines import supervised

        return partial(supervised.run, ray=ray)
    return run


def serve_in_worker(apps: "Apps") -> None:
    """Run the two apps on an engine that starts processes. `supervised` watches this call."""
    if apps.job.config.engine == "local":
        from secagg.engines import local

        local.serve(apps)
    else:
        from secagg.engines import simulation

        simulation.serve(apps)
