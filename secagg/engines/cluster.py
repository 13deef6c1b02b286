"""Ray for a simulation or a sweep: started on this machine, or an existing cluster."""

import logging
import math
import os
import secrets
import socket
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from secagg.config.schema import Config
from secagg.engines.switches import OFFLINE, THIS_MACHINE
from secagg.errors import ConfigError
from secagg.identity.evidence import software_evidence
from secagg.storage.disk import write_private
from secagg.transports.addresses import host_and_port

_CONNECT_SECONDS = 10
_CHECK_SECONDS = 300


def start_here() -> None:
    if not ray.is_initialized():
        ray.init(THIS_MACHINE, include_dashboard=False, **_settings())


def connect(address: str, out: Path, configs: Iterable[Config]) -> None:
    """Join the Ray at `address`. Raises unless each of its nodes can work on `configs` in `out`."""
    if address == THIS_MACHINE:
        start_here()
        return
    try:
        # Ray itself would go on trying for many minutes.
        socket.create_connection(host_and_port("--ray", address), _CONNECT_SECONDS).close()
    except OSError as error:
        cause = error.strerror or "no answer"
        raise ConfigError(f"--ray: cannot reach a cluster at {address}: {cause}") from None
    try:
        ray.init(address, **_settings())
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise ConfigError(f"--ray: cannot join the cluster at {address}: {error}") from None
    _require_shared(out, {path for config in configs for path in _inputs(config)})


def worker_resources() -> dict[str, float]:
    """Return what one worker takes: a core, and its share of the GPUs, or Ray would hide them."""
    whole = ray.cluster_resources()
    share = min(1.0, whole.get("GPU", 0) / whole.get("CPU", 1))
    return {"num_cpus": 1, "num_gpus": math.floor(share * 10_000) / 10_000}


def free_workers() -> int:
    """Return how many workers could start now, since others may be using the cluster."""
    free, share = ray.available_resources(), worker_resources()["num_gpus"]
    count = int(min(free.get("CPU", 0), free.get("GPU", 0) / share if share else math.inf))
    if not count:
        raise ConfigError("--ray: the cluster has no room for a worker: other jobs hold it all")
    return count


def _settings() -> dict[str, Any]:
    here = str(Path.cwd())

    def enter_folder() -> None:  # a task may open a file by a relative path
        with suppress(OSError):
            os.chdir(here)

    variables = OFFLINE | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment = {"env_vars": variables, "worker_process_setup_hook": enter_folder}
    return {"runtime_env": environment, "logging_level": logging.WARNING}


def _inputs(config: Config) -> set[str]:
    paths = (*map(config.data.path_at, range(config.sites)), config.model.init, config.task.file)
    return {str(path) for path in paths if path and Path(path).exists()}


def _require_shared(out: Path, inputs: Collection[str]) -> None:
    """A site's state is in `out`, and any node may take its next message."""
    probe, software = out / f".shared-{secrets.token_hex(8)}", software_evidence().measurement

    def fault(expected: bytes) -> str | None:
        if software_evidence().measurement != software:
            return "has another version of secagg"
        if missing := [path for path in sorted(inputs) if not Path(path).exists()]:
            return f"has no {missing[0]}: every node needs it, under the same path"
        if not probe.exists():
            return (
                f"does not see {out}: the nodes must share that folder, under the same path, so "
                "choose an --out on a shared file system"
            )
        if not os.access(probe, os.R_OK) or not os.access(out, os.W_OK):
            return f"cannot use {out}: start Ray as the user who runs secagg"
        if probe.read_bytes() != expected:
            return f"sees changes in {out} late: on NFS, mount it with lookupcache=none"
        return None

    try:
        for content in (b"first", b"replaced"):
            write_private(probe, content)
            _on_each_node(fault, content)
    finally:
        probe.unlink(missing_ok=True)


def _on_each_node(fault: Callable[[bytes], str | None], argument: bytes) -> None:
    check = ray.remote(num_cpus=0, max_retries=0)(fault)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    answers = [check.options(scheduling_strategy=place).remote(argument) for place in places]
    if not answers:
        raise ConfigError("--ray: no node of the cluster offers a core")
    for node, answer in zip(nodes, answers, strict=True):
        try:
            found = ray.get(answer, timeout=_CHECK_SECONDS)
        except RayError as error:
            found = f"cannot run secagg: {str(error).strip().splitlines()[-1]}"
        if found:
            raise ConfigError(f"--ray: the node at {node['NodeManagerAddress']} {found}")
