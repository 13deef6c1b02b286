"""A real issuer over gRPC, and the parties that ask it for tokens."""

import json
import threading
import time
from pathlib import Path

import grpc
import pytest

from secagg import SecAggError
from secagg.enrolment import tls
from secagg.enrolment.organisation import open_organisation
from secagg.identity.endorsement import KEY_KINDS
from secagg.identity.evidence import software_evidence
from secagg.identity.tokens import Claims
from secagg.identity.tpm_attester import CHAIN_INDICES
from secagg.identity.tpm_emulator import Authority, emulated_tpm
from secagg.services import issuer as service
from secagg.services import renewal
from secagg.storage.party_folder import open_party, update_policy
from secagg.transports.rpc.channels import pinned_channel
from secagg.transports.rpc.issuer_client import MAX_MESSAGE_BYTES, SERVICE
from tests.commands import agree, enrol_everyone, secagg
from tests.identity.makers import raw, subordinate, with_room_below
from tests.services.hosts import eventually

REFERENCES = Path("references.toml")


def expect(measurement):
    REFERENCES.write_text(f'[members."*"]\nkind = "software"\nmeasurements = ["{measurement}"]')


@pytest.fixture(autouse=True)
def address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    enrol_everyone()
    agree()
    expect(software_evidence().measurement)
    with service.serving(Path("east-root"), REFERENCES, "127.0.0.1:0") as address:
        update_policy(Path("east"), attestation={"issuer": address})
        yield address


def claims():
    return Claims.peek(Path("east/token.json").read_text())


def refused(cause, folder="east"):
    before = Path(folder, "token.json").read_bytes()
    with pytest.raises(SecAggError, match=cause):
        secagg(f"token renew {folder}")
    assert Path(folder, "token.json").read_bytes() == before


def test_a_site_gets_a_short_lived_token_that_its_peers_accept_and_a_bulletin_leaves_alone():
    secagg("token renew east")
    secagg("accept east *.bulletin.json")
    assert claims().exp - claims().iat == 8 * 3600
    shown = secagg("token inspect east --at west")
    assert "it shows drift, not honesty" in shown and "west would accept it" in shown


@pytest.mark.parametrize("kind", KEY_KINDS[1:3], ids=lambda kind: kind.name)
def test_a_tpm_with_an_ecc_key_and_its_own_intermediate_gets_a_token(address, kind):
    root = with_room_below(Authority.create(Path("maker")))
    middle = subordinate(root)
    Path("root.der").write_bytes(raw(root.certificate))
    REFERENCES.write_text(
        f'[members.east]\nkind = "tpm"\nroots = ["root.der"]\npcrs = {{ 7 = ["{"0" * 64}"] }}'
    )
    with emulated_tpm(Path("tpm"), middle, kind) as tpm:
        update_policy(
            Path("east"), attestation={"issuer": address, "kind": "tpm", "tcti": tpm.tcti}
        )
        refused("whose certificate is missing")
        tpm.store(CHAIN_INDICES[0], raw(middle.certificate))
        secagg("token renew east")
    assert claims().evidence == "tpm"
    assert "west would accept it" in secagg("token inspect east --at west")


def test_a_service_renews_halfway_through_and_keeps_its_token_while_it_is_refused(monkeypatch):
    monkeypatch.setattr(renewal, "_GLANCE_SECONDS", 0.02)
    now, later = time.time, [0]
    monkeypatch.setattr(time, "time", lambda: now() + later[0])
    with renewal.renewing(Path("east")):
        first = claims()
        time.sleep(0.1)
        expect("sha256:other")
        later[0] = 4.1 * 3600
        time.sleep(0.1)
        assert claims() == first
        expect(software_evidence().measurement)
        eventually(lambda: claims().exp > first.exp + 4 * 3600)


def test_the_issuer_keeps_the_revocation_list_fresh_too(monkeypatch):
    before, later = open_party(Path("east"))[0].revocations["east"], time.time() + 20 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    secagg("token renew east")
    assert open_party(Path("east"))[0].revocations["east"].expires > before.expires + 86_400


def test_other_code_another_kind_and_a_revoked_member_get_no_token(address):
    expect("sha256:other")
    refused("its code has the hash sha256:.*, which is not a reference value")
    update_policy(
        Path("east"), attestation={"issuer": address, "kind": "vendor", "command": ["true"]}
    )
    refused("takes only software evidence from it")
    REFERENCES.write_text("members = {}")
    refused("has no reference values for it")
    secagg("org revoke east-root east")
    refused("has not enrolled it, or has revoked it")


def test_a_site_speaks_only_to_its_own_organisations_issuer(address):
    update_policy(Path("west"), attestation={"issuer": address})
    refused("is not this organisation's issuer", "west")
    refused("names no issuer", "north")


def test_requests_are_bounded_in_size_and_in_rate(address, monkeypatch):
    trust = grpc.ssl_channel_credentials(Path("east", tls.ISSUER_CERTIFICATE).read_bytes())
    with (
        pinned_channel(address, tls.ISSUER, trust) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        channel.unary_unary(f"/{SERVICE}/Challenge")(bytes(MAX_MESSAGE_BYTES + 1))
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    monkeypatch.setattr(service, "REQUESTS_PER_HOST", 3)
    with service.serving(Path("east-root"), REFERENCES, "127.0.0.1:0") as strict:
        update_policy(Path("east"), attestation={"issuer": strict})
        secagg("token renew east")
        refused("too many requests")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[members.east]\nkind = "sgx"', "members.east"),
        ("token_minutes = 5\nmembers = {}", "token_minutes"),
        (
            '[members.east]\nkind = "tpm"\nroots = ["plan.json"]\npcrs = {}',
            "plan.json: it holds no certificate in DER or PEM",
        ),
        ('[members.east]\nkind = "tpm"\npcrs = { 7 = ["abc"] }', "pcrs.7"),
        (
            '[members.east]\nkind = "vendor"\nprofile = "google"\nkeys = "no"',
            "members.east: cannot read",
        ),
    ],
)
def test_a_wrong_reference_is_named_before_the_issuer_starts(text, cause):
    REFERENCES.write_text(text)
    with pytest.raises(SecAggError, match=cause):
        secagg(f"issuer serve east-root --references {REFERENCES} --listen none")


def test_inspect_says_why_a_token_would_be_refused():
    Path("west/policy.toml").write_text('evidence = { east = ["tpm", "vendor"] }')
    with pytest.raises(
        SecAggError, match=r"west would refuse it: .* takes only tpm or vendor from east"
    ):
        secagg("token inspect east/token.json --at west")
    secagg("org revoke east-root east")
    secagg("accept north east.bulletin.json")
    with pytest.raises(SecAggError, match="its key was revoked"):
        secagg("token inspect east --at north")
    Path("loose.json").write_text(Path("east/token.json").read_text())
    with pytest.raises(SecAggError, match="none of that is verified"):
        secagg("token inspect loose.json")
    Path("loose.json").write_text(json.dumps({"payload": "?"}))
    with pytest.raises(SecAggError, match="not a JWS"):
        secagg("token inspect loose.json")


def test_a_caller_who_sends_nothing_is_cut_off(address, monkeypatch):
    monkeypatch.setattr(service, "PATIENCE_SECONDS", 0.1)
    trust = grpc.ssl_channel_credentials(Path("east", tls.ISSUER_CERTIFICATE).read_bytes())
    never = threading.Event()
    with (
        pinned_channel(address, tls.ISSUER, trust) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        channel.stream_unary(f"/{SERVICE}/Challenge")(iter(never.wait, True), timeout=20)
    never.set()
    assert caught.value.code() is grpc.StatusCode.CANCELLED


def test_a_member_that_no_signed_plan_names_gets_no_token():
    secagg("site init late --name late --org east.bulletin.json")
    secagg("org enrol east-root late.request.json")
    with open_organisation(Path("east-root")) as east, pytest.raises(SecAggError, match="no plan"):
        service._applicant(east, service.Application(name="late"))


def test_a_member_gets_tokens_for_its_own_plan_once_the_next_is_signed():
    audience = open_party(Path("east"))[0].plan.audience
    secagg("plan propose local *.bulletin.json --set rounds=3 --out second.json")
    secagg("plan sign east-root second.json --yes")
    secagg("token renew east")
    assert claims().aud == audience
    asked = service.Application(name="east", audience="urn:secagg:federation:other")
    with open_organisation(Path("east-root")) as east, pytest.raises(SecAggError, match="no plan"):
        service._applicant(east, asked)
