"""Streams between a real coordinator, a real relay and a site's courier, over links that break."""

import io
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Message, RecordDict

from secagg.crypto.hashing import sha256
from secagg.crypto.signing import SigningKey
from secagg.engines.local_grid import LocalGrid
from secagg.enrolment import tls
from secagg.enrolment.planning import draft_plan
from secagg.enrolment.provisioning import write_federation
from secagg.errors import VerificationError
from secagg.protocol.derivations import rest_digest
from secagg.protocol.messages import Upload
from secagg.protocol.reasons import Cause
from secagg.protocol.wire import PROTOCOL, Packet, Scope
from secagg.services.flower_runtime.node_auth import signed_headers
from secagg.services.quota import Quota
from secagg.storage.party_folder import RELAYS, ByName, party_folder
from secagg.transports.flower import records
from secagg.transports.flower.courier import Courier
from secagg.transports.flower.dispatch import Dispatch
from secagg.transports.flower.transport import GridTransport
from secagg.transports.streams import passes
from secagg.transports.streams.client import PIECE_BYTES, STREAMS_ROUTE, StreamClient
from secagg.transports.streams.connection import Connection, StreamFailed
from secagg.transports.streams.shelf import Allowance, Shelf
from tests.services.hosts import eventually
from tests.services.links import link

SECAGG = Path(sys.executable).with_name("secagg")
DATA = np.random.default_rng(0).bytes(10_000_000)
NAME, SIZE = sha256(DATA), len(DATA)
REST = 40


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    root = tmp_path_factory.mktemp("federation")
    plan = draft_plan(3, scheme="mask", filter="none", colluders=1, min_sites=None, relays=2)
    write_federation(root, plan)
    pids = {}
    with ExitStack() as stack:

        def start(role, name, *options):
            command = [SECAGG, role, "start", party_folder(root, name), "--listen=127.0.0.1:0"]
            process = subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            pids[name] = process.pid
            return process.stdout.readline().split()[-1]

        hub = start("coordinator", "coordinator", "--metrics=127.0.0.1:0", "--page=127.0.0.1:0")
        relay = start("relay", "relay-0", f"--coordinator={hub}")
        site = party_folder(root, "site-0")
        yield SimpleNamespace(root=root, hub=hub, relay=relay, site=site, pids=pids)


@pytest.fixture
def net(running):
    running.shelf = Shelf(party_folder(running.root, "coordinator"))
    running.relays = Shelf(party_folder(running.root, "relay-0"))
    running.shelf.clear()
    running.relays.clear()
    return running


def soon():
    return time.monotonic() + 60


def files_of(shelf):
    return list(shelf.path_of(b"").parent.glob("received/*/*"))


def test_an_upload_that_is_cut_at_nine_tenths_goes_on_from_there(net):
    net.shelf.allow(Allowance(streamed={"site-0": len(DATA)}))
    with link(net.hub, cut_at=0.9 * len(DATA)) as wire:
        Courier(net.site, wire.address).connect().send(NAME, DATA, soon())
    assert net.shelf.received("site-0", NAME, len(DATA)) == DATA
    assert wire.cuts == 1 and wire.bytes < 1.1 * len(DATA)


def test_so_does_a_download(net):
    net.shelf.offer(NAME, [DATA])
    with link(net.hub, cut_at=0.9 * len(DATA)) as wire:
        pieces = Courier(net.site, wire.address).connect().fetch(NAME, len(DATA), soon())
        assert b"".join(pieces) == DATA
    assert wire.cuts == 1 and wire.bytes < 1.1 * len(DATA)


@pytest.mark.parametrize("allowed", [{"site-0": len(DATA) - 1}, {"site-1": len(DATA)}, {}])
def test_more_than_the_step_allows_is_refused_before_a_byte_is_stored(net, allowed):
    net.shelf.allow(Allowance(streamed=allowed))
    with pytest.raises(StreamFailed, match="more than the plan allows"):
        Courier(net.site, net.hub).connect().send(NAME, DATA, soon())
    assert files_of(net.shelf) == []


def test_a_site_has_one_stream_at_a_time(net):
    net.shelf.allow(Allowance(streamed={"site-0": 100}))
    client = Courier(net.site, net.hub).connect()
    for data in (b"first", b"second"):
        client.send(sha256(data), data, soon())
    assert [each.read_bytes() for each in files_of(net.shelf)] == [b"second"]


def put(net, target, body, *, server="coordinator", holder="site-0", signed=None):
    key = tls.read_key(party_folder(net.root, holder) / tls.NODE_KEY)
    shown = passes.issue(key, server, "site-0", f"PUT {signed or target}")
    url = f"https://{net.hub}{STREAMS_ROUTE}{target}"
    headers = {passes.PASS_HEADER: shown}
    return httpx.put(url, content=body, headers=headers, verify=tls.pinning(net.site))


def test_a_piece_cannot_outgrow_its_stream_or_leave_a_gap(net):
    net.shelf.allow(Allowance(streamed={"site-0": 2 * PIECE_BYTES}))
    short, long = (f"{NAME.hex()}?size={size}" for size in (4, 2 * PIECE_BYTES))
    assert put(net, f"{long}&at=0", bytes(PIECE_BYTES + 1)).status_code == 413
    assert put(net, f"{short}&at=0", b"12345").status_code == 413
    assert put(net, f"{short}&at=0", iter([b"12345"])).status_code == 413
    for start, body, held in ((2, b"34", 0), (0, b"12", 2), (0, b"xxxx", 2), (2, b"34", 4)):
        assert put(net, f"{short}&at={start}", body).headers["secagg-held"] == str(held)
        assert net.shelf.received("site-0", NAME, 4) == (b"1234" if held == 4 else None)


def test_a_site_cannot_take_back_an_upload_once_its_step_is_over(net):
    net.shelf.allow(Allowance(relayed={"site-0": 4}))
    key, trust = tls.read_key(net.site / tls.NODE_KEY), relay_trust(net)
    client = StreamClient(net.relay, trust, "relay-0", "site-0", key)
    client.send(NAME, b"1234", soon())
    net.shelf.allow(Allowance())
    for size in (0, 1):
        with pytest.raises(StreamFailed):
            client._put(bytes(32), memoryview(bytes(size)), 0, size, soon())
    assert net.relays.received("site-0", NAME, 4) == b"1234"


def relay_trust(net):
    certificate = party_folder(net.root, "relay-0") / tls.CERTIFICATE
    return tls.trusting(certificate.read_text(), by_name=False)


def test_a_stalled_request_keeps_no_erased_stream_on_the_disk(net):
    net.shelf.allow(Allowance(streamed={"site-0": 2**20}))

    def stalling():
        yield bytes(2**19)
        eventually(lambda: net.shelf.held("site-0", NAME, 2**20))
        net.shelf.forget("site-0")
        descriptors = Path(f"/proc/{net.pids['coordinator']}/fd")
        eventually(
            lambda: not any(NAME.hex() in str(fd.resolve()) for fd in descriptors.iterdir()), 5
        )
        yield bytes(2**19)

    client = Courier(net.site, net.hub).connect()
    length = {"content-length": str(2**20)}
    with client._ask("PUT", f"{NAME.hex()}?size={2**20}&at=0", soon(), length, stalling()) as got:
        assert got.headers["secagg-held"] == "0"
    assert files_of(net.shelf) == []


def test_a_pass_serves_one_party_one_server_one_request_and_a_short_time(net, monkeypatch):
    net.shelf.allow(Allowance(streamed={"site-0": 4}))
    target = f"{NAME.hex()}?size=4&at=0"
    for wrong in ({"holder": "site-1"}, {"server": "relay-0"}, {"signed": target[:-1] + "1"}):
        assert put(net, target, b"1234", **wrong).status_code == 401
    with monkeypatch.context() as patch:
        patch.setattr(passes, "time", SimpleNamespace(time=lambda: time.time() - 600))
        assert put(net, target, b"1234").status_code == 401
    assert files_of(net.shelf) == []
    assert put(net, target, b"1234").status_code == 204


def test_a_site_cannot_push_more_than_one_reply_through_flower(net):
    def status(site, size):
        headers = signed_headers(tls.read_key(party_folder(net.root, site) / tls.NODE_KEY))
        url, trust = f"https://{net.hub}/v1/fleet/push-object", tls.pinning(net.site)
        return httpx.post(url, content=bytes(size), headers=headers, verify=trust).status_code

    net.shelf.allow(Allowance(inside={"site-1": 2**22}))
    assert status("site-0", 2**22) == 413
    assert 413 not in {status("site-0", 2**16), status("site-1", 2**22)}


def test_parts_count_together_until_the_site_is_asked_again(tmp_path):
    quota = Quota(tmp_path)
    parts = sum(quota.charge("site-0", 2**16, 4) for _ in range(1000))
    assert 2**18 < parts * 2**16 < 2**21
    assert quota.charge("site-1", 2**16, 4)
    quota.refund("site-0", 2**16)
    assert [quota.charge("site-0", 2**16, 4) for _ in range(2)] == [True, False]
    quota.renew("site-0")
    assert quota.charge("site-0", 2**16, 4)


def test_a_party_that_copies_a_sites_node_key_does_not_shrink_its_quota(tmp_path):
    Shelf(tmp_path).allow(Allowance(inside={"site-0": SIZE}))
    quota = Quota(tmp_path)
    assert quota.charge(quota.payer(["relay-0", "site-0"]), SIZE, 4)


MODEL = {"b": np.arange(500_001, dtype=np.float32), "a": np.array(7)}


def train(
    net,
    hub=None,
    relay=None,
    *,
    relays=("relay-0",),
    room=SIZE,
    protocol=PROTOCOL,
    wait=20,
    courier=None,
):
    """One `train` request through the real transport, to an app that uploads DATA."""
    courier, got = courier or Courier(net.site, hub or net.hub, relay), {}

    def app(message):
        got.update(records.sole_tensors(records.without_packet(message.content)))
        fields = {"context": NAME, "hidden": NAME, "rest": rest_digest(NAME, "a", DATA[-REST:])}
        said = Upload.said(Scope(bytes(24), 1), "site-0", **fields).sign(SigningKey.generate())
        reply = Packet("train", 1, b"announcement", DATA, said.pack())
        return Message(records.packet_records(reply), reply_to=message)

    grid = LocalGrid(lambda message, _: courier.carry(message, app), 1)
    (address,) = map(str, grid.get_node_ids())
    sites = {"site-0": SimpleNamespace(address=address, protocol=protocol)}
    directory = SimpleNamespace(sites=sites, site_at=lambda _: "site-0")
    content = RecordDict({"arrays": records.array_record(MODEL), "config": ConfigRecord()})
    dispatch = Dispatch(net.shelf, directory, float(wait), content)
    request = Packet("train", 1, b"request", room=room, relays=relays, relayed=len(DATA) - REST)
    transport = GridTransport(grid, "train", 20.0, content, [], dispatch)
    ((_, reply),) = transport.exchange({address: request})
    assert list(got) == list(MODEL) and all(np.array_equal(got[k], MODEL[k]) for k in MODEL)
    return reply


def test_with_a_relay_only_the_rest_of_an_upload_crosses_the_sites_link_to_the_coordinator(net):
    with link(net.hub) as wire:
        reply = train(net, wire.address, net.relay)
    assert (reply.via, reply.bulk, wire.bytes) == ("relay-0", DATA[-REST:], 0)
    assert net.relays.received("site-0", NAME, len(DATA)) == DATA


def test_a_site_goes_direct_if_its_relay_is_away_unlisted_or_another_server(net):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        away = f"127.0.0.1:{unused.getsockname()[1]}"
        for relay, listed in ((away, "relay-0"), (net.relay, "relay-1"), (net.hub, "relay-0")):
            reply = train(net, relay=relay, relays=(listed,))
            assert (reply.via, reply.bulk == DATA) == ("", True)
    assert files_of(net.relays) == []


@pytest.fixture
def relays_file(net):
    before = (path := net.site / RELAYS).read_bytes()
    yield path
    path.write_bytes(before)


def test_a_running_site_leaves_a_relay_once_it_is_revoked(net, relays_file):
    courier = Courier(net.site, net.hub, net.relay)
    assert train(net, courier=courier).via == "relay-0"
    ByName(entries={"relay-1": ByName.find(relays_file)["relay-1"]}).write(relays_file)
    assert train(net, courier=courier).via == ""


@pytest.mark.parametrize("kind", ["copy", "same subject", "no last newline", "not ASCII", "empty"])
def test_one_relays_certificate_does_not_shut_out_another(net, relays_file, kind, tmp_path):
    true = ByName.find(relays_file)
    published = {
        "copy": true["relay-0"],
        "same subject": tls.own_certificate(tmp_path, "relay-0"),
        "no last newline": true["relay-1"].rstrip(),
        "not ASCII": "é".encode(),
        "empty": b"",
    }
    ByName(entries={"a-relay": published[kind], "relay-0": true["relay-0"]}).write(relays_file)
    assert train(net, relay=net.relay).via == "relay-0"


def test_a_site_goes_direct_if_its_relay_gives_another_model(net, caplog):
    train(net, relay=net.relay)
    (cached,) = net.relays.path_of(b"").iterdir()
    cached.write_bytes(cached.read_bytes()[:1000] + b"\xff" + cached.read_bytes()[1001:])
    train(net, relay=net.relay)
    assert "going direct, since the relay failed: it sent another model" in caplog.text


@pytest.mark.parametrize("odd", [{"shape": (-1, 4)}, {"descr": ("<f4", [("a", "<i4")])}])
def test_a_header_that_only_hashes_like_the_models_is_refused(odd):
    header = {"descr": "<f4", "fortran_order": False, "shape": (3, 4)} | odd
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    array = Array("float32", (3, 4), "numpy.ndarray", file.getvalue() + bytes(48))
    with pytest.raises(VerificationError, match="not a NumPy array"):
        records.views({"a": array})


@contextmanager
def hostile_relay(net, answer, pause=0.0):
    """It has the true relay's key, gives its name, and then sends `answer` again and again."""
    folder = party_folder(net.root, "relay-0")
    context = tls.serving(folder / tls.CERTIFICATE, folder / tls.KEY)
    named = b"HTTP/1.1 401 \r\nsecagg-server: relay-0\r\ncontent-length: 0\r\n\r\n"

    def serve():
        with suppress(OSError):
            while plain := port.accept()[0]:
                time.sleep(pause)
                with context.wrap_socket(plain, server_side=True) as near, suppress(OSError):
                    if b"?size=" not in near.recv(2**16):
                        near.sendall(named)
                        continue
                    for _ in range(600):
                        near.sendall(answer)
                        time.sleep(0.1)
                    waited_out.append(True)

    with socket.create_server(("127.0.0.1", 0)) as port:
        waited_out = []
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{port.getsockname()[1]}"
        port.shutdown(socket.SHUT_RDWR)
    assert not waited_out


@pytest.mark.parametrize(
    "answer, why",
    [
        (b"HTTP/1.1 102 \r\n\r\n", "the time ran out"),
        (b"HTTP/1.1 302 \r\nlocation: https:x\r\ncontent-length: 0\r\n\r\n", "malformed"),
        (b"HTTP/1.1 200 \r\n\r\n" + bytes(2**22), "more than the stream holds"),
        (b"HTTP/1.1 503 \r\nset-cookie: a=\xe9\r\ncontent-length: 0\r\n\r\n", "cannot be reached"),
    ],
    ids=["stalls", "malformed", "endless", "cookie"],
)
def test_a_relay_can_neither_hang_a_site_nor_crash_it(net, answer, why, caplog):
    with hostile_relay(net, answer) as address:
        reply = train(net, relay=address, wait=8)
    assert (reply.via, reply.bulk == DATA) == ("", True)
    assert why in caplog.text


def test_a_handshake_that_ends_after_the_deadline_cannot_hang_a_site(net, monkeypatch):
    def slowly(*arguments, connect=socket.create_connection, **options):
        time.sleep(0.7)
        return connect(*arguments, **options)

    monkeypatch.setattr(socket, "create_connection", slowly)
    with hostile_relay(net, b"HTTP/1.1 102 \r\n\r\n", pause=0.4) as address:
        connection = Connection(f"https://{address}", relay_trust(net))
        with pytest.raises(httpx.TransportError):
            connection.ask("GET", "?size=1", time.monotonic() + 1).__enter__()


def test_a_site_goes_direct_after_a_fault_that_nobody_foresaw(net, monkeypatch):
    monkeypatch.setattr("secagg.transports.flower.courier.relay_at", lambda *_: int("junk"))
    reply = train(net, relay=net.relay)
    assert (reply.via, reply.bulk == DATA) == ("", True)


def test_a_site_that_sends_too_much_is_refused_by_both_and_says_so_at_once(net):
    reply = train(net, relay=net.relay, room=len(DATA) - 1)
    assert "more than the plan allows" in reply.reason and reply.cause is Cause.ABSENT
    assert files_of(net.shelf) == files_of(net.relays) == []


def test_a_site_of_the_first_release_gets_and_sends_all_through_flower(net):
    with link(net.hub) as wire:
        reply = train(net, wire.address, protocol=1)
    assert (reply.bulk == DATA, wire.bytes) == (True, 0)
    assert net.shelf.allowance == Allowance(inside={"site-0": len(DATA)})


def test_a_reply_cannot_name_a_stream_that_has_not_come(net, monkeypatch):
    monkeypatch.setattr("secagg.transports.streams.client.StreamClient.send", lambda *_: None)
    reply = train(net)
    assert reply == replace(reply, cause=Cause.INVALID) and "not arrived whole" in reply.reason
