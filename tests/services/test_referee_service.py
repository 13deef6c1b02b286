"""`secagg referee serve`, over real gRPC and TLS."""

import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from grpc_health.v1 import health_pb2, health_pb2_grpc

from secagg import SecureMod, SecureStrategy, provision
from secagg.engines.local_grid import LocalGrid
from secagg.enrolment.tls import Credentials
from secagg.protocol.wire import Packet
from secagg.transports.rpc.referee_client import RefereeClient

SERVE = [Path(sys.executable).with_name("secagg"), "referee", "serve"]


@contextmanager
def referee(fed, listen="127.0.0.1:0"):
    command = [*SERVE, fed / "referee", "--listen", listen]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    fed = provision(tmp_path_factory.mktemp("fed"), 3, "ckks")
    with referee(fed) as (_, address):
        yield fed, RefereeClient(address, Credentials.read(fed / "coordinator"), 3)


def add_one_each_round(fed, address, size, **options):
    app = ClientApp(mods=[SecureMod(fed)])

    @app.train()
    def train(message, context):
        arrays = ArrayRecord({"w": Array(message.content["arrays"]["w"].numpy() + 1)})
        reply = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(reply), reply_to=message)

    strategy = SecureStrategy(FedAvg(fraction_evaluate=0), fed / "coordinator", referee=address)
    start = ArrayRecord({"w": Array(np.zeros(size))})
    return strategy.start(LocalGrid(app, 3), start, **options).arrays["w"].numpy()


def test_a_sum_larger_than_grpcs_message_limit_is_opened(served):
    fed, client = served
    np.testing.assert_allclose(add_one_each_round(fed, client.address, 300_000, num_rounds=1), 1)


def test_it_reports_its_health(served):
    with served[1].channel() as channel:
        request = health_pb2.HealthCheckRequest(service="secagg.v1.Referee")
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_both_ends_need_the_certificate_that_the_other_pinned(served, tmp_path):
    client = served[1]
    other = Credentials.read(provision(tmp_path, 3, "ckks") / "coordinator")
    junk = Packet("hello", 0, b"junk")
    assert "does not parse" in client.call(junk, 30).reason
    for credentials in (
        replace(other, peer=client.credentials.peer),
        replace(client.credentials, key=None, certificate=None),
        replace(client.credentials, peer=other.peer),
    ):
        assert (
            "is down, or is not" in replace(client, credentials=credentials).call(junk, 30).reason
        )


def test_it_takes_no_bulk_that_no_verdict_calls_for(served):
    reason = served[1].call(Packet("open", 1, b"junk", bytes(9_000_000)), 30).reason
    assert "larger than this step allows" in reason


@pytest.mark.parametrize(
    ("folder", "listen", "cause"),
    [
        ("referee", None, "port is in use"),
        ("referee", "9460", "expected HOST:PORT"),
        ("coordinator", "127.0.0.1:0", "not of the referee"),
    ],
)
def test_a_wrong_folder_or_address_gets_a_plain_error(served, folder, listen, cause):
    fed, client = served
    command = [*SERVE, fed / folder, "--listen", listen or client.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert cause in done.stderr.splitlines()[-1]


@pytest.mark.long
def test_a_strategy_waits_for_its_referee_until_the_timeout(tmp_path, caplog):
    fed = provision(tmp_path, 3, "ckks")
    with referee(fed) as (process, address), ExitStack() as later:
        after_round = {
            1: lambda: process.send_signal(signal.SIGSTOP),
            2: lambda: (process.kill(), process.wait()),
            3: lambda: later.enter_context(referee(fed, address)),
        }

        def between_rounds(number, arrays):
            after_round.get(number, lambda: None)()

        model = add_one_each_round(
            fed, address, 10, num_rounds=4, timeout=5, evaluate_fn=between_rounds
        )
    np.testing.assert_allclose(model, 2)
    late, down = (line for line in caplog.messages if line.startswith("secagg: the round is void"))
    assert f"the referee did not take part: late: no reply from {address} within 5 s" in late
    assert f"the referee did not take part: {address} is down" in down
    assert "secagg: waiting up to 5 s for the referee" in caplog.messages
