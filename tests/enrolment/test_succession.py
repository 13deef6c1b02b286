"""A site that holds a second plan moves on only for a genuine hello, and never back."""

import shutil
import time
from pathlib import Path

import pytest

from secagg.crypto.signing import SigningKey
from secagg.enrolment import succession
from secagg.errors import Declined, PeerError
from secagg.protocol.messages import Hello
from secagg.protocol.session import new_run
from secagg.protocol.site.machine import Site
from secagg.protocol.steps import Step
from secagg.protocol.wire import Packet, Scope
from secagg.storage.party_folder import open_party
from tests.commands import SITES, agree, enrol_everyone, secagg

EAST = Path("east")


def hello(hub, key=None, at=None):
    party, _ = open_party(Path(hub))
    said = Hello.said(
        Scope(new_run(at or time.time(), None)),
        party.name,
        token=party.token,
        revocations=party.revocations["north"].signed,
        plan=party.plan_digest,
        challenge=bytes(32),
    )
    return Packet(Step.HELLO, 0, said.sign(key or party.key).pack())


def rounds_planned():
    return open_party(EAST)[0].plan.experiment["rounds"]


@pytest.fixture(autouse=True)
def in_a_run_with_another_plan_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    enrol_everyone()
    agree()
    shutil.copytree("hub", "first-hub")
    Site(*open_party(EAST)).handle(hello("hub"), None)
    agree("--set rounds=3", "second.json")


def test_the_plan_waits_for_the_next_run():
    assert rounds_planned() == 10
    assert "its next run is under plan" in secagg("status east")
    assert not succession.follow_hello(EAST, hello("first-hub"))
    assert succession.follow_hello(EAST, packet := hello("hub"))
    assert rounds_planned() == 3
    assert Site(*open_party(EAST)).handle(packet, None).step == Step.HELLO
    assert not succession.follow_hello(EAST, hello("first-hub"))


def test_an_operator_can_take_it_at_once():
    secagg("accept east *.bulletin.json --now")
    assert rounds_planned() == 3


@pytest.mark.parametrize(
    ("how", "cause"),
    [({"key": SigningKey.generate()}, "does not verify"), ({"at": 1e9}, "a run that is over")],
    ids=["forged", "replayed"],
)
def test_a_false_hello_does_not_end_the_run(how, cause):
    with pytest.raises(PeerError, match=cause):
        succession.follow_hello(EAST, hello("hub", **how))
    assert rounds_planned() == 10


def test_a_plan_that_was_cancelled_meanwhile_is_not_taken():
    secagg("plan cancel west-root second.json")
    secagg("accept east west.bulletin.json")
    assert not succession.follow_hello(EAST, hello("hub"))
    assert "its next run" not in secagg("status east")


def test_cancelling_a_plan_does_not_bring_back_the_one_before():
    succession.follow_hello(EAST, hello("hub"))
    secagg("plan cancel east-root second.json")
    secagg("accept east *.bulletin.json")
    assert rounds_planned() == 3
    assert "was cancelled by east" in secagg("status east")


def test_a_plan_that_it_has_left_is_closed():
    first = open_party(EAST)[0]
    succession.follow_hello(EAST, hello("hub"))
    with pytest.raises(Declined, match="was followed by another"):
        succession.require_open(EAST, first.plan_digest)
    for name in SITES:  # only its own operator can go back
        secagg(f"plan sign {name}-root plan.json --yes")
    secagg("accept east *.bulletin.json")
    succession.require_open(EAST, open_party(EAST)[0].plan_digest)
    assert rounds_planned() == 10
