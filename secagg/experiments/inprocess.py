"""The `inprocess` engine: the same two apps as on Flower's engines, called directly."""

import logging
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context, RecordDict

from secagg.experiments.apps import prepared_apps
from secagg.experiments.environment import LOG
from secagg.experiments.local_grid import LocalGrid
from secagg.training.config import Config
from secagg.training.results import RoundReport


def run(config: Config, scratch: Path, out: Path, report: Callable[[RoundReport], None]) -> None:
    logger = logging.getLogger("flwr")
    to_file = logging.FileHandler(out / LOG, encoding="utf-8")
    console, logger.handlers = logger.handlers, [to_file]
    try:
        with prepared_apps(config, scratch, out, report) as apps:
            grid = LocalGrid(apps.client, config.sites)
            apps.server(grid, Context(grid.run.run_id, 0, {}, RecordDict(), {}))
    finally:
        logger.handlers = console
        to_file.close()
