"""The `inprocess` engine: the same two apps as on Flower's engines, called directly."""

from pathlib import Path

from flwr.app import Context, RecordDict

from secagg.config.schema import Config
from secagg.engines.apps import prepared_apps
from secagg.engines.local_grid import LocalGrid
from secagg.runs.lifecycle import Report, logging_to


def run(config: Config, scratch: Path, out: Path, report: Report) -> None:
    with logging_to(out), prepared_apps(config, scratch, out, report) as apps:
        grid = LocalGrid(apps.client, config.sites)
        apps.server(grid, Context(grid.run.run_id, 0, {}, RecordDict(), {}))
