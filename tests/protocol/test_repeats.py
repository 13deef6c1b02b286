"""A coordinator that repeats a request without one site, to subtract one sum from the other."""

from dataclasses import replace

import numpy as np
import pytest

from secagg import provision
from secagg.config.loading import find_config, load_config
from secagg.enrolment.planning import draft_plan
from secagg.protocol.policy import Policy
from secagg.runs.proposal import in_plain_words
from secagg.training.catalogue import load_trainer
from secagg.training.site import SiteTraining
from tests.simulator import Simulator


def round_on(simulator, model, **options):
    simulator.begin(**options)
    for site, given in simulator.assignments.items():
        simulator.assignments[site] = replace(given, model=model)
    return simulator.finish()


def test_a_site_notices_a_model_that_it_has_trained_before(caplog):
    simulator = Simulator(4)
    simulator.change(0, policy=Policy(max_repeats=1))
    for model in (b"first", b"second"):
        round_on(simulator, model)
    assert not caplog.messages
    assert not round_on(simulator, b"first").excluded
    assert "site-0 is asked in round 3 for an update of the same model" in caplog.text
    (reason,) = round_on(simulator, b"first").excluded_texts.values()
    assert "max_repeats is 1" in reason


def test_a_new_model_does_not_hide_a_repeated_tally():
    simulator = Simulator(4)
    simulator.change(0, policy=Policy(max_repeats=0))
    assert not round_on(simulator, b"first", tally=True).excluded
    assert list(round_on(simulator, b"second", tally=True).excluded) == ["site-0"]


@pytest.mark.parametrize(
    ("folder", "policy", "repeats"),
    [("", "", True), ("sites/site-0", "", False), ("sites/site-0", "reproducible = true", True)],
)
def test_only_an_experiment_trains_from_the_public_seed(tmp_path, folder, policy, repeats):
    config = load_config(find_config("quickstart"), ["sites=5", "training.steps=2"])
    (provision(tmp_path, 5) / "sites/site-0/policy.toml").write_text(policy)
    trainer = load_trainer(config)
    settings = {"server-round": 1, "statistics": trainer.statistics.model_dump_json()}
    site, model = SiteTraining(config, tmp_path / folder), trainer.initial_model()
    first, second = (site.train(0, model, settings)[0] for _ in range(2))
    assert all(np.array_equal(first[name], second[name]) for name in first) == repeats


def words(colluders=1, **organisations):
    options = {"scheme": "mask", "filter": "none", "min_sites": None, "colluders": colluders}
    return in_plain_words(draft_plan(list("abcd"), organisations=organisations, **options))


def test_the_plan_says_what_repeating_a_request_leaves():
    assert "repeats a request without one site" in words()


def test_the_plan_says_when_one_organisation_is_more_than_the_colluders():
    assert "not organisations" not in words()
    assert "north, with the coordinator, could READ" in words(a="north", b="north")
    assert "north, alone, could READ" in words(a="north", b="north", coordinator="north")
    assert "north, alone, could READ" in words(0, a="north", coordinator="north")
    for safe in (words(2, a="north", b="north"), words(a="north", coordinator="north")):
        assert "counts sites, not organisations: north" in safe
        assert "READ" not in safe
