"""A real coordinator and node, when a run is stopped, a request is lost, or the service ends."""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import DEFAULT_TTL, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.proto.node_pb2 import Node

from secagg.protocol.reasons import Cause
from secagg.services.control import coordinator_client
from secagg.services.flower_runtime import supernode
from secagg.services.flower_runtime.server_run import new_run
from secagg.transports.flower.failures import failure_in
from secagg.transports.flower.transport import round_trips
from secagg.transports.streams.shelf import Allowance, Shelf
from tests.commands import agree, enrol_everyone
from tests.services.hosts import eventually
from tests.services.test_coordinator import START, Hub, activation

# A site's node with no app. It pauses before it fetches the parts of its first message.
ECHO = """
import sys
from functools import partial
from pathlib import Path
from flwr.app import Message
from secagg.enrolment import tls
from secagg.services.flower_runtime import supernode

def pause(tree, parts=supernode.iterate_object_tree):
    supernode.iterate_object_tree = parts
    input("paused\\n")
    return parts(tree)

supernode.iterate_object_tree = pause
key, trust = tls.read_key(Path("east", tls.NODE_KEY)), partial(tls.pinning, Path("east"))
echo = lambda message, _: Message(message.content, reply_to=message)
supernode.run_supernode(sys.argv[1], trust, key, echo, lambda *_: None)
"""


def started(stack, *command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    stack.callback(process.kill)
    return process


def started_coordinator(stack):
    process = started(stack, *START)
    *_, address = re.findall(r"127\.0\.0\.1:\d+", process.stdout.readline())
    return process, Hub(Path("hub"), address, "")


@pytest.fixture
def stack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    enrol_everyone()
    agree()
    with ExitStack() as stack:
        yield stack


def note(node, text):
    return Message(RecordDict({"note": ConfigRecord({"text": text})}), node, "train")


def test_a_node_outlives_a_stopped_run_and_the_coordinator_stops_with_one_line(stack):
    coordinator, hub = started_coordinator(stack)
    site = started(stack, sys.executable, "-c", ECHO, hub.address)
    with coordinator_client(hub.folder) as client:
        with new_run(client) as grid:
            (node,) = eventually(lambda: list(grid.get_node_ids()))
            grid.push_messages([note(node, "first")])
            assert site.stdout.readline() == "paused\n"
        with new_run(client) as grid:
            print(file=site.stdin, flush=True)
            ((_, reply),) = round_trips(grid, [note(node, "second")], 30)
            assert reply["note"]["text"] == "second"
            # With a coordinator of the first release, a model still goes in Flower's chunks.
            Shelf(hub.folder).allow(Allowance(inside={"east": 2**23}))
            model = RecordDict({"model": ArrayRecord([values := np.arange(800_000)])})
            ((_, reply),) = round_trips(grid, [Message(model, node, "train")], 60)
            assert np.array_equal(reply["model"]["0"].numpy(), values)
    coordinator.terminate()  # while it holds the node's next pull
    assert coordinator.wait(60) == 0
    (line,) = (line for line in coordinator.stderr if "Run is finished" not in line)
    assert line.endswith("stopped, as asked\n")


def test_a_request_lives_past_its_timeout_and_is_offered_again_if_it_is_lost(stack):
    _, hub = started_coordinator(stack)
    site, two_days = hub.node("east"), 4 * DEFAULT_TTL
    node = Node(node_id=site.ActivateNode(activation("east")).node_id)
    with coordinator_client(hub.folder) as client, new_run(client) as grid:
        messages = [note(node.node_id, "slow"), note(7, "to nobody, so that the wait is over")]
        next(round_trips(grid, messages, two_days))
        pulls = [site.PullMessages(PullMessagesRequest(node=node)) for _ in range(5)]
        with ThreadPoolExecutor() as thread:  # a pull that is held gets the next message itself
            held = thread.submit(site.PullMessages, PullMessagesRequest(node=node))
            time.sleep(0.2)
            grid.push_messages([note(node.node_id, "next")])
            assert len(held.result().messages_list) == 1
    assert [len(pull.messages_list) for pull in pulls] == [1, 1, 1, 1, 0]
    assert pulls[0].messages_list[0].metadata.ttl > two_days


@pytest.mark.parametrize("code", ["MESSAGE_UNAVAILABLE", "REPLY_MESSAGE_UNAVAILABLE"])
def test_a_message_that_flower_drops_is_not_the_sites_fault(code):
    assert failure_in(Error(getattr(ErrorCode, code))).cause is Cause.ABSENT


@pytest.mark.parametrize("status", [502, 503, 504])
def test_a_proxy_that_cannot_reach_the_coordinator_is_tried_again(status):
    told, answers = [], [httpx.Response(200, content=b"done"), httpx.Response(status)]
    proxy = httpx.Client(
        base_url="http://hub", transport=httpx.MockTransport(lambda _: answers.pop())
    )
    key = ec.generate_private_key(ec.SECP256R1())
    node = supernode._Connection(proxy, key, lambda connected, _: told.append(connected))
    assert node._call("push-object", Node()) == b"done"
    assert told == [False, True]
