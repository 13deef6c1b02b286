"""The bound on distance at the gate: what is timed, and what a limit does to a run."""

import json
import re
import runpy
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from starlette.testclient import TestClient

from secagg import provision
from secagg.config.defaults import to_run
from secagg.config.loading import find_config, load_config
from secagg.crypto.signing import SIGNATURE_BYTES, SigningKey, fingerprint
from secagg.enrolment import tls
from secagg.enrolment.provisioning import write_federation
from secagg.identity.tokens import MAX_TOKEN_BYTES
from secagg.protocol.distance import TRIES, WINDOW_SECONDS, respond
from secagg.services import responses
from secagg.services.challenges import CHALLENGE_HEADER, DISTANCE_ROUTE, Challenges
from secagg.services.flower_runtime.node_auth import signed_headers
from secagg.services.gate import Admission, Gate
from secagg.storage.party_folder import NODES, ByName, open_party
from tests.commands import secagg
from tests.services.hosts import BIN, eventually

slow_link = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/slow_link.py"))["slow_link"]
EACH_WAY = 0.02


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    return provision(tmp_path_factory.mktemp("federation"), sites=3)


class Port:
    """The coordinator's gate as site-0 reaches it, with a clock that only the test moves."""

    def __init__(self, federation):
        self.now, hub = 1000.0, federation / "coordinator"
        self.folder = federation / "sites/site-0"
        self.site, self.other = (open_party(federation / f"sites/site-{n}")[0] for n in (0, 1))
        self.signed = signed_headers(tls.read_key(federation / "sites/site-0" / tls.NODE_KEY))
        self.unsigned = {tls.NODE_KEY_HEADER: self.signed[tls.NODE_KEY_HEADER]}
        admission = Admission(hub)
        self.challenges = admission.challenges = Challenges(hub, lambda: self.now)
        self.client = TestClient(Gate(hub, None, admission, "", None).public)

    def begin(self, token=None, headers=None):
        token = token or self.site.token
        return self.client.post(DISTANCE_ROUTE, content=token, headers=headers or self.signed)

    def challenge(self):
        return bytes.fromhex(self.begin().headers[CHALLENGE_HEADER])

    def post(self, challenge, response=None):
        response = response or respond(self.site, challenge)
        path = f"{DISTANCE_ROUTE}/{challenge.hex()}"
        return self.client.post(path, content=response, headers=self.unsigned)

    def answer_after(self, seconds):
        challenge = self.challenge()
        self.now += seconds
        assert self.post(challenge).is_success

    @property
    def least(self):
        trip = self.challenges.least("site-0")
        return trip and trip.microseconds / 1e6


@pytest.fixture
def port(federation):
    return Port(federation)


def test_the_quickest_try_counts_until_it_leaves_the_window(port):
    assert port.least is None
    for seconds in (0.5, 0.125, 8):
        port.answer_after(seconds)
    assert port.least == 0.125
    assert port.challenges.least("site-0").key == fingerprint(port.site.key.public.raw)
    port.now += WINDOW_SECONDS - 9
    port.answer_after(2)
    assert port.least == 2
    port.now += WINDOW_SECONDS
    assert port.least is None


def test_a_burst_has_a_new_challenge_for_each_try_and_then_ends(port):
    told, seen = port.begin(), set()
    while challenge := told.headers.get(CHALLENGE_HEADER):
        seen.add(challenge)
        assert len(seen) <= TRIES
        told = port.post(bytes.fromhex(challenge))
    assert len(seen) == TRIES


def test_a_request_that_is_begun_early_is_timed_until_its_signature_is_whole(port):
    challenge = port.challenge()

    def late():
        port.now += 0.25
        yield respond(port.site, challenge)

    port.unsigned["content-length"] = str(SIGNATURE_BYTES)
    assert port.post(challenge, late()).is_success
    assert port.least == 0.25


def half_of(port):
    return SigningKey(port.site.key.raw[:32] + port.other.key.raw[32:])


FORGERIES = {
    "another site's key": lambda port, c: respond(port.other, c),
    "the Ed25519 half alone": lambda port, c: respond(replace(port.site, key=half_of(port)), c),
    "another challenge": lambda port, c: respond(port.site, c[::-1]),
    "another plan": lambda port, c: respond(replace(port.site, plan_digest=bytes(32)), c),
    "another label": lambda port, c: port.site.key.sign("Join", port.site.plan_digest + c),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_false_response_is_not_timed_and_uses_up_its_challenge(port, forgery):
    challenge = port.challenge()
    assert port.post(challenge, FORGERIES[forgery](port, challenge)).status_code == 403
    assert port.post(challenge).status_code == 401
    assert port.least is None


def test_a_new_burst_ends_the_challenge_of_the_one_before(port):
    first, second = port.challenge(), port.challenge()
    assert (port.post(first).status_code, port.post(second).status_code) == (401, 200)


def test_the_node_key_does_not_answer_for_another_partys_token(port):
    assert port.begin(port.other.token).status_code == 403
    assert port.begin(b"\xff").status_code == 403


def test_a_party_that_copies_a_sites_node_key_does_not_keep_it_from_being_timed(port, monkeypatch):
    key = ByName.read(port.folder.parents[1] / "coordinator" / NODES).entries["site-0"]
    monkeypatch.setattr(Admission, "keys", {"relay": key, "site-1": key, "site-0": key})
    port.answer_after(0.125)
    assert (port.least, port.challenges.least("site-1")) == (0.125, None)


def test_a_site_goes_on_responding_after_an_answer_that_it_cannot_read(port, monkeypatch):
    bursts = []
    monkeypatch.setattr(responses, "SHORTEST_PAUSE", 0.01)
    monkeypatch.setattr(
        responses, "answer_burst", lambda *_: bursts.append(1) or "é".encode("ascii")
    )
    with responses.responding(port.folder, "unused:1"):
        eventually(lambda: len(bursts) > 1, seconds=10)


def test_a_site_sends_back_no_cookie():
    def server(request):
        assert "cookie" not in request.headers
        return httpx.Response(200, headers={b"set-cookie": b"a=\xe9"}, content=iter([]))

    with httpx.Client(transport=httpx.MockTransport(server)) as client:
        for _ in range(2):
            responses._post(client, "https://hub.example", b"")


def test_a_stranger_who_knows_the_public_node_key_cannot_spoil_a_burst(port):
    challenge = port.challenge()
    assert port.begin(headers=port.unsigned).status_code == 401
    assert port.begin(headers={tls.NODE_KEY_HEADER: "AAAA"}).status_code == 401
    assert port.post(bytes(32)).status_code == 401
    assert port.post(challenge).is_success


def test_a_request_is_bounded_before_it_is_read(port):
    assert port.begin(bytes(MAX_TOKEN_BYTES + 1)).status_code == 413
    assert port.begin(iter([port.site.token.encode()])).status_code == 413
    assert port.post(port.challenge(), bytes(SIGNATURE_BYTES + 1)).status_code == 413


def test_a_quick_try_by_one_key_does_not_count_for_the_next(port, monkeypatch):
    port.answer_after(0.125)
    port.site = replace(port.site, key=port.other.key)  # as if its organisation vouched for that
    vouched = SimpleNamespace(key=port.other.key.public)
    monkeypatch.setattr("secagg.protocol.party.Gatekeeper.verify_token", lambda *_: vouched)
    port.answer_after(2)
    assert port.least == 2


@pytest.fixture
def deployment(tmp_path, monkeypatch):
    """A coordinator under a limit of 1,000 km, and a proxy that adds 40 ms to a round trip."""
    monkeypatch.chdir(tmp_path)
    settings = ["attack.count=0", "rounds=2", "aggregation.max_km=1000"]
    write_federation(Path("all"), to_run(load_config(find_config("local"), settings)).plan())

    def start(line, **options):
        process = stack.enter_context(subprocess.Popen([BIN / "secagg", *line.split()], **options))
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        line = "coordinator start all --listen=127.0.0.1:0 --metrics=127.0.0.1:0"
        greeting = start(line, stdout=subprocess.PIPE, text=True).stdout.readline()
        metrics, near = re.findall(r"127\.0\.0\.1:\d+", greeting)
        far = stack.enter_context(slow_link(near, EACH_WAY))
        yield SimpleNamespace(start=start, metrics=metrics, near=near, far=far)


@pytest.mark.long
def test_a_site_behind_40_ms_is_left_out_until_it_connects_directly(deployment):
    def start_site(number, address):
        line = f"site start all/sites/site-{number} --coordinator={address} --log={number}.log"
        return deployment.start(line)

    def rounds(out):
        secagg(f"submit all --out {out}")
        return json.loads(Path(out, "summary.json").read_text())["rounds"]

    for number in range(3):
        start_site(number, deployment.near)
    delayed = start_site(3, deployment.far)
    for each in rounds("delayed"):
        assert each["accepted"] == ["site-0", "site-1", "site-2"]
        assert "not shown to be within 1,000 km: its least round" in each["excluded"]["site-3"]

    shown = secagg("status all/coordinator")
    km = [int(each.replace(",", "")) for each in re.findall(r"at most ([\d,]+) km away", shown)]
    assert max(km[:3]) <= 1000 and km[3] >= 5996
    assert re.search(
        r"says: site-0 [\d,]+ km, .* site-3 \d+,\d{3} km", secagg("audit verify delayed")
    )
    assert 'farthest_meters{site="site-3"}' in httpx.get(f"http://{deployment.metrics}/").text
    eventually(lambda: "not shown to be within 1,000 km" in Path("3.log").read_text())
    check = "site check all/sites/site-3 --coordinator"
    assert "FAIL distance" in secagg(f"{check} {deployment.far}", status=1)

    delayed.terminate()
    delayed.wait()
    eventually(lambda: "site-3: not connected" in secagg("status all/coordinator"))
    start_site(3, deployment.near)
    assert [each["excluded"] for each in rounds("direct")] == [{}, {}]
    assert "ok   distance" in secagg(f"{check} {deployment.near}")
