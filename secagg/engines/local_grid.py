"""A Grid whose nodes are calls to a ClientApp in this process."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from secagg.services.flower_runtime.version import unsupported

_RUN_ID = 1
_FIRST_NODE_ID = 100  # clear of the ids that Flower reserves


class LocalGrid(Grid):
    """A node handles a message when its reply is pulled, so replies do not pile up in memory."""

    def __init__(self, app: ClientApp, nodes: int) -> None:
        _pose_as_server()
        self._app = app
        self._run = SimpleNamespace(run_id=_RUN_ID)
        self._queued: dict[str, Message] = {}
        self._contexts = {
            node: Context(
                _RUN_ID, node, {"partition-id": index, "num-partitions": nodes}, RecordDict(), {}
            )
            for index, node in enumerate(range(_FIRST_NODE_ID, _FIRST_NODE_ID + nodes))
        }

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = {uuid.uuid4().hex: _copy(message) for message in messages}
        self._queued.update(pushed)
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        messages = [self._queued.pop(message_id) for message_id in message_ids]
        return [self._app(each, self._contexts[each.metadata.dst_node_id]) for each in messages]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))


def _pose_as_server() -> None:
    """Flower makes no Message until its own runtime has said who sends, and has no public way."""
    with suppress(ImportError):
        from flwr.supercore.task_identity import TaskIdentity

        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, _RUN_ID, 1
    try:
        Message(RecordDict(), _FIRST_NODE_ID, "train")
    except RuntimeError as error:
        raise unsupported("the `inprocess` engine", ", which makes it no message") from error


def _copy(message: Message) -> Message:
    """Copy all but the arrays' data, which cannot be written to and may be a whole model."""
    records = message.content.array_records.values()
    return deepcopy(message, {id(a.data): a.data for record in records for a in record.values()})
