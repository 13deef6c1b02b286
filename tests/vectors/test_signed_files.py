"""Keys, tokens, plans, public files and audit records are read and made as they were released."""

import base64
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from secagg.audit.receipts import Receipt
from secagg.audit.records import Line
from secagg.crypto.signing import SIGNATURE_BYTES, SigningKey, VerifyingKey, fingerprint
from secagg.enrolment.planning import plan_text
from secagg.enrolment.public_files import Bulletin, Request
from secagg.errors import ConfigError, VerificationError
from secagg.identity.evidence import Evidence
from secagg.identity.issuer import Answer, Applicant, Examiner, sign_evidence
from secagg.identity.revocation import RevocationList
from secagg.identity.tokens import Subject, issue_token, verify_token
from secagg.protocol.plan import plan_digest
from secagg.protocol.wire import Packet
from secagg.storage.party_folder import parse_plan
from tests.vectors.reference import ED25519_BYTES, load

KEY = SigningKey(load("key")["private"])
CREDENTIALS, RECORDS = load("credentials"), load("records")
TOKEN, LIST = CREDENTIALS["token"], CREDENTIALS["revocations"]
PUBLIC_FILES = {"request": Request, "bulletin": Bulletin}


def subject(vector):
    return Subject(vector["organisation"], vector["role"], vector["name"])


def verified(vector):
    root = VerifyingKey(vector.get("root", KEY.public.raw))
    return verify_token(vector["token"], root, subject(vector), vector["audience"], vector["now"])


def test_a_private_key_gives_its_public_key():
    vector = load("key")
    assert KEY.public.raw == vector["public"]
    assert fingerprint(KEY.public.raw) == vector["fingerprint"]


def test_a_token_verifies_until_its_last_second():
    identity = verified(TOKEN | {"now": TOKEN["expires"] - 1})
    assert (identity.key.raw, identity.expires) == (KEY.public.raw, TOKEN["expires"])
    assert identity.evidence == Evidence(TOKEN["kind"], TOKEN["measurement"])


def test_a_token_is_issued_as_it_was(monkeypatch):
    old = json.loads(TOKEN["token"])
    nonce = json.loads(base64.urlsafe_b64decode(f"{old['payload']}=="))["eat_nonce"]
    monkeypatch.setattr("secrets.token_urlsafe", lambda size: nonce)
    evidence, now = Evidence(TOKEN["kind"], TOKEN["measurement"]), TOKEN["now"]
    issued = (KEY, subject(TOKEN), KEY.public, TOKEN["audience"], evidence)
    new = json.loads(issue_token(*issued, now=now, lifetime=TOKEN["expires"] - now))
    del old["signatures"][1]["signature"], new["signatures"][1]["signature"]  # ML-DSA's is random
    assert new == old


@pytest.mark.parametrize("why", TOKEN["refused"])
def test_a_token_is_refused_for(why):
    vector, token = TOKEN | TOKEN["refused"][why], json.loads(TOKEN["token"])
    token["signatures"] = [token["signatures"][at] for at in vector.get("signatures", [0, 1])]
    with pytest.raises(VerificationError):
        verified(vector | {"token": json.dumps(token)})


def test_a_revocation_list_verifies_and_is_issued_as_it_was():
    old = RevocationList.verify(LIST["signed"], KEY.public, LIST["organisation"])
    assert (old.version, old.expires) == (LIST["version"], LIST["expires"])
    assert old.revokes(LIST["revoked"]) and not old.revokes(KEY.public.raw)
    new = RevocationList.issue(KEY, old.organisation, old.version, old.expires, LIST["keys"])
    assert new.signed[SIGNATURE_BYTES:] == old.signed[SIGNATURE_BYTES:]
    assert new.signed[:ED25519_BYTES] == old.signed[:ED25519_BYTES]


def test_a_revocation_list_is_refused_if_altered_expired_or_anothers():
    signed, name = LIST["signed"], LIST["organisation"]
    with pytest.raises(VerificationError):
        RevocationList.verify(signed.replace(b'"version":4', b'"version":5'), KEY.public, name)
    with pytest.raises(VerificationError):
        RevocationList.verify(signed, KEY.public, "south")
    genuine = RevocationList.verify(signed, KEY.public, name)
    genuine.require_current(LIST["expires"] - 1)
    with pytest.raises(VerificationError):
        genuine.require_current(LIST["expires"])


def test_an_issuer_sets_the_released_challenge_and_takes_the_released_answer(monkeypatch):
    vector, now = CREDENTIALS["issuer"], TOKEN["now"]
    drawn = [vector["key"], vector["random"]]
    monkeypatch.setattr("secrets.token_bytes", lambda size: drawn.pop(0))
    examiner, applicant = Examiner(), Applicant(subject(TOKEN), KEY.public, TOKEN["audience"])
    echo = SimpleNamespace(challenge=lambda offer, secret: secret, appraise=lambda *given: given)
    challenge = examiner.challenge(applicant, echo, vector["offer"], now)
    assert challenge == (vector["nonce"], vector["credential"])
    answer = Answer(vector["offer"], vector["nonce"], vector["evidence"], vector["signature"])
    appraised = examiner.appraise(applicant, echo, answer, now)
    assert appraised[2:4] == (vector["binding"], vector["credential"])
    signature = sign_evidence(KEY, vector["binding"], vector["evidence"])
    assert signature[:ED25519_BYTES] == vector["signature"][:ED25519_BYTES]


def test_a_plan_keeps_the_text_that_is_signed():
    vector = CREDENTIALS["plan"]
    text = plan_text(parse_plan(Path("plan.json"), vector["text"].encode()))
    assert text.decode() == vector["text"]
    assert plan_digest(text) == vector["digest"]


@pytest.mark.parametrize("name", PUBLIC_FILES)
def test_a_public_file_verifies_and_is_signed_again_as_it_was(tmp_path, name):
    (tmp_path / "old").write_text(CREDENTIALS[name])
    PUBLIC_FILES[name].read_signed(tmp_path / "old").write_signed(KEY, tmp_path / "new")
    old, new = (json.loads((tmp_path / each).read_text()) for each in ("old", "new"))
    for file in (old, new):
        file["signature"] = base64.urlsafe_b64decode(file["signature"])[:ED25519_BYTES]
    assert new == old


@pytest.mark.parametrize("name", PUBLIC_FILES)
def test_an_altered_public_file_is_refused(tmp_path, name):
    file = json.loads(CREDENTIALS[name])
    body = base64.urlsafe_b64decode(file["body"]).replace(b'"sha256:00"', b'"sha256:01"')
    file["body"] = base64.urlsafe_b64encode(body).decode()
    (tmp_path / name).write_text(json.dumps(file))
    with pytest.raises(ConfigError, match="changed after it was signed"):
        PUBLIC_FILES[name].read_signed(tmp_path / name)


@pytest.mark.parametrize("kind", RECORDS["audit"])
def test_an_audit_record_verifies_and_is_signed_again_as_it_was(kind):
    vector = RECORDS["audit"][kind]
    old = Line.split(vector["line"].encode().strip())
    old.verify(KEY.public)
    assert (old.text.decode(), old.digest) == (vector["line"], vector["digest"])
    new = Line.sign(old.parse(), KEY)
    assert (new.body, new.signature[:ED25519_BYTES]) == (old.body, old.signature[:ED25519_BYTES])
    with pytest.raises(VerificationError):
        Line(old.body.replace(b'"time":18', b'"time":19'), old.signature).verify(KEY.public)


def test_a_receipt_is_written_as_it_was():
    vector = RECORDS["receipt"]
    packet = Packet(vector["step"], vector["round"], vector["message"])
    assert Receipt.line(packet).decode() == vector["line"]
