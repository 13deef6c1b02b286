"""A response to a challenge of distance, and the audit record of distances, keep their bytes."""

from types import SimpleNamespace

from secagg.audit.records import Line
from secagg.crypto.signing import SigningKey
from secagg.protocol.distance import farthest_km, respond, verify_response
from tests.vectors.reference import ED25519_BYTES, compute, load

KEY, VECTOR = SigningKey(load("key")["private"]), load("distance")


def test_a_response_signs_the_plan_and_the_challenge_under_its_own_label():
    plan, challenge, old = VECTOR["plan"], VECTOR["challenge"], VECTOR["response"]
    verify_response(KEY.public, plan, challenge, old)
    signed = compute({"label": "distance", "function": "frame"}, [plan + challenge])
    new = respond(SimpleNamespace(key=KEY, plan_digest=plan), challenge)
    assert new[:ED25519_BYTES] == old[:ED25519_BYTES] == KEY.ed25519.sign(signed)
    assert farthest_km(VECTOR["microseconds"]) == VECTOR["km"]


def test_the_record_of_distances_is_written_as_it_was():
    old = Line.split(VECTOR["record"].encode().strip())
    old.verify(KEY.public)
    assert Line.sign(old.parse(), KEY).body == old.body
