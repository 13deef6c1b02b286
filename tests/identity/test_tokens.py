import json

import pytest
from jwcrypto.common import base64url_decode, base64url_encode
from jwcrypto.jwk import JWK
from jwcrypto.jws import JWS

from secagg.crypto.signing import SigningKey
from secagg.errors import VerificationError
from secagg.identity.evidence import hash_sources, software_evidence
from secagg.identity.tokens import Subject, issue_token, verify_token

ROOT, HOLDER = SigningKey.generate(), SigningKey.generate()
CLINIC = Subject("clinic", "site", "ward-1")
NOW = 1_800_000_000


def token(root=ROOT, subject=CLINIC, audience="federation", now=NOW):
    evidence = software_evidence()
    return issue_token(root, subject, HOLDER.public, audience, evidence, now=now, lifetime=3600)


def verify(text):
    return verify_token(text, ROOT.public, CLINIC, "federation", NOW + 1)


def claims():
    return json.loads(base64url_decode(json.loads(token())["payload"]))


def signed_by_root(payload):
    jws = JWS(json.dumps(payload).encode())
    jws.add_signature(JWK.from_pyca(ROOT.ed25519), protected={"alg": "Ed25519"})
    jws.add_signature(JWK.from_pyca(ROOT.mldsa), protected={"alg": "ML-DSA-65"})
    return jws.serialize()


def with_signatures(choose):
    envelope = json.loads(token())
    return json.dumps({**envelope, "signatures": choose(*envelope["signatures"])})


def test_a_token_names_its_holders_key_and_says_that_its_evidence_is_software():
    identity = verify(token())
    assert identity.key.raw == HOLDER.public.raw
    assert identity.evidence == software_evidence()
    assert claims()["evidence"] == "software"
    assert claims()["sub"] == "spiffe://clinic/site/ward-1"


def unsigned(first, second):
    return [{"protected": base64url_encode('{"alg":"none"}'), "signature": ""}, second]


def with_key(text):
    payload = claims()
    payload["cnf"]["keys"][0]["x"] = text
    return signed_by_root(payload)


BAD_TOKENS = {
    "expired": (lambda: token(now=NOW - 3600), "has expired"),
    "another audience": (lambda: token(audience="other"), "another audience"),
    "another root": (lambda: token(root=SigningKey.generate()), "no valid Ed25519 signature"),
    "another name": (lambda: token(subject=Subject("clinic", "site", "ward-2")), "names .*ward-2"),
    "another organisation": (lambda: token(subject=Subject("bank", "site", "ward-1")), "bank"),
    "another role": (lambda: token(subject=Subject("clinic", "coordinator", "ward-1")), "names"),
    "Ed25519 stripped": (lambda: with_signatures(lambda a, b: [b]), "two signatures"),
    "ML-DSA stripped": (lambda: with_signatures(lambda a, b: [a]), "two signatures"),
    "Ed25519 twice": (lambda: with_signatures(lambda a, b: [a, a]), "no valid ML-DSA-65"),
    "ML-DSA twice": (lambda: with_signatures(lambda a, b: [b, b]), "no valid Ed25519"),
    "alg none": (lambda: with_signatures(unsigned), "no valid Ed25519"),
    "other claims": (
        lambda: json.dumps({**json.loads(token()), "payload": json.loads(token())["payload"]}),
        "no valid Ed25519",
    ),
    "no expiry": (lambda: signed_by_root({**claims(), "exp": None}), "malformed: exp"),
    "a short key": (lambda: with_key("AAAA"), "public key has"),
    "a key that is not base64": (lambda: with_key("A"), "key that is not valid"),
    "oversized": (lambda: token() + " " * 20_000, "longer than"),
    "not JSON": (lambda: "a.b.c", "not a JWS"),
}


@pytest.mark.parametrize("case", BAD_TOKENS)
def test_a_bad_token_is_refused_with_its_cause(case):
    make, cause = BAD_TOKENS[case]
    with pytest.raises(VerificationError, match=cause):
        verify(make())


def test_the_hash_of_code_covers_c_and_compiled_modules_but_for_one_left_out(tmp_path):
    hashes = [hash_sources([tmp_path])]
    for name in ("built.so", "source.c", "other.so"):
        (tmp_path / name).write_text("code")
        hashes.append(hash_sources([tmp_path], without=[tmp_path / "built.so"]))
    assert hashes[0] == hashes[1]
    assert len({*hashes, hash_sources([tmp_path])}) == 4
