"""The table of steps is what the coordinator follows, and what a site holds it to."""

import itertools

import numpy as np
import pytest

from secagg.errors import PeerError
from secagg.protocol.steps import MOVES, RELAY_STEPS, SITE_STEPS, Step, following, require_turn
from tests.simulator import Simulator

UPDATES = list(np.random.default_rng(0).normal(size=(5, 100)))
# For each step, the latest step that a site may have answered.
TURNS = {
    "train": {None},
    "upload": {"train"},
    "sketch": {"upload"},
    "confirm": {"upload", "sketch"},
    "unmask": {"confirm"},
    "recover": {"unmask"},
    "blame": {"unmask", "recover"},
    "dispute": {"blame"},
}


@pytest.mark.parametrize("step", TURNS)
def test_a_site_answers_a_step_only_in_its_turn(step):
    for latest in {None, *TURNS} - {step}:
        answered = SITE_STEPS[: SITE_STEPS.index(latest) + 1] if latest else ()
        if latest in TURNS[step]:
            require_turn(Step(step), answered)
        else:
            with pytest.raises(PeerError):
                require_turn(Step(step), answered)


@pytest.mark.parametrize(
    ("settings", "mishap", "path"),
    [
        ({}, None, "train upload confirm"),
        ({"rule": "norm"}, None, "train upload sketch confirm"),
        ({"referee": True}, None, "train upload judge confirm close"),
        ({"scheme": "ckks", "rule": "norm"}, None, "key train upload sketch judge open close"),
        ({}, "vanishes", "train upload confirm unmask recover"),
        ({"rule": "norm"}, "lies", "train upload sketch confirm unmask blame close"),
        (
            {"rule": "norm", "referee": True},
            "lies",
            "train upload sketch judge confirm unmask blame arbitrate close",
        ),
    ],
)
def test_a_round_takes_only_the_steps_that_it_needs(settings, mishap, path):
    federation = Simulator(**settings).begin(UPDATES)
    if mishap == "vanishes":
        federation.drop(4, "unmask")
    if mishap == "lies":
        federation.add_to_upload(4, {0: 12345})
    federation.finish()
    sent = [request.step for _, request in federation.sent if request.round]
    assert " ".join(step for step, _ in itertools.groupby(sent)) == path


def test_every_step_of_a_round_can_be_reached_and_leads_forwards():
    order = list(Step)
    of_a_round = [step for step in order[order.index(Step.KEY) :] if step not in RELAY_STEPS]
    assert {later for step in (None, *of_a_round) for later in following(step)} == set(of_a_round)
    assert all(order.index(a) < order.index(b) for a in MOVES for b in following(a))
