"""Enrolling relays with the commands: who gets which keys, and what a plan says of them."""

import json
import re
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from cryptography import x509

from secagg import SecAggError
from secagg.config.loading import find_config, load_config
from secagg.enrolment import tls
from secagg.enrolment.planning import draft_plan, plan_text
from secagg.enrolment.public_files import Request
from secagg.identity.evidence import software_evidence
from secagg.reports.comparison import StoredRun
from secagg.reports.guarantees import guarantees
from secagg.runs.results import LINKS, Summary
from secagg.services import issuer
from secagg.storage.party_folder import NODES, RELAYS, ByName, open_party, update_policy
from secagg.transports.streams.client import SERVER_HEADER
from tests.commands import SITES, agree, enrol_everyone, secagg
from tests.reports.folders import a_round, write_run

PROPOSE = "plan propose local *.bulletin.json"
USUAL = {"scheme": "mask", "filter": "auto", "colluders": 1, "min_sites": None}


@pytest.fixture
def enrolled(tmp_path, monkeypatch):
    """East and west each run a relay beside their site."""
    monkeypatch.chdir(tmp_path)
    enrol_everyone()
    for name in ("east", "west"):
        secagg(f"relay init {name}-relay --name {name}-relay --org {name}.bulletin.json")
        secagg(f"org enrol {name}-root {name}-relay.request.json")


@pytest.fixture
def agreed(enrolled):
    agree()
    for name in ("east-relay", "west-relay"):
        secagg(f"accept {name} *.bulletin.json")


def table(folder, file):
    return ByName.find(Path(folder, file))


def planned(file="plan.json"):
    return json.loads(Path(file).read_text())


def test_each_party_learns_the_keys_of_those_that_it_talks_to(agreed):
    relays = ("east-relay", "west-relay")
    nodes = {name: tls.public_pem(Path(name)) for name in (*SITES, *relays)}
    certificates = {name: Path(name, tls.CERTIFICATE).read_bytes() for name in relays}
    assert planned()["relays"] == {"east-relay": "east", "west-relay": "west"}
    assert sorted(planned()["sites"]) == sorted(SITES)
    assert table("hub", NODES) == nodes
    assert table("east-relay", NODES) == {site: nodes[site] for site in SITES}
    assert table("north", RELAYS) == certificates
    assert Path("east-relay", tls.PEER).read_bytes() == Path("hub", tls.CERTIFICATE).read_bytes()
    shown = x509.load_pem_x509_certificate(certificates["east-relay"])
    assert shown.subject.rfc4514_string() == "CN=east-relay"
    assert "spiffe://east/relay/east-relay" in secagg("token inspect east-relay --at north")


def test_a_revocation_reaches_the_relays_table_and_the_nodes_table(agreed):
    secagg("org revoke west-root west-relay")
    secagg("org revoke north-root north")
    for folder in ("hub", "east", "east-relay"):
        secagg(f"accept {folder} west.bulletin.json north.bulletin.json")
    assert sorted(table("hub", NODES)) == ["east", "east-relay", "west"]
    assert sorted(table("east-relay", NODES)) == ["east", "west"]
    assert sorted(table("east", RELAYS)) == ["east-relay"]


def test_an_organisation_cannot_speak_for_the_relay_of_another(agreed):
    secagg("relay init impostor --name east-relay --org west.bulletin.json")
    secagg("org enrol west-root east-relay.request.json")
    before = table("north", RELAYS), table("hub", NODES)
    for folder in ("north", "hub"):
        secagg(f"accept {folder} west.bulletin.json")
    assert (table("north", RELAYS), table("hub", NODES)) == before


@pytest.mark.parametrize("setting", ["relays=0", "aggregation.scheme=mk-ckks"])
def test_the_next_plan_can_do_without_them(agreed, setting):
    agree(f"--set {setting}", "next.json")
    assert "relays" not in planned("next.json")
    assert sorted(table("hub", NODES)) == sorted(SITES)
    assert not Path("north", RELAYS).exists()


def test_whoever_signs_is_told_what_a_relay_can_do(enrolled):
    secagg(f"{PROPOSE} --set filter.rule=none")
    shown = secagg("plan sign north-root plan.json --yes")
    assert "east runs the site east (weight 480) and the relay east-relay" in shown
    assert "A relay SEES the model" in shown and "it counts as the coordinator" in shown
    assert "can spoil the model.\n  So can a relay" in shown
    secagg(f"{PROPOSE} --out filtered.json")
    assert "So can a relay" not in secagg("plan sign north-root filtered.json --yes")


def test_a_relays_folder_has_a_status_and_a_backup(agreed):
    shown = secagg("status east-relay")
    assert "east-relay of east, in plan" in shown and "not running" in shown
    secagg("backup relay.tar.gz --dir east-relay")
    with tarfile.open("relay.tar.gz") as archive:
        archive.extractall("restored", filter="data")
    restored = Path("restored/east-relay")
    assert open_party(restored)[0].name == "east-relay"
    assert tls.public_pem(restored) == table("hub", NODES)["east-relay"]


def test_a_relay_gets_its_token_from_the_issuer(agreed):
    expected = f'kind = "software"\nmeasurements = ["{software_evidence().measurement}"]'
    Path("references.toml").write_text(f"[members.east-relay]\n{expected}")
    before = open_party(Path("east-relay"))[0].token
    with issuer.serving(Path("east-root"), Path("references.toml"), "127.0.0.1:0") as address:
        update_policy(Path("east-relay"), attestation={"issuer": address})
        secagg("token renew east-relay")
    assert open_party(Path("east-relay"))[0].token != before
    assert "coordinator would accept it" in secagg("token inspect east-relay --at hub")


def test_a_sites_check_knows_a_relay_by_its_certificate(agreed):
    def finding(holder):
        class Named(BaseHTTPRequestHandler):
            def end_headers(self):
                self.send_header(SERVER_HEADER, "west-relay")
                super().end_headers()

        with HTTPServer(("127.0.0.1", 0), Named) as server:
            context = tls.serving(Path(holder, tls.CERTIFICATE), Path(holder, tls.KEY))
            server.socket = context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            address = f"127.0.0.1:{server.server_port}"
            shown = secagg(f"site check north --coordinator {address} --relay {address}", status=1)
            server.shutdown()
        return shown

    assert re.search("ok +relay .* the certificate of west-relay", finding("west-relay"))
    assert re.search("FAIL +relay .* is not that of east-relay or west-relay", finding("hub"))


def test_mistakes_with_a_relay_are_named(agreed):
    secagg("relay init north --name north --org north.bulletin.json")
    nowhere = "--coordinator 127.0.0.1:0"
    for line, cause in {
        "relay init new --name referee --org east.bulletin.json": "'referee' is reserved",
        "org enrol north-root north.request.json": "north is enrolled as a site",
        f"site check east-relay {nowhere}": "is a relay's folder, not a site's",
        f"relay check east {nowhere}": "is a site's folder, not a relay's",
        f"{PROPOSE} --set relays=1 --set aggregation.scheme=mk-ckks": 'need the scheme "mask"',
    }.items():
        with pytest.raises(SecAggError, match=cause):
            secagg(line)


def test_an_organisation_does_not_sign_a_plan_that_takes_its_relay_for_a_site(enrolled):
    secagg(PROPOSE)
    plan = planned()
    plan["sites"]["east-relay"] = plan["sites"]["east"]
    del plan["relays"]["east-relay"]
    Path("plan.json").write_text(json.dumps(plan))
    with pytest.raises(SecAggError, match=r"east-relay under east, .* enrolled it as a site"):
        secagg("plan sign east-root plan.json --yes")


def test_a_config_that_asks_for_relays_needs_one_that_is_enrolled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    enrol_everyone()
    with pytest.raises(SecAggError, match="no bulletin lists one"):
        secagg(f"{PROPOSE} --set relays=1")


def test_files_without_a_relay_do_not_mention_one(enrolled):
    assert b"relay" not in plan_text(draft_plan(4, **USUAL))
    assert "relays" not in load_config(find_config("local")).model_dump()
    assert "certificate" not in Request.read_signed(Path("east.request.json")).model_dump()


@pytest.mark.parametrize(
    ("sites", "relays", "cause"),
    [
        (3, 4, "3 sites can have at most 3"),
        (1023, 2, "1023 sites can have at most 1"),
        (3, -1, "a whole number from 0"),
        (3, ["site-0"], "'site-0' is reserved, or is a site's"),
        (3, ["coordinator"], "'coordinator' is reserved"),
    ],
)
def test_a_plan_refuses_these_relays(sites, relays, cause):
    with pytest.raises(SecAggError, match=f"relays: .*{cause}"):
        draft_plan(sites, relays=relays, **USUAL)


def test_a_report_does_not_take_a_relay_for_a_site(tmp_path):
    out = write_run(tmp_path / "out", a_round(sites=SITES), sites=3, relays=1)
    (out / LINKS).write_text((out / LINKS).read_text().replace("referee", "near"))
    Summary.find(out).model_copy(update={"relays": ["near"]}).write(out)
    run = StoredRun.read(out)
    assert run.sites == sorted(SITES)
    assert any("counts as the coordinator" in each.detail for each in guarantees(run))


def test_only_the_local_engine_starts_relays(tmp_path):
    with pytest.raises(SecAggError, match='relays: the engine "inprocess" starts none'):
        secagg(f"run local --engine inprocess --set relays=1 --out {tmp_path / 'out'}")
    assert not (tmp_path / "out").exists()
