"""The `simulation` engine: Flower's own, on Ray."""

from contextlib import suppress
from typing import Any

from flwr.simulation import run_simulation

from secagg.engines import cluster
from secagg.engines.apps import Apps


def serve(apps: Apps) -> None:
    cluster.start_here()  # unless the worker has joined a cluster
    sites = apps.job.config.sites
    workers = min(sites, cluster.free_workers())
    # Flower would start one for every core of the cluster, and wait for those that others hold.
    with suppress(ImportError):
        from flwr.simulation.ray_transport import ray_actor

        vars(ray_actor)["pool_size_from_resources"] = lambda resources: workers
    backend: dict[str, dict[str, Any]] = {"client_resources": cluster.worker_resources()}
    run_simulation(apps.server, apps.client, sites, backend_config=backend)
