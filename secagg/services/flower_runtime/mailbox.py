"""The requests and replies that a SuperLink holds: which may be handed over, and for how long."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from secagg.services.flower_runtime.objects import Objects

_MOST_LOSSES = 3


class Mailbox:
    """Stands in for two methods of Flower's link state, and frees what a step leaves behind."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._requests: dict[str, Any] = state.message_ins_store
        self._reply_ids: dict[str, str] = state.message_ins_id_to_message_res_id
        self._objects = state.object_store
        self._objects.__class__ = Objects
        self._losses: Counter[str] = Counter()
        self._late: set[str] = set()  # requests that are still offered, and no longer awaited
        self._pulled: dict[str, str] = {}  # by request, the replies whose parts are being fetched
        self._idle_sessions: set[str] = set()
        self._get_requests, state.get_message_ins = state.get_message_ins, self._whole_requests
        self._get_replies, state.get_message_res = state.get_message_res, self._whole_replies

    def has_request_for(self, node_id: int | None) -> bool:
        with self._state.lock:
            return any(
                request.metadata.dst_node_id == node_id
                and not request.metadata.delivered_at
                and self._objects.is_whole(request_id)
                for request_id, request in self._requests.items()
            )

    def awaits(self, request_id: str) -> bool:
        return request_id in self._requests and request_id not in self._late

    def end_step(self, request_ids: Collection[str] | None) -> None:
        """Free all that was pushed in reply to these requests, or to any if they are `None`.

        Flower would keep it until the run ends, and some of it for good. A node that is late can
        still fetch the last of its requests, which may tell it to erase its update.
        """
        state = self._state
        with state.lock:
            over = {*self._requests, *self._pulled} if request_ids is None else set(request_ids)
            late = [each for each in self._requests if each in over or each in self._late]
            last = {self._requests[each].metadata.dst_node_id: each for each in late}
            self._late = {
                each
                for node_id, each in last.items()
                if node_id in state.nodes and self._objects.is_whole(each)
            }
            for each in self._late & self._reply_ids.keys():
                del state.message_res_store[self._reply_ids.pop(each)]
            state.delete_messages(set(late) - self._late)
            self._pulled = {each: reply for each, reply in self._pulled.items() if each not in over}
            needed = {*self._requests, *self._reply_ids.values(), *self._pulled.values()}
            self._close_sessions_without(needed)
            self._objects.keep_only(needed)

    def _close_sessions_without(self, needed: set[str]) -> None:
        """A session lists the parts of one push. One that lists none yet gets a step's grace."""
        with self._state._lock_object_push_sessions:
            graced, self._idle_sessions = self._idle_sessions, set()
            for name, session in list(self._state._object_push_sessions.items()):
                if not session.root_object_ids and name not in graced:
                    self._idle_sessions.add(name)
                elif not session.root_object_ids & needed:
                    self._state._cleanup_push_session(name, cleanup_messages=False)

    def _whole_requests(self, node_id: int, *args: Any, **kwargs: Any) -> Any:
        """A request is announced before its parts arrive, and a node must not miss them."""
        self._offer_again(node_id)
        return self._get_requests(node_id, *args, **kwargs) if self.has_request_for(node_id) else []

    def _offer_again(self, node_id: int) -> None:
        """A node pulls only when it is idle, so what it has not confirmed was lost on the way."""
        with self._state.lock:
            waiting = self._requests
            self._losses = Counter({each: n for each, n in self._losses.items() if each in waiting})
            for request_id, request in waiting.items():
                if (
                    request.metadata.dst_node_id == node_id
                    and request.metadata.delivered_at
                    and self._losses[request_id] < _MOST_LOSSES
                    and self._objects.is_whole(request_id)  # a confirmation deletes its parts
                ):
                    self._losses[request_id] += 1
                    request.metadata.delivered_at = ""

    def _whole_replies(self, message_ids: set[str], run_id: int) -> Any:
        """Flower would hold up every other site's reply, waiting for the rest of a dead one's."""
        with self._state.lock:
            partial = {
                each: self._reply_ids.pop(each)
                for each in message_ids & self._reply_ids.keys()
                if not self._objects.is_safe_to_unpack(self._reply_ids[each])
            }
            try:
                replies = self._get_replies(message_ids, run_id)
            finally:
                self._reply_ids.update(partial)
            for reply in replies:
                self._pulled[reply.metadata.reply_to_message_id] = reply.metadata.message_id
            return replies
