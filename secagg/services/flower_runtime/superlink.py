"""Flower's SuperLink as an ASGI app, with the few changes that let a site die and come back."""

import sys
from collections import Counter
from collections.abc import Callable, Collection
from http import HTTPStatus
from pathlib import Path
from typing import Any

from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.supercore.constant import NodeStatus
from flwr.superlink.cli.flower_superlink import (
    SuperLinkLifespan,
    _parse_superlink_lifespan_config,
)
from flwr.superlink.main import create_app
from flwr.superlink.servicer.fleet import fleet_handlers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from secagg.services.flower_runtime.objects import Objects

_MOST_LOSSES = 3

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

    def __init__(
        self, certificate: Path, key: Path, connecting: Callable[[bytes, bool], None]
    ) -> None:
        sys.argv[1:] = [
            *("--enable-supernode-auth", "--isolation", "process", "--ssl-keyfile", str(key)),
            *("--ssl-certfile", str(certificate), "--ssl-ca-certfile", str(certificate)),
        ]
        app = create_app(_parse_superlink_lifespan_config(), SuperLinkLifespan)
        _spare_control_middleware(app)
        self.app: ASGIApp = app
        self._connecting = connecting
        self._losses: Counter[str] = Counter()
        self._state: Any = app.state.linkstate_factory.state()
        self._objects = self._state.object_store
        self._objects.__class__ = Objects
        self._push = fleet_handlers.push_messages
        vars(fleet_handlers)["push_messages"] = self._push_own_reply
        self._activate, self._replies = fleet_handlers.activate_node, self._state.get_message_res
        self._instructions = self._state.get_message_ins
        vars(fleet_handlers)["activate_node"] = self._activate_anew
        self._state.get_message_res = self._whole_replies
        self._state.get_message_ins = self._whole_instructions

    def connected(self) -> set[bytes]:
        return {node.public_key for node in self._state.get_node_info(statuses=[NodeStatus.ONLINE])}

    def has_message_for(self, key: bytes) -> bool:
        return self._has_whole_message(self._state.get_node_id_by_public_key(key))

    def drop_all_but(self, keys: Collection[bytes]) -> None:
        for key in self.connected().difference(keys):
            self._state.deactivate_node(self._state.get_node_id_by_public_key(key))

    def _push_own_reply(self, request: Any, state: Any) -> Any:
        """Flower would take a node's word for the sender, even that it is the coordinator."""
        sent = [message.metadata for message in request.messages_list]
        if [(each.src_node_id, bool(each.reply_to_message_id)) for each in sent] != [
            (request.node.node_id, True)
        ]:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "a node may send only its own reply")
        return self._push(request, state)

    def _activate_anew(self, request: Any, state: Any) -> Any:
        """A new node id for each start, so that nobody awaits a reply that died with the last."""
        key = request.public_key
        with state.lock:
            self._connecting(key, contested := key in self.connected())
            if not contested:
                if (earlier := state.get_node_id_by_public_key(key)) is not None:
                    state.delete_node(NOOP_FLWR_AID, earlier)
                    del state.node_public_key_to_node_id[key]
                state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0)
            return self._activate(request, state)

    def _whole_instructions(self, node_id: int, *args: Any, **kwargs: Any) -> Any:
        """A message is announced before its parts arrive, and a pull that misses them sleeps."""
        self._offer_again(node_id)
        return (
            self._instructions(node_id, *args, **kwargs) if self._has_whole_message(node_id) else []
        )

    def _offer_again(self, node_id: int) -> None:
        """A node pulls only when it is idle, so what it has not confirmed was lost on the way."""
        with self._state.lock:
            waiting = self._state.message_ins_store
            self._losses = Counter({each: n for each, n in self._losses.items() if each in waiting})
            for message_id, message in waiting.items():
                if (
                    message.metadata.dst_node_id == node_id
                    and message.metadata.delivered_at
                    and self._losses[message_id] < _MOST_LOSSES
                    and self._objects.is_whole(message_id)  # a confirmation deletes its parts
                ):
                    self._losses[message_id] += 1
                    message.metadata.delivered_at = ""

    def _whole_replies(self, message_ids: set[str], run_id: int) -> Any:
        """Flower would hold up every other site's reply, waiting for the rest of a dead one's."""
        state = self._state
        with state.lock:
            replies = state.message_ins_id_to_message_res_id
            given = {each: replies[each] for each in message_ids & replies.keys()}
            parts = {
                each: replies.pop(each) for each in given if not self._objects.is_whole(given[each])
            }
            try:
                return self._replies(message_ids, run_id)
            finally:
                replies.update(parts)

    def _has_whole_message(self, node_id: int | None) -> bool:
        with self._state.lock:
            return any(
                message.metadata.dst_node_id == node_id
                and not message.metadata.delivered_at
                and self._objects.is_whole(message_id)
                for message_id, message in self._state.message_ins_store.items()
            )


def _spare_control_middleware(app: Any) -> None:
    """Layers that act only on control routes or an event log took half of every request's time."""
    whole = app.build_middleware_stack()
    app.user_middleware = [
        layer
        for layer in app.user_middleware
        if not layer.cls.__name__.startswith(("Control", "FleetEventLog"))
    ]
    lean = app.build_middleware_stack()

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        stack = lean if scope["path"].startswith(("/v1/fleet/", "/v1/runtime/")) else whole
        await stack(scope, receive, send)

    app.middleware_stack = choose
