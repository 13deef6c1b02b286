"""Each statement has the label and the bytes that it was released with.

A type is found by the label that it verifies, so a class may be renamed if it keeps its label.
"""

from contextlib import suppress

import pytest

from secagg.crypto.signing import SigningKey
from secagg.errors import VerificationError
from secagg.protocol.steps import MOVES
from secagg.protocol.wire import Scope, Signed, Statement
from tests.vectors.reference import ED25519_BYTES, load, released

KEY = SigningKey(load("key")["private"])
VECTORS = load("statements")
STATEMENTS = VECTORS["statements"]


def leaves(kind):
    below = [each for each in kind.__subclasses__() if each.__module__.startswith("secagg.")]
    return {leaf for each in below for leaf in leaves(each)} or {kind}


def signed(vector):
    return Signed(body=vector["body"], signature=vector["signature"])


def verify(kind, vector):
    given = VECTORS["receiver"] | vector
    scope = Scope(given["run"], given["round"])
    return kind.verify(signed(vector), KEY.public, given["sender"], scope, given["sites"])


def label_of(kind):
    for label, vector in STATEMENTS.items():
        with suppress(VerificationError):
            verify(kind, vector)
            return label
    return f"no vector verifies as {kind.__name__}"


@pytest.fixture(scope="module")
def kinds():
    in_steps = {kind for move in MOVES.values() for kind in (move.request, move.reply)}
    labelled = [(label_of(kind), kind) for kind in in_steps | leaves(Statement)]
    assert sorted(label for label, _ in labelled) == sorted(STATEMENTS)
    return dict(labelled)


def test_each_step_has_its_released_name_and_statements():
    steps = {step: [label_of(move.request), label_of(move.reply)] for step, move in MOVES.items()}
    assert steps == VECTORS["steps"]


@pytest.mark.parametrize("label", STATEMENTS)
def test_a_statement_verifies_and_is_signed_again_as_it_was(kinds, label):
    vector = STATEMENTS[label]
    statement = verify(kinds[label], vector)
    again = statement.sign(KEY)
    assert again.body == vector["body"]
    assert again.signature[:ED25519_BYTES] == vector["signature"][:ED25519_BYTES]
    assert again.digest == statement.digest == vector["digest"]
    assert verify(kinds[label], {"body": again.body, "signature": again.signature}) == statement


def test_a_signed_statement_travels_as_it_did():
    envelope = VECTORS["envelope"]
    assert signed(STATEMENTS[envelope["of"]]).pack() == envelope["packed"]


def test_a_joint_signature_is_on_both_salted_hashes_in_order(kinds):
    labels = "Confirmation", "Seeds"
    one, other = (verify(kinds[label], STATEMENTS[label]) for label in labels)
    pair = one.sign_with(other, KEY)
    hashes = [
        released("salted statement", each.joint[0], label, STATEMENTS[label]["body"])
        for each, label in zip(pair, labels, strict=True)
    ]
    assert [each.joint[1] for each in pair] == hashes[::-1]
    KEY.public.verify(pair[0].signature, "two statements", b"".join(sorted(hashes)))


@pytest.mark.parametrize("why", VECTORS["refused"])
def test_a_statement_is_refused_for(kinds, why):
    changes = VECTORS["refused"][why]
    vector = {"label": changes["like"], **STATEMENTS[changes["like"]], **changes}
    if "flip" in changes:
        signature = bytearray(vector["signature"])
        signature[changes["flip"]] ^= 1
        vector["signature"] = bytes(signature)
    with pytest.raises(VerificationError):
        verify(kinds[vector["label"]], vector)
