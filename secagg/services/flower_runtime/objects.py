"""The SuperLink's store of message parts, made to go by their content and not by a node's word.

Parts are shared by hash among all messages. As shipped, whoever first announces a part says what
its children are, so one node could spoil a message that the coordinator has yet to send.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from secagg.services.flower_runtime.version import flower_internals

with flower_internals():
    from flwr.proto.message_pb2 import ObjectTree
    from flwr.supercore.inflatable.inflatable_object import (
        get_object_children_ids_from_object_content,
        get_object_head_values_from_object_content,
        iterate_object_tree,
    )
    from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
    from flwr.supercore.object_store.object_store import NoObjectInStoreError

_DEEPEST = 5  # message, records, record, array, chunk
_MOST_PARTS = 2**16
_MOST_REPEATED_BYTES = 2**14  # two short records of one reply may be alike


class Objects(InMemoryObjectStore):
    """Flower's store of message parts."""

    def preregister(self, run_id: int, object_tree: ObjectTree) -> list[str]:
        with self.lock_store:
            missing = super().preregister(run_id, object_tree)
            for part in iterate_object_tree(object_tree):
                self._correct(part.object_id)
            return missing

    def put(self, object_id: str, object_content: bytes) -> None:
        super().put(object_id, object_content)
        with self.lock_store:
            self._correct(object_id)

    def get_object_tree(self, object_id: str) -> ObjectTree:
        with self.lock_store:
            return self._tree(object_id, 1, itertools.count())

    def is_whole(self, object_id: str) -> bool:
        try:
            parts = iterate_object_tree(self.get_object_tree(object_id))
        except NoObjectInStoreError:
            return False
        return all(self.get(part.object_id) for part in parts)

    def is_safe_to_unpack(self, object_id: str) -> bool:
        """Whether a message is whole, and names no part so often that it would outgrow a quota."""
        seen, repeated, waiting = set(), 0, [object_id]
        with self.lock_store:
            while waiting:
                if not (content := self.get(part := waiting.pop())):
                    return False
                repeated += len(content) * (part in seen)
                seen.add(part)
                kind, children, _ = get_object_head_values_from_object_content(content)
                if (
                    repeated > _MOST_REPEATED_BYTES
                    or children != self.store[part].child_object_ids
                    or (kind == "Array" and not _names_each_chunk_once(content, len(children)))
                ):
                    return False
                waiting += children
            return self.is_whole(object_id)

    def keep_only(self, messages: Iterable[str]) -> None:
        """Free every part of no such message. Counts cannot: false children can form a ring."""
        with self.lock_store:
            kept: dict[str, Any] = {}
            waiting = list(messages)
            while waiting:
                if (part := waiting.pop()) in self.store and part not in kept:
                    kept[part] = self.store[part]
                    waiting += kept[part].child_object_ids
            parents = Counter(part for entry in kept.values() for part in entry.child_object_ids)
            for part, entry in kept.items():
                entry.ref_count = parents[part]
            self.store = kept
            for parts in self.run_objects_mapping.values():
                parts.intersection_update(kept)

    def _correct(self, object_id: str) -> None:
        """Give a part the children that its content names, once it and they are there."""
        if (entry := self.store.get(object_id)) and entry.is_available:
            children = get_object_children_ids_from_object_content(entry.content)
            if children != entry.child_object_ids and all(each in self.store for each in children):
                for change, parts in ((-1, entry.child_object_ids), (1, children)):
                    for part in parts:
                        self.store[part].ref_count += change
                entry.child_object_ids = children

    def _tree(self, object_id: str, depth: int, seen: Iterator[int]) -> ObjectTree:
        if object_id not in self.store or depth > _DEEPEST or next(seen) > _MOST_PARTS:
            raise NoObjectInStoreError("a message is missing a part, or has too many")
        entry = self.store[object_id]
        children = entry.child_object_ids if entry.is_available else []
        return ObjectTree(
            object_id=object_id, children=[self._tree(each, depth + 1, seen) for each in children]
        )


def _names_each_chunk_once(array: bytes, chunks: int) -> bool:
    """The chunks of a hidden upload are never alike."""
    try:
        order = json.loads(array.partition(b"\0")[2].decode())["arraychunk_ids"]
    except (ValueError, TypeError, LookupError, RecursionError):
        return False
    return bool(order == list(range(chunks)))
