"""A run on a SuperLink, with its ServerApp executed in this process."""

import hashlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import httpx
from flwr.serverapp import Grid

from secagg.services.flower_runtime.version import flower_internals

with flower_internals():
    from flwr.cli.build import build_fab_from_files
    from flwr.common.constant import Status
    from flwr.common.serde import run_from_proto
    from flwr.proto.control_pb2 import ListRunsRequest, StartRunRequest, StopRunRequest
    from flwr.proto.fab_pb2 import Fab
    from flwr.proto.runtime_pb2 import AcquireTaskRequest, PullTaskInputRequest
    from flwr.supercore.constant import TaskType
    from flwr.supercore.control import ControlHttpClient
    from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
    from flwr.supercore.runtime import RuntimeHttpClient
    from flwr.supercore.task_identity import TaskIdentity
    from flwr.superlink.grid.http_grid import HttpGrid

STEP_ROUTE = "/secagg/step-over"  # on the private port alone

# Flower starts no run without a bundle. This one holds no code.
_BUNDLE = b"""
[project]
name = "secagg"
version = "1.0.0"
[tool.flwr.app]
publisher = "secagg"
components = { serverapp = "unused:app", clientapp = "unused:app" }
"""


class _Grid(HttpGrid):
    """Flower's Grid, on our client, with a way to say that replies are no longer awaited."""

    def __init__(self, http: httpx.Client, token: str) -> None:
        super().__init__(http.base_url.netloc.decode(), insecure=True, token=token)
        self._http = self._runtime_client._client = http
        self._runtime_client._retry_invoker = None

    def end_step(self, message_ids: Collection[str] | None = None) -> None:
        """Have the SuperLink free what was pushed in reply to these messages, or to any."""
        ids = None if message_ids is None else list(message_ids)
        with suppress(httpx.TransportError):  # a SuperLink that is gone holds nothing
            self._http.post(STEP_ROUTE, content=json.dumps(ids)).raise_for_status()


@contextmanager
def new_run(http: httpx.Client) -> Iterator[Grid]:
    """`http` reaches the SuperLink's private port. Its errors pass through, and are not retried."""
    url = str(http.base_url)
    control, tasks = ControlHttpClient(url, verify=False), RuntimeHttpClient(url, verify=False)
    control._client = tasks._client = http
    _stop_runs(control)  # that a crash left
    bundle = build_fab_from_files({"pyproject.toml": _BUNDLE})[0]
    fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
    control.StartRun(StartRunRequest(fab=fab))
    token = tasks.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])).token
    grid = _Grid(http, token)
    grid.end_step()
    client = grid._runtime_client
    given = client.PullTaskInput(PullTaskInputRequest())
    TaskIdentity.task_id = given.task_id
    TaskIdentity.run_id = given.run.run_id
    TaskIdentity.node_id = given.context.node_id
    grid.set_run(run_from_proto(given.run))
    heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
    heartbeat.start()
    try:
        yield grid
    finally:
        if heartbeat.is_running:
            heartbeat.stop()
        with suppress(httpx.HTTPError):
            _stop_runs(control)
            grid.end_step()


def _stop_runs(control: ControlHttpClient) -> None:
    for run_id, run in control.ListRuns(ListRunsRequest()).run_dict.items():
        if run.status.status != Status.FINISHED:
            control.StopRun(StopRunRequest(run_id=run_id))
