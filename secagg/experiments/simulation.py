"""The `simulation` engine: Flower's own, on Ray."""

from typing import Any

from flwr.simulation import run_simulation

from secagg.experiments.apps import Apps

_BACKEND: dict[str, dict[str, Any]] = {
    "init_args": {"address": "local"},  # never a cluster that happens to be running
    "client_resources": {"num_cpus": 1, "num_gpus": 0},
}


def serve(apps: Apps) -> None:
    run_simulation(apps.server, apps.client, apps.job.config.sites, backend_config=_BACKEND)
