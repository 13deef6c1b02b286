"""Flower's SuperLink as an ASGI app, with the few changes that let a site die and come back."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.supercore.constant import NodeStatus
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.object_store.object_store import NoObjectInStoreError
from flwr.superlink.cli.flower_superlink import (
    SuperLinkLifespan,
    _parse_superlink_lifespan_config,
)
from flwr.superlink.main import create_app
from flwr.superlink.servicer.fleet import fleet_handlers
from starlette.types import ASGIApp

PULL_ROUTE = "/v1/fleet/pull-messages"
FLEET_ROUTES = frozenset(
    f"/v1/fleet/{name}"
    for name in (
        *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
        *("pull-messages", "push-messages", "pull-object", "push-object"),
        "confirm-message-received",
    )
)


class SuperLink:
    """Flower checks each node's signature. Which keys may come this far is the gate's to say."""

    def __init__(self, certificate: Path, key: Path, contested: Callable[[bytes], None]) -> None:
        sys.argv[1:] = [
            *("--enable-supernode-auth", "--isolation", "process", "--ssl-keyfile", str(key)),
            *("--ssl-certfile", str(certificate), "--ssl-ca-certfile", str(certificate)),
        ]
        app = create_app(_parse_superlink_lifespan_config(), SuperLinkLifespan)
        self.app: ASGIApp = app
        self._contested = contested
        self._state: Any = app.state.linkstate_factory.state()
        self._activate, self._replies = fleet_handlers.activate_node, self._state.get_message_res
        self._instructions = self._state.get_message_ins
        vars(fleet_handlers)["activate_node"] = self._activate_anew
        self._state.get_message_res = self._whole_replies
        self._state.get_message_ins = self._whole_instructions

    def connected(self) -> set[bytes]:
        return {node.public_key for node in self._state.get_node_info(statuses=[NodeStatus.ONLINE])}

    def has_message_for(self, key: bytes) -> bool:
        return self._has_whole_message(self._state.get_node_id_by_public_key(key))

    def _activate_anew(self, request: Any, state: Any) -> Any:
        """A new node id for each start, so that nobody awaits a reply that died with the last."""
        key = request.public_key
        with state.lock:
            if key in self.connected():
                self._contested(key)
            else:
                if (earlier := state.get_node_id_by_public_key(key)) is not None:
                    state.delete_node(NOOP_FLWR_AID, earlier)
                    del state.node_public_key_to_node_id[key]
                state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0)
            return self._activate(request, state)

    def _whole_instructions(self, node_id: int, *args: Any, **kwargs: Any) -> Any:
        """A message is announced before its parts arrive, and a pull that misses them sleeps."""
        return (
            self._instructions(node_id, *args, **kwargs) if self._has_whole_message(node_id) else []
        )

    def _whole_replies(self, message_ids: set[str], run_id: int) -> Any:
        """Flower would hold up every other site's reply, waiting for the rest of a dead one's."""
        state = self._state
        with state.lock:
            replies = state.message_ins_id_to_message_res_id
            given = {each: replies[each] for each in message_ids & replies.keys()}
            parts = {each: replies.pop(each) for each in given if not self._is_whole(given[each])}
            try:
                return self._replies(message_ids, run_id)
            finally:
                replies.update(parts)

    def _has_whole_message(self, node_id: int | None) -> bool:
        with self._state.lock:
            return any(
                message.metadata.dst_node_id == node_id
                and not message.metadata.delivered_at
                and self._is_whole(message_id)
                for message_id, message in self._state.message_ins_store.items()
            )

    def _is_whole(self, message_id: str) -> bool:
        store = self._state.object_store
        try:
            trees = iterate_object_tree(store.get_object_tree(message_id))
        except NoObjectInStoreError:
            return False
        return all(store.get(tree.object_id) for tree in trees)
