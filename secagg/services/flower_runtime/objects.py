"""The SuperLink's store of message parts, made to go by their content and not by a node's word.

Parts are shared by hash among all messages. As shipped, whoever first announces a part says what
its children are, so one node could spoil a message that the coordinator has yet to send.
"""

import itertools
from collections.abc import Iterator

from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import (
    get_object_children_ids_from_object_content,
    iterate_object_tree,
)
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supercore.object_store.object_store import NoObjectInStoreError

_DEEPEST = 5  # message, records, record, array, chunk
_MOST_PARTS = 2**16


class Objects(InMemoryObjectStore):
    """Flower's store of message parts."""

    def put(self, object_id: str, object_content: bytes) -> None:
        super().put(object_id, object_content)
        children = get_object_children_ids_from_object_content(object_content)
        with self.lock_store:
            entry = self.store[object_id]
            if children != entry.child_object_ids and all(each in self.store for each in children):
                for change, parts in ((-1, entry.child_object_ids), (1, children)):
                    for part in parts:
                        self.store[part].ref_count += change
                entry.child_object_ids = children

    def get_object_tree(self, object_id: str) -> ObjectTree:
        with self.lock_store:
            return self._tree(object_id, 1, itertools.count())

    def is_whole(self, object_id: str) -> bool:
        try:
            parts = iterate_object_tree(self.get_object_tree(object_id))
        except NoObjectInStoreError:
            return False
        return all(self.get(part.object_id) for part in parts)

    def _tree(self, object_id: str, depth: int, seen: Iterator[int]) -> ObjectTree:
        if object_id not in self.store or depth > _DEEPEST or next(seen) > _MOST_PARTS:
            raise NoObjectInStoreError("a message is missing a part, or has too many")
        entry = self.store[object_id]
        children = entry.child_object_ids if entry.is_available else []
        return ObjectTree(
            object_id=object_id, children=[self._tree(each, depth + 1, seen) for each in children]
        )
