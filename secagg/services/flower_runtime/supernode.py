"""A party's node: a client of the SuperLink's Fleet API, which runs only the app that it was given.

Flower's own SuperNode starts a process for each message, and runs whatever code the server sent.
"""

import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn, cast

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Message, Metadata, RecordDict

from secagg.enrolment.tls import BAD_CERTIFICATE
from secagg.errors import logger
from secagg.services.flower_runtime.node_auth import public_pem, signed_headers
from secagg.services.flower_runtime.version import flower_internals

with flower_internals():
    from flwr.app.message import remove_content_from_message
    from flwr.common.serde import message_to_proto
    from flwr.proto import fleet_pb2 as fleet
    from flwr.proto import message_pb2 as parts
    from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
    from flwr.proto.node_pb2 import Node
    from flwr.supercore.inflatable.inflatable_object import (
        get_all_nested_objects,
        get_object_tree,
        iterate_object_tree,
        no_object_id_recompute,
    )
    from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

Handler = Callable[[Message, Context], Message]
Listener = Callable[[bool, str], None]  # is told whether the node is connected, and in words

_POLL_SECONDS = 0.02  # the coordinator holds back an empty answer, so this is seldom all the wait
_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 3
_PROMISED_BEAT_SECONDS = 10  # Flower's least; a node that is silent for two of these has vanished
_BEAT_SECONDS = 4
_PARTS_AT_ONCE = 16  # each record of a message is a part, and each part a request
_LONG_PART_BYTES = 2**18
_ANSWER_SECONDS = 30
_IDLE_SECONDS = 60  # a new connection costs two round trips; the coordinator keeps one for 75 s
_FROM_A_PROXY = (502, 503, 504)
_PROTOBUF = dict.fromkeys(("content-type", "accept"), "application/protobuf")


class _Refused(Exception):
    """This connection is over, and the node needs another."""


class _Gone(Exception):
    """A message is no longer to be had or answered, as when its run was stopped."""


def run_supernode(
    address: str,
    trust: Callable[[], ssl.SSLContext],
    key: ec.EllipticCurvePrivateKey,
    handle: Handler,
    listener: Listener,
) -> NoReturn:
    """Answer the SuperLink's messages, and connect again whenever it is lost."""
    last = ""

    def tell(connected: bool, news: str) -> None:
        nonlocal last
        if news != last:
            last = news
            listener(connected, news)

    while True:
        with httpx.Client(
            base_url=f"https://{address}/v1/fleet/",
            verify=trust(),
            timeout=_ANSWER_SECONDS,
            limits=httpx.Limits(keepalive_expiry=_IDLE_SECONDS),
            follow_redirects=False,  # or the server could aim requests inside the site
        ) as http:
            try:
                _Connection(http, key, tell).serve(handle)
            except _Refused:
                pass
            except Exception:  # whatever the server sends, the site stays up
                logger.exception("secagg: a message could not be taken; connecting again")
        time.sleep(1)


class _Connection:
    """One node's life at the SuperLink, from its activation until it is refused."""

    def __init__(self, http: httpx.Client, key: ec.EllipticCurvePrivateKey, tell: Listener) -> None:
        self._http, self._key, self._tell = http, key, tell
        self._node = Node()
        self._threads = ThreadPoolExecutor(_PARTS_AT_ONCE)
        self._ended = threading.Event()

    def serve(self, handle: Handler) -> NoReturn:
        activation = fleet.ActivateNodeRequest(
            public_key=public_pem(self._key), heartbeat_interval=_PROMISED_BEAT_SECONDS
        )
        answer = fleet.ActivateNodeResponse.FromString(self._call("activate-node", activation))
        self._node.node_id = node_id = answer.node_id
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            while True:
                with suppress(_Gone):
                    request = self._receive()
                    context = Context(request.metadata.run_id, node_id, {}, RecordDict(), {})
                    # The receipt is a round trip for which nothing waits but the next pull.
                    receipt = self._threads.submit(self._confirm, request.metadata)
                    self._send(handle(request, context))
                    del request
                    receipt.result()
        finally:
            self._ended.set()
            self._threads.shutdown(wait=False, cancel_futures=True)
            with suppress(httpx.HTTPError):
                self._post("deactivate-node", fleet.DeactivateNodeRequest(node_id=node_id))

    def _beat(self) -> None:
        beat = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=_PROMISED_BEAT_SECONDS)
        while not self._ended.wait(_BEAT_SECONDS):
            with suppress(_Refused, _Gone, RuntimeError):  # the last if the client was just closed
                self._call("send-node-heartbeat", beat, timeout=_BEAT_SECONDS)

    def _receive(self) -> Message:
        pull = fleet.PullMessagesRequest(node=self._node)
        while not (offer := self._call("pull-messages", pull)):
            time.sleep(_POLL_SECONDS)
        offered = fleet.PullMessagesResponse.FromString(offer)
        run, tree = offered.messages_list[0].metadata.run_id, offered.message_object_trees[0]

        def fetch(part: str) -> tuple[str, bytes]:
            asked = parts.PullObjectRequest(node=self._node, run_id=run, object_id=part)
            given = parts.PullObjectResponse.FromString(self._call("pull-object", asked))
            if not given.object_available:
                raise _Gone
            return part, given.object_content

        wanted = {each.object_id for each in iterate_object_tree(tree)}
        contents = dict(self._threads.map(fetch, wanted))
        message = cast(Message, inflate_object_from_contents(tree.object_id, contents))
        vars(message.metadata)["_message_id"] = tree.object_id  # which its reply must name
        return message

    def _confirm(self, request: Metadata) -> None:
        receipt = parts.ConfirmMessageReceivedRequest(
            node=self._node, run_id=request.run_id, message_object_id=request.message_id
        )
        self._call("confirm-message-received", receipt)

    def _send(self, reply: Message) -> None:
        with no_object_id_recompute():
            tree, objects = get_object_tree(reply), get_all_nested_objects(reply)
            envelope = message_to_proto(remove_content_from_message(reply))
            envelope.metadata.message_id = tree.object_id
            push = fleet.PushMessagesRequest(
                node=self._node, messages_list=[envelope], message_object_trees=[tree]
            )
            wanted = fleet.PushMessagesResponse.FromString(self._call("push-messages", push))
            pushes = []
            for part in objects.keys() & wanted.objects_to_push:
                content = objects[part].deflate()
                request = parts.PushObjectRequest(
                    node=self._node,
                    run_id=reply.metadata.run_id,
                    session_id=wanted.session_id,
                    object_id=part,
                    object_content=content,
                )
                pushes.append(self._threads.submit(self._call, "push-object", request))
                # On a slow link, many long parts at once would outlast their signatures.
                if len(content) > _LONG_PART_BYTES:
                    pushes[-1].result()
        for each in pushes:
            each.result()

    def _call(self, route: str, request: Any, timeout: float = _ANSWER_SECONDS) -> bytes:
        """Return the body of the answer, asking again for as long as none comes."""
        pause = _RETRY_SECONDS
        while (answer := self._attempt(route, request, timeout)) is None:
            self._tell(False, "the coordinator cannot be reached; trying again")
            if self._ended.wait(pause):
                raise _Refused
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        if answer.is_success:
            self._tell(True, "connected to the coordinator")
            return answer.content
        if route == "activate-node":
            self._tell(
                False,
                "the coordinator does not admit this site or relay: `secagg site check` or "
                "`secagg relay check` says why"
                if answer.status_code == httpx.codes.UNAUTHORIZED
                else "the coordinator still has another connection with this key; waiting",
            )
        elif answer.status_code == httpx.codes.FORBIDDEN:
            raise _Gone
        elif answer.status_code != httpx.codes.UNAUTHORIZED:
            logger.warning("secagg: the coordinator refused %s (%d)", route, answer.status_code)
        raise _Refused

    def _attempt(self, route: str, request: Any, timeout: float) -> httpx.Response | None:
        try:
            answer = self._post(route, request, timeout)
        except httpx.TransportError as error:
            if BAD_CERTIFICATE not in str(error):
                return None
            self._tell(False, "the server's certificate is not the coordinator's; trying again")
            raise _Refused from None  # the next connection reads the pinned one anew
        return None if answer.status_code in _FROM_A_PROXY else answer

    def _post(self, route: str, request: Any, timeout: float = _BEAT_SECONDS) -> httpx.Response:
        headers, content = signed_headers(self._key) | _PROTOBUF, request.SerializeToString()
        return self._http.post(route, content=content, headers=headers, timeout=timeout)
