"""The `simulation` engine: Flower's own, on Ray."""

import math
import os
from typing import Any

import torch
from flwr.simulation import run_simulation

from secagg.engines.apps import Apps


def serve(apps: Apps) -> None:
    # Ray hides the GPUs from a worker that has no share in them. There is one worker to a core.
    share = min(1.0, torch.cuda.device_count() / (os.cpu_count() or 1))
    backend: dict[str, dict[str, Any]] = {
        "init_args": {"address": "local"},  # never a cluster that happens to be running
        "client_resources": {"num_cpus": 1, "num_gpus": math.floor(share * 10_000) / 10_000},
    }
    run_simulation(apps.server, apps.client, apps.job.config.sites, backend_config=backend)
