"""A real coordinator: whom its ports let in, and what a site's preflight makes of it."""

import base64
import re
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from flwr.proto.fleet_pb2 import ActivateNodeRequest, PushMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import Message, Metadata
from flwr.proto.node_pb2 import Node
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from secagg import SecAggError
from secagg.enrolment import tls
from secagg.services.control import CONTROL, Control
from secagg.services.gate import MAX_BODY_BYTES
from secagg.services.responses import answer_burst
from secagg.storage.party_folder import open_party
from tests.commands import agree, enrol_everyone, secagg
from tests.services.hosts import eventually
from tests.services.test_distance import EACH_WAY, slow_link

SECAGG = Path(sys.executable).with_name("secagg")
START = (SECAGG, "coordinator", "start", "hub", "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0")


@dataclass
class Hub:
    folder: Path
    address: str
    metrics: str

    def client(self, site="east"):
        key = base64.b64encode(tls.public_pem(Path(site))).decode()
        return httpx.Client(
            base_url=f"https://{self.address}",
            verify=tls.pinning(Path("east")),
            headers={tls.NODE_KEY_HEADER: key},
        )

    def node(self, claims, holds=None):
        """Flower's own client, signing with one site's key in the name of another's."""
        key, claimed = (
            tls.read_key(Path(site) / tls.NODE_KEY) for site in (holds or claims, claims)
        )
        return FleetHttpClient(
            f"https://{self.address}",
            interceptors=[NodeAuthHttpInterceptor(key, claimed.public_key())],
            verify=tls.pinning(Path("east")),
        )

    def check(self, status=0, site="east"):
        return secagg(f"site check {site} --coordinator {self.address}", status=status)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federation")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        enrol_everyone()
        agree()
        secagg("site init stranger --name stranger --org east.bulletin.json")
    with subprocess.Popen(START, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            metrics, address = re.findall(r"127\.0\.0\.1:\d+", process.stdout.readline())
            yield Hub(folder, address, metrics)
        finally:
            process.kill()


@pytest.fixture
def hub(running, tmp_path, monkeypatch):
    """The coordinator's folder is the real one, and every other is a copy."""
    shutil.copytree(running.folder, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["hub"])
    (tmp_path / "hub").symlink_to(running.folder / "hub")
    monkeypatch.chdir(tmp_path)
    return running


def activation(site):
    return ActivateNodeRequest(public_key=tls.public_pem(Path(site)), heartbeat_interval=600)


@pytest.mark.parametrize(
    "route",
    [
        "/v1/control/start-run",
        "/v1/control/stop-run",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/%2e%2e/control/start-run",
        "/secagg/connections",
        "/docs",
    ],
)
def test_not_even_an_enrolled_site_reaches_more_than_a_nodes_routes(hub, route):
    assert hub.client().post(route).status_code == 404


def test_a_user_of_the_coordinators_machine_needs_its_folder_to_control_runs(hub):
    control = Control.read(Path("hub") / CONTROL)
    for secret, status in (("", 401), ("guess", 401), (control.secret, 200)):
        headers = {"secagg-secret": secret, "content-type": "application/protobuf"}
        url = f"http://127.0.0.1:{control.port}/v1/control/list-runs"
        assert httpx.post(url, headers=headers).status_code == status
    assert (Path("hub") / CONTROL).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("claims", "holds"), [("stranger", "stranger"), ("east", "stranger")])
def test_a_node_needs_the_private_half_of_an_enrolled_key(hub, claims, holds):
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        hub.node(claims, holds).ActivateNode(activation(claims))


def test_a_request_is_bounded_before_it_is_read(hub):
    route = "/v1/fleet/push-object"
    assert hub.client().post(route, content=bytes(MAX_BODY_BYTES + 1)).status_code == 413
    assert hub.client().post(route, content=iter([b"of no stated length"])).status_code == 413
    assert hub.client().post(route, content=bytes(MAX_BODY_BYTES)).status_code == 401


def test_a_node_cannot_send_instructions_or_another_nodes_reply(hub):
    client = hub.node("north")
    own = client.ActivateNode(activation("north")).node_id
    for metadata in (Metadata(src_node_id=own), Metadata(src_node_id=1, reply_to_message_id="a")):
        request = PushMessagesRequest(
            node=Node(node_id=own), messages_list=[Message(metadata=metadata)]
        )
        with pytest.raises(httpx.HTTPStatusError) as caught:
            client.PushMessages(request)
        assert "only its own reply" in caught.value.response.text


def test_the_port_speaks_only_tls(hub):
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://{hub.address}/secagg/probe")


def test_one_key_on_two_connections_is_flagged_and_the_first_stays(hub):
    first = hub.node("west")
    node = Node(node_id=first.ActivateNode(activation("west")).node_id)
    with pytest.raises(httpx.HTTPStatusError):
        hub.node("west").ActivateNode(activation("west"))
    assert "FLAG" not in secagg("status hub")  # so far, it could be a restart
    first.SendNodeHeartbeat(SendNodeHeartbeatRequest(node=node, heartbeat_interval=600))
    assert "west: connected; FLAG: its key was on two connections" in secagg("status hub")
    metrics = httpx.get(f"http://{hub.metrics}/metrics").text
    assert 'secagg_site_second_connection_seconds{site="west"}' in metrics


def test_a_sites_distance_is_that_of_its_quickest_way(hub):
    def burst(address):
        return answer_burst(Path("east"), open_party(Path("east"))[0], address)

    with slow_link(hub.address, EACH_WAY) as far:
        delayed = burst(far)
        assert delayed >= 2e6 * EACH_WAY
        direct = eventually(lambda: (least := burst(hub.address)) < delayed and least)
        assert burst(far) <= direct
    metrics = httpx.get(f"http://{hub.metrics}/metrics").text
    assert re.findall(r'secagg_site_farthest_meters{site="(\w+)"}', metrics) == ["east"]


def test_a_port_in_use_and_a_second_coordinator_are_named(hub):
    shutil.copytree(hub.folder / "hub", "copy")
    with pytest.raises(SecAggError, match=r"--listen: cannot listen on .* already in use"):
        secagg(f"coordinator start copy --listen {hub.address}")
    with pytest.raises(SecAggError, match="no coordinator is running in copy"):
        secagg("submit copy --out results")


def test_preflight_passes_a_site_that_is_ready(hub):
    lines = hub.check().splitlines()
    assert [line.split()[:2] for line in lines] == [
        ["ok", name]
        for name in (
            "network",
            "certificate",
            "clock",
            "admission",
            "state",
            "token",
            "policy",
            "code",
            "data",
        )
    ]


@pytest.mark.parametrize(
    ("policy", "finding"),
    [
        (
            'schemes = ["ckks"]',
            "FAIL policy       its policy does not allow the scheme 'mask': change",
        ),
        ("min_sites = 4", "needs 4 sites, and the plan has 3"),
        ("max_share = 0.4", "allows it 40% of the weight, and it has 50%"),
        ('code = ["sha256:0"]', "FAIL code         the code has changed"),
    ],
)
def test_preflight_holds_the_policy_against_the_plan(hub, policy, finding):
    Path("east/policy.toml").write_text(policy)
    assert finding in hub.check(1)


def test_preflight_names_a_closed_port_and_a_wrong_certificate(hub):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    assert "FAIL network" in secagg(f"site check east --coordinator 127.0.0.1:{port}", status=1)
    Path("east", tls.PEER).write_bytes(tls.own_certificate(Path("other"), "coordinator"))
    assert "FAIL certificate" in hub.check(1)


def test_preflight_names_a_key_that_is_not_admitted_and_another_plan(hub):
    Path("hub").unlink()
    shutil.copytree(hub.folder / "hub", "hub")
    agree("--set rounds=3", "second.json")
    assert "the coordinator has another plan" in hub.check(1)
    shutil.copy(Path("stranger", tls.NODE_KEY), "east")
    assert "does not admit this site's key" in hub.check(1)


def test_preflight_names_a_skewed_clock(hub, monkeypatch):
    true = time.time
    monkeypatch.setattr(time, "time", lambda: true() + 60)
    assert re.search(r"FAIL clock +this clock is \d\d s ahead .* NTP", hub.check(1))
