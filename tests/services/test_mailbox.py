"""Flower's real SuperLink, with nodes that leave a reply unfinished, come late, or start again."""

import asyncio
import json
from types import SimpleNamespace

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Array, ConfigRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.message_pb2 import ObjectTree, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.inflatable.inflatable_object import (
    add_header_to_object_body,
    get_all_nested_objects,
    get_object_tree,
)
from flwr.superlink.grid.http_grid import push_objects
from flwr.superlink.servicer.fleet import fleet_handlers
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from secagg.services.flower_runtime.node_auth import public_pem
from secagg.services.flower_runtime.server_run import new_run
from secagg.services.flower_runtime.superlink import SuperLink
from secagg.transports.flower.records import record_of
from secagg.transports.flower.transport import round_trips


def note(text):
    return RecordDict({"note": ConfigRecord({"text": text})})


class Site:
    """Flower's own client of the Fleet API, a call at a time."""

    def __init__(self, http):
        key = ec.generate_private_key(ec.SECP256R1())
        signing = NodeAuthHttpInterceptor(key, key.public_key())
        self.key, self.fleet = public_pem(key), FleetHttpClient("http://link", verify=False)
        self.fleet._client, self.fleet._interceptors = http, [signing]
        self.start()

    def start(self):
        activation = fleet.ActivateNodeRequest(public_key=self.key, heartbeat_interval=600)
        self.node = Node(node_id=self.fleet.ActivateNode(activation).node_id)

    def request(self, text="work"):
        return Message(note(text), self.node.node_id, "train")

    def pull(self):
        offer = self.fleet.PullMessages(fleet.PullMessagesRequest(node=self.node))
        return message_from_proto(offer.messages_list[0]) if offer.messages_list else None

    def push(self, reply, parts=None, tree=None):
        """Announce `tree`, and send `parts`. Return how many of them the SuperLink stored."""
        envelope = message_to_proto(remove_content_from_message(reply))
        envelope.metadata.message_id = reply.object_id
        trees = [tree or get_object_tree(reply)]
        session = self.fleet.PushMessages(
            fleet.PushMessagesRequest(
                node=self.node, messages_list=[envelope], message_object_trees=trees
            )
        ).session_id
        where = {"node": self.node, "run_id": reply.metadata.run_id, "session_id": session}
        return sum(
            self.fleet.PushObject(
                PushObjectRequest(**where, object_id=part.object_id, object_content=part.deflate())
            ).stored
            for part in (get_all_nested_objects(reply).values() if parts is None else parts)
        )


@pytest.fixture(scope="module")
def served():
    handlers = dict(vars(fleet_handlers))
    link = SuperLink(lambda *_: None)

    async def answer(request):
        response = await httpx.ASGITransport(link.app).handle_async_request(request)
        return httpx.Response(response.status_code, content=await response.aread())

    transport = httpx.MockTransport(lambda request: asyncio.run(answer(request)))
    with httpx.Client(base_url="http://link:1", transport=transport) as http:
        yield http, link._state
    vars(fleet_handlers).update(handlers)


@pytest.fixture
def link(served):
    http, state = served
    with new_run(http) as grid:
        yield SimpleNamespace(grid=grid, state=state, east=Site(http), west=Site(http))


def held(state):
    """Return all that the SuperLink holds of any message."""
    parts = {part for each in state.object_store.run_objects_mapping.values() for part in each}
    messages = {*state.message_ins_store, *state.message_res_store}
    return {*parts, *state.object_store.store, *messages, *state._object_push_sessions}


def step(link, act):
    """Run a step in which the east may `act` on its request, and return the east's answer."""

    def requests():
        yield link.east.request()
        request = link.east.pull()
        link.state.object_store.delete(request.metadata.message_id)  # as its confirmation does
        act(link.east, request)

    ((_, answer),) = round_trips(link.grid, requests(), 0)
    return answer


def all_but_the_last_part(site, request):
    reply = Message(note("long"), reply_to=request)
    assert site.push(reply, [reply.content["note"], reply.content]) == 2


def other_parts_under_a_reply_that_is_taken(site, request):
    reply, other = Message(note("short"), reply_to=request), ConfigRecord({"text": "long"})
    assert site.push(reply) == 3
    assert site.push(reply, [other], get_object_tree(other)) == 1


def a_part_that_the_reply_does_not_name(site, request):
    reply, extra = Message(note("short"), reply_to=request), ConfigRecord({"text": "long"})
    (tree := get_object_tree(reply)).children.append(get_object_tree(extra))
    assert site.push(reply, [extra, *get_all_nested_objects(reply).values()], tree) == 4


def parts_that_are_each_others_children(site, request):
    reply = Message(note("long"), reply_to=request)
    outer, inner = reply.content.object_id, reply.content["note"].object_id
    ring = ObjectTree(object_id=inner, children=[ObjectTree(object_id=outer)])
    assert site.push(reply, [reply.content], ring) == 1


def a_malformed_list_of_parts(site, request):
    tree = ObjectTree(object_id="no digest", children=[ObjectTree(object_id="a" * 64)])
    assert site.push(Message(note("long"), reply_to=request), tree=tree) == 0  # and no error


def second_replies(site, request):
    replies = [Message(note(text), reply_to=request) for text in "abc"]
    assert [site.push(each) for each in replies] == [3, 0, 0]


@pytest.mark.parametrize(
    "act",
    [
        all_but_the_last_part,
        other_parts_under_a_reply_that_is_taken,
        a_part_that_the_reply_does_not_name,
        parts_that_are_each_others_children,
    ],
)
def test_what_a_node_pushed_is_freed_when_the_step_is_over(link, act):
    step(link, act)
    assert held(link.state) == set()


@pytest.mark.parametrize("act", [a_malformed_list_of_parts, second_replies])
def test_the_sessions_of_refused_replies_are_freed_a_step_later(link, act):
    step(link, act)
    assert held(link.state) == set(link.state._object_push_sessions)
    step(link, lambda *_: None)
    assert held(link.state) == set()


def test_a_reply_that_nobody_pulls_is_freed_and_another_steps_is_not(link):
    sites = link.east, link.west
    over, awaited = link.grid.push_messages([site.request() for site in sites])
    unwanted, wanted = (Message(note(str(site.node)), reply_to=site.pull()) for site in sites)
    assert [link.east.push(unwanted), link.west.push(wanted)] == [3, 3]
    link.grid.end_step([over])
    assert not held(link.state) & get_all_nested_objects(unwanted).keys()
    (reply,) = link.grid.pull_messages([awaited])
    assert reply.content["note"] == wanted.content["note"]


def test_a_reply_that_is_being_fetched_outlives_another_step(link):
    (awaited,) = link.grid.push_messages([link.east.request()])
    link.east.push(reply := Message(note("done"), reply_to=link.east.pull()))
    link.grid._runtime_client.PullMessages(PullAppMessagesRequest(message_ids=[awaited]))
    link.grid.end_step([])
    assert link.state.object_store.is_whole(reply.object_id)


def test_a_late_node_gets_only_its_last_request_and_its_reply_is_not_stored(link):
    for text in ("train", "close"):
        list(round_trips(link.grid, [last := link.east.request(text)], 0))
    assert held(link.state) == set(get_all_nested_objects(last))
    assert (request := link.east.pull()).metadata.message_id == last.metadata.message_id
    assert link.east.push(Message(note("late"), reply_to=request)) == 0


def test_an_unfinished_reply_holds_up_no_other(link, monkeypatch):
    monkeypatch.setattr(
        "flwr.supercore.inflatable.inflatable_utils.ObjectUnavailableError", ValueError
    )  # or the Grid would wait for minutes
    ids = link.grid.push_messages([link.east.request(), link.west.request()])
    all_but_the_last_part(link.east, link.east.pull())
    link.west.push(Message(note("whole"), reply_to=link.west.pull()))
    assert [each.content["note"]["text"] for each in link.grid.pull_messages(ids)] == ["whole"]


class Told(Array):
    """One chunk, and any account of how the array is made of it."""

    __qualname__ = "Array"  # which Flower sends as the part's kind

    def __init__(self, account):
        super().__init__("uint8", (1,), "bytes", bytes(2**15))
        self.account = account

    def deflate(self):
        return add_header_to_object_body(self.account.encode(), self)


def made_of(chunks, shape=(1,)):
    return Told(json.dumps({"dtype": "", "shape": shape, "stype": "", "arraychunk_ids": chunks}))


@pytest.mark.parametrize(
    "arrays, taken",
    [
        ([made_of([0])], True),
        ([made_of([0] * 500)], False),
        ([made_of([0], [length]) for length in range(50)], False),
        ([Told("[" * 100_000)], False),
    ],
    ids=["once", "in one array", "in many arrays", "nested"],
)
def test_a_reply_cannot_outgrow_its_quota_by_naming_a_part_often(link, arrays, taken):
    def reply(site, request):
        record = record_of({str(index): each for index, each in enumerate(arrays)})
        assert site.push(Message(RecordDict({"arrays": record}), reply_to=request))

    answer = step(link, reply)
    assert isinstance(answer, RecordDict) if taken else answer.reason.startswith("late")
    assert held(link.state) == set()


def test_a_request_is_not_offered_before_its_parts_are_there(link, monkeypatch):
    offers = []

    def pull_first(*args, **kwargs):
        offers.append(link.east.pull())
        push_objects(*args, **kwargs)

    monkeypatch.setattr("flwr.superlink.grid.http_grid.push_objects", pull_first)
    link.grid.push_messages([link.east.request()])
    assert offers == [None] and link.east.pull()


def test_nobody_awaits_a_node_that_started_again_and_its_record_is_gone(link):
    def restart(site, _):
        site.fleet.DeactivateNode(fleet.DeactivateNodeRequest(node_id=site.node.node_id))
        site.start()

    nodes = len(link.state.nodes)
    assert step(link, restart).reason == "vanished"
    assert len(link.state.nodes) == nodes
