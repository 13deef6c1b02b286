"""All that we use of Flower's private deployment API. A run on the `local` engine tests it.

Flower's own executors start a process for each message and run whatever code the server sent. These
stay resident and run only the app that they were given, so the server's bundle is never unpacked.
"""

import hashlib
import logging
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Error, Message
from flwr.cli.build import build_fab_from_files
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode, SubStatus
from flwr.common.serde import context_from_proto, run_from_proto
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fab_pb2 import Fab
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PullTaskInputRequest
from flwr.serverapp import ServerApp
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable.inflatable_utils import (
    pull_and_inflate_object_from_tree,
    pull_objects,
)
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.cli import flower_superlink
from flwr.superlink.grid.http_grid import HttpGrid
from flwr.supernode import start_client_internal
from flwr.supernode.cli import flower_supernode
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

_RETRY_SECONDS = 0.05
_IDLE_SECONDS = 1.0
_HASTE = 15  # a SuperNode sleeps 3 s between polls as shipped, and a round has five trips

# Flower starts no run without a bundle. This one holds no code.
_BUNDLE = b"""
[project]
name = "secagg"
version = "1.0.0"
[tool.flwr.app]
publisher = "secagg"
components = { serverapp = "unused:app", clientapp = "unused:app" }
"""

_message_waiting = threading.Event()
_log = logging.getLogger("flwr.secagg")


def run_superlink(arguments: Sequence[str]) -> None:
    sys.argv = ["flower-superlink", *arguments]
    flower_superlink()


def run_supernode(arguments: Sequence[str]) -> None:
    await_reply = start_client_internal._push_messages

    def wake_executor_and_await_reply(**arguments: Any) -> None:
        _message_waiting.set()
        await_reply(**arguments)

    vars(start_client_internal).update(
        time=SimpleNamespace(sleep=lambda seconds: time.sleep(seconds / _HASTE)),
        _push_messages=wake_executor_and_await_reply,
    )
    _retry_pulls_sooner()
    sys.argv = ["flower-supernode", *arguments]
    flower_supernode()


def start_run(address: str, certificate: bytes, nodes: Sequence[ec.EllipticCurvePublicKey]) -> None:
    with closing(ControlHttpClient.from_server_address(address, False, certificate, [])) as control:
        for key in nodes:
            control.RegisterNode(RegisterNodeRequest(public_key=public_key_to_bytes(key)))
        bundle = build_fab_from_files({"pyproject.toml": _BUNDLE})[0]
        fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        control.StartRun(StartRunRequest(fab=fab))


def execute_server_app(app: ServerApp, address: str, certificate: bytes, secret: Path) -> None:
    _retry_pulls_sooner()
    token = next(_tasks(address, certificate, secret, TaskType.SERVER_APP))
    grid = HttpGrid(address, root_certificates=certificate, token=token)
    with closing(grid), _heartbeat(grid._runtime_client):
        given = grid._runtime_client.PullTaskInput(PullTaskInputRequest())
        TaskIdentity.task_id = given.task_id
        TaskIdentity.run_id = given.run.run_id
        TaskIdentity.node_id = given.context.node_id
        grid.set_run(run_from_proto(given.run))
        app(grid, context_from_proto(given.context))


def execute_client_app(app: ClientApp, address: str, secret: Path) -> None:
    """Answer every message that the SuperNode at `address`, on loopback, hands over."""
    for token in _tasks(address, None, secret, TaskType.CLIENT_APP):
        interceptors = [RuntimeTokenHttpInterceptor(token)]
        with closing(
            RuntimeHttpClient.from_server_address(address, True, None, interceptors)
        ) as node:
            with _heartbeat(node):
                message, context, _, _ = pull_task_input(node)
                try:
                    reply = app(message, context)
                except Exception:  # the SuperNode takes no other message until this one is answered
                    _log.exception("secagg: no handler took this message")
                    reply = Message(
                        Error(ErrorCode.UNKNOWN, "no handler took it"), reply_to=message
                    )
                push_message(node, reply, context)
            push_task_output(node, context, SubStatus.COMPLETED, "")


def _retry_pulls_sooner() -> None:
    """A message is announced before its parts arrive, so the first pull of them often misses."""
    for pull in (pull_objects, pull_and_inflate_object_from_tree):
        pull.__kwdefaults__ = {**(pull.__kwdefaults__ or {}), "initial_backoff": _RETRY_SECONDS}


def _tasks(address: str, certificate: bytes | None, secret: Path, kind: TaskType) -> Iterator[str]:
    proof = SuperExecAuthHttpInterceptor(
        master_secret=secret.read_bytes(), protected_methods={"/flwr.proto.Runtime/AcquireTask"}
    )
    client = RuntimeHttpClient.from_server_address(
        address, certificate is None, certificate, [proof]
    )
    while True:
        try:
            token = client.AcquireTask(AcquireTaskRequest(supported_task_types=[kind])).token
        except httpx.TransportError:  # it is still starting
            token = ""
        if token:
            yield token
        else:
            _message_waiting.wait(_IDLE_SECONDS)
            _message_waiting.clear()


@contextmanager
def _heartbeat(client: RuntimeHttpClient) -> Iterator[None]:
    sender = HeartbeatSender(make_task_heartbeat_fn_http(client))
    sender.start()
    try:
        yield
    finally:
        sender.stop()
