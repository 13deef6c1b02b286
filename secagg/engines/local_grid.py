"""A Grid whose nodes are calls to a ClientApp in this process."""

import uuid
from collections.abc import Iterable
from copy import deepcopy

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

_RUN_ID = 1
_FIRST_NODE_ID = 100  # clear of the ids that Flower reserves


class LocalGrid(Grid):
    """A node handles a message when its reply is pulled, so replies do not pile up in memory."""

    def __init__(self, app: ClientApp, nodes: int) -> None:
        # Flower reads these whenever a Message is made.
        TaskIdentity.task_id = 1
        TaskIdentity.run_id = _RUN_ID
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        self._app = app
        self._run = Run.create_empty(_RUN_ID)
        self._queued: dict[str, Message] = {}
        self._contexts = {
            node: Context(
                _RUN_ID, node, {"partition-id": index, "num-partitions": nodes}, RecordDict(), {}
            )
            for index, node in enumerate(range(_FIRST_NODE_ID, _FIRST_NODE_ID + nodes))
        }

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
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
        for message_id, message in pushed.items():
            vars(message.metadata)["_message_id"] = message_id  # as Flower's own grids set it
        self._queued.update(pushed)
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        messages = [self._queued.pop(message_id) for message_id in message_ids]
        return [self._app(each, self._contexts[each.metadata.dst_node_id]) for each in messages]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))


def _copy(message: Message) -> Message:
    """Copy all but the arrays' data, which cannot be written to and may be a whole model."""
    records = message.content.array_records.values()
    return deepcopy(message, {id(a.data): a.data for record in records for a in record.values()})
