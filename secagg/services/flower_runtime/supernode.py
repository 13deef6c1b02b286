"""Flower's SuperNode, with a resident executor that runs only the app that it was given.

As shipped, a SuperNode starts a process for each message and runs whatever code the server sent.
"""

import ssl
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any, NoReturn

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context, Message
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, ISOLATION_MODE_PROCESS
from flwr.supercore import heartbeat
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.retry import RetryInvoker, exponential
from flwr.supercore.run import RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode import fleet_http_connection
from flwr.supernode import start_client_internal as node
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.nodestate import NodeStateFactory

from secagg.enrolment.tls import BAD_CERTIFICATE

Handler = Callable[[Message, Context], Message]
Push = Callable[[int, str, str, bytes], None]
Listener = Callable[[bool, str], None]  # is told whether the node is connected, and in words

_POLL_SECONDS = 0.02  # the coordinator holds back an empty answer, so this is seldom all the wait
_LONGEST_RETRY_SECONDS = 3
# Each tensor is two parts, and each part a request. Flower would make two at a time.
_PARTS_AT_ONCE = 16
_LONG_PART_BYTES = 2**18
_IDLE_SECONDS = 60  # a new connection costs two round trips; the coordinator keeps one for 75 s
_FROM_A_PROXY = (502, 503, 504)


class _Refused(httpx.TransportError):
    """The SuperLink does not know this connection. Flower would end the process."""


def run_supernode(
    address: str,
    trust: Callable[[], ssl.SSLContext],
    key: ec.EllipticCurvePrivateKey,
    handle: Handler,
    listener: Listener,
) -> NoReturn:
    """Answer the SuperLink's messages, and connect again whenever it is lost."""
    _adapt(trust, handle, listener)
    while True:
        with suppress(_Refused):
            node.start_client_internal(
                state_factory=NodeStateFactory(ObjectStoreFactory()),
                server_address=address,
                node_config={},
                insecure=False,
                authentication_keys=(key, key.public_key()),
                isolation=ISOLATION_MODE_PROCESS,
            )
        time.sleep(1)


def _adapt(trust: Callable[[], ssl.SSLContext], handle: Handler, listener: Listener) -> None:
    push_replies, news = vars(node)["_push_messages"], _News(listener)

    def execute_and_push(push_object: Push, **arguments: Any) -> None:
        _execute(arguments["state"], arguments["object_store"], handle)
        push_replies(push_object=_two_long_parts_at_most(push_object), **arguments)

    def connect(address: str, *_: object, interceptors: Sequence[Any]) -> FleetHttpClient:
        context = trust()
        client = FleetHttpClient(
            f"https://{address}", interceptors=[*interceptors, news], verify=context
        )
        client._client = httpx.Client(
            verify=context,
            timeout=client._client.timeout,
            limits=httpx.Limits(keepalive_expiry=_IDLE_SECONDS),
            follow_redirects=False,  # or the server could aim requests inside the site
        )
        return client

    def refuse(*_: object) -> NoReturn:
        raise _Refused("")

    _replace(
        node,
        _push_messages=execute_and_push,
        get_fused_config_from_fab=lambda *_: {},  # so the server's bundle is never even opened
        register_signal_handlers=lambda **_: None,
        time=SimpleNamespace(sleep=lambda _: time.sleep(_POLL_SECONDS)),
    )
    _replace(
        fleet_http_connection,
        FleetHttpClient=SimpleNamespace(from_server_address=connect),
        make_simple_http_retry_invoker=_retrying,
        flwr_exit=refuse,
        HEARTBEAT_DEFAULT_INTERVAL=HEARTBEAT_MIN_INTERVAL,
    )
    _replace(inflatable_utils, get_num_workers=lambda _: _PARTS_AT_ONCE)
    _replace(
        heartbeat,
        HEARTBEAT_DEFAULT_INTERVAL=HEARTBEAT_MIN_INTERVAL,
        exponential=lambda **_: exponential(max_delay=_LONGEST_RETRY_SECONDS),
    )


def _two_long_parts_at_most(push: Push) -> Push:
    """On a slow link, more would not arrive before their requests' signatures expire."""
    turns = threading.Semaphore(2)

    def pushing(run: int, session: str, part: str, content: bytes) -> None:
        with turns if len(content) > _LONG_PART_BYTES else nullcontext():
            push(run, session, part, content)

    return pushing


def _replace(module: object, **names: object) -> None:
    for name, value in names.items():
        getattr(module, name)  # raises if Flower has renamed it
        setattr(module, name, value)


def _retrying() -> RetryInvoker:
    return RetryInvoker(
        lambda: exponential(max_delay=_LONGEST_RETRY_SECONDS),
        httpx.TransportError,
        max_tries=None,
        max_time=None,
        should_giveup=lambda error: isinstance(error, _Refused),
    )


def _execute(state: Any, store: Any, handle: Handler) -> None:
    # Flower keeps a message whose run was stopped while its parts were on their way.
    *stale, waiting = state.get_messages_legacy(is_reply=False)
    for each in stale:
        state.delete_messages(message_ids=[each.metadata.message_id])
        store.delete(each.metadata.message_id)
    message_id, run_id = waiting.metadata.message_id, waiting.metadata.run_id
    state.record_message_processing_start(message_id)
    parts = (tree.object_id for tree in iterate_object_tree(store.get_object_tree(message_id)))
    message: Any = inflate_object_from_contents(
        message_id, {part: store.get(part) for part in parts}
    )
    store.delete(message_id)
    vars(message.metadata)["_message_id"] = message_id
    TaskIdentity.task_id, TaskIdentity.run_id = next(iter(state.task_store)), run_id
    TaskIdentity.node_id = state.get_node_id()
    state.task_store.clear()
    reply = handle(message, state.get_run_series_context(state.get_run(run_id).series_id))
    state.record_message_processing_end(message_id)
    vars(node)["_insert_message"](reply, state, store)


class _News:
    """Tells of each change in the connection once, in words that an operator can act on."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._last = listener, ""

    def intercept(self, context: Any, call_next: Callable[[Any], httpx.Response]) -> httpx.Response:
        try:
            response = call_next(context)
            if response.status_code in _FROM_A_PROXY:
                raise httpx.ProxyError("a proxy cannot reach the coordinator")
        except httpx.TransportError as error:
            if BAD_CERTIFICATE in str(error):
                self._tell("the server's certificate is not the coordinator's; trying again")
                raise _Refused("") from None  # the next connection reads the pinned one anew
            self._tell("the coordinator cannot be reached; trying again")
            raise
        if response.is_success:
            self._tell("connected to the coordinator", connected=True)
            return response
        if context.rpc_method.endswith("/ActivateNode"):
            self._tell(
                "the coordinator does not admit this site or relay: `secagg site check` or "
                "`secagg relay check` says why"
                if response.status_code == httpx.codes.UNAUTHORIZED
                else "the coordinator still has another connection with this key; waiting"
            )
        elif response.status_code == httpx.codes.FORBIDDEN:
            raise RunNotRunningException
        raise _Refused("the coordinator has dropped this connection")

    def _tell(self, news: str, *, connected: bool = False) -> None:
        if news != self._last:
            self._last = news
            self._listener(connected, news)
