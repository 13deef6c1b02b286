"""Flower's SuperLink as an ASGI app, with the few changes that let a site die and come back."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from secagg.services.flower_runtime.mailbox import Mailbox
from secagg.services.flower_runtime.server_run import STEP_ROUTE
from secagg.services.flower_runtime.version import flower_internals

with flower_internals():
    from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
    from flwr.proto.fleet_pb2 import PushMessagesResponse
    from flwr.supercore.constant import NodeStatus
    from flwr.superlink.main import create_app
    from flwr.superlink.servicer.fleet import fleet_handlers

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

    def __init__(self, connecting: Callable[[bytes, bool], None]) -> None:
        self._connecting = connecting
        for setting in ("FLWR_DATABASE", "FLWR_ENABLE_EVENT_LOG"):  # meant for another SuperLink
            os.environ.pop(setting, None)
        with flower_internals():
            self._flower = create_app()
            self._flower.state.enable_supernode_auth = True
            _spare_control_middleware(self._flower)
            self._state: Any = self._flower.state.linkstate_factory.state()
            self._mailbox = Mailbox(self._state)
            self._push, self._activate = fleet_handlers.push_messages, fleet_handlers.activate_node
        vars(fleet_handlers).update(
            push_messages=self._push_own_reply, activate_node=self._activate_anew
        )

    async def app(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == STEP_ROUTE:
            await run_in_threadpool(self._mailbox.end_step, await Request(scope, receive).json())
            await Response()(scope, receive, send)
        else:
            await self._flower(scope, receive, send)

    def connected(self) -> set[bytes]:
        return {node.public_key for node in self._state.get_node_info(statuses=[NodeStatus.ONLINE])}

    def has_message_for(self, key: bytes) -> bool:
        return self._mailbox.has_request_for(self._state.get_node_id_by_public_key(key))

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
        if self._mailbox.awaits(sent[0].reply_to_message_id):
            # Flower keeps some of a malformed push, and the gate charges for none that fails.
            with suppress(ValueError, TypeError, LookupError):
                return self._push(request, state)
        return PushMessagesResponse()  # which asks for no part

    def _activate_anew(self, request: Any, state: Any) -> Any:
        """A new node id for each start, so that nobody awaits a reply that died with the last."""
        key = request.public_key
        with state.lock:
            self._connecting(key, contested := key in self.connected())
            if not contested:
                # Flower's own way to delete a node keeps its record, and its key, for good.
                if earlier := state.node_public_key_to_node_id.pop(key, None):
                    del state.nodes[earlier]
                    state.owner_to_node_ids[NOOP_FLWR_AID].remove(earlier)
                state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0)
            return self._activate(request, state)


def _spare_control_middleware(app: Any) -> None:
    """Layers that act only on control routes or an event log would slow every node's request."""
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
