"""Every attacker through the real protocol, with five sites on digits. The last is hostile."""

import re
from pathlib import Path

import pytest

from secagg import SecAggError
from secagg.attacks.adversary import ATTACKS
from secagg.config.loading import find_config, load_config
from secagg.errors import ConfigError
from secagg.experiments.runner import run_config
from secagg.protocol.reasons import Cause
from secagg.training.catalogue import load_trainer
from secagg_clients.app import build

HONEST = ["site-0", "site-1", "site-2", "site-3"]
MANUAL = Path(__file__).parents[2] / "docs" / "filtering.md"


@pytest.fixture
def run(tmp_path):
    def run(attack, *overrides, rounds=1):
        settings = ["engine=inprocess", "sites=5", f"rounds={rounds}", "attack.options={}"]
        settings += [f"attack.name={attack}", *overrides]
        config = load_config(find_config("quickstart"), settings)
        return run_config(config, tmp_path / "out", lambda report: None).rounds

    return run


CAUGHT_AT_ONCE = [
    ("scale", {}, "× the median length"),
    ("noise", {"length": 10}, "× the median length"),
    ("backdoor", {"factor": 10}, "× the median length"),
    ("ipm", {"factor": -10}, "× the median length"),
    ("on-off", {"factor": -10, "period": 1}, "× the median length"),
    ("bit-flip", {"bits": 1000}, "announced an update|NaN or infinity"),
    ("one-tensor", {}, "'3.bias' changes by"),
    ("not-a-number", {}, "NaN or infinity"),
]
SUBTLE = ATTACKS.keys() - {name for name, *_ in CAUGHT_AT_ONCE}
SUBTLE -= {"false-sketch", "bad-seeds", "bad-shares", "running-statistics"}


@pytest.mark.parametrize(("attack", "options", "reason"), CAUGHT_AT_ONCE)
def test_a_blatant_attack_is_excluded_in_its_first_round(run, attack, options, reason):
    (report,) = run(attack, *(f"attack.options.{key}={value}" for key, value in options.items()))
    assert report.accepted == HONEST
    assert re.search(reason, report.excluded["site-4"])


@pytest.mark.parametrize("attack", sorted(SUBTLE))
@pytest.mark.long
def test_a_subtle_attack_reaches_the_filter_and_costs_no_honest_site(run, attack):
    for report in run(attack, rounds=2):
        assert set(report.accepted) >= set(HONEST)
        assert report.excluded.get("site-4", "keeps").startswith(("keeps", "update "))


def test_with_no_filter_the_backdoor_works_on_digits(run):
    last = run("backdoor", "attack.options.factor=5", "filter.rule=none", rounds=3)[-1]
    assert last.metrics["backdoor_success"] > 0.8


def test_a_site_that_lies_about_its_sketch_is_named_and_costs_one_round(run):
    spoiled, following = run("false-sketch", rounds=2)
    assert spoiled.status == "void"
    assert list(spoiled.excluded) == ["site-4"]
    assert following.accepted == HONEST
    assert following.cause("site-4") is Cause.EXPELLED


def test_bad_seeds_are_refused_and_the_shares_stand_in(run):
    (report,) = run("bad-seeds")
    assert report.accepted == [*HONEST, "site-4"]
    assert any(re.search("site-4 .* other than the one committed", w) for w in report.warnings)


def test_a_dealer_of_bad_shares_is_kept_out_and_costs_one_round(run):
    spoiled, following = run("bad-shares", rounds=2)
    assert spoiled.status == "void"
    assert following.accepted == HONEST
    assert following.cause("site-4") is Cause.SUSPENDED


@pytest.mark.parametrize(
    ("attack", "override", "message"),
    [
        ("alie", "engine=simulation", "attack.name: alie must see the honest sites' updates"),
        ("sideways", "engine=simulation", 'it needs engine = "inprocess"'),
        ("bad-seeds", "aggregation.scheme=ckks", 'needs aggregation.scheme = "mask"'),
        ("scale", "attack.options.factor=big", "attack.options.factor:"),
        ("backdoor", "attack.options.share=2", "attack.options.share:"),
        ("label-flip", "attack.options.factor=2", "attack.options.factor: unknown key"),
        ("sybil", "seed=0", "attack.name: there is nothing named 'sybil'"),
    ],
)
def test_a_mistake_stops_the_run_before_it_starts(attack, override, message, tmp_path):
    settings = ["engine=inprocess", "attack.options={}", f"attack.name={attack}", override]
    with pytest.raises(ConfigError, match=re.escape(message)):
        build(load_config(find_config("quickstart"), settings), tmp_path)


def test_the_manuals_own_attack_meets_its_own_rule(run, tmp_path, monkeypatch):
    for name, code in re.findall(r"```py\n# (\w+\.py)\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    overrides = ["attack.options.boost=8", "filter.rule=my_rule:short_steps"]
    (report,) = run("my_attack:everything_is_a_seven", *overrides)
    assert report.accepted == HONEST
    assert report.excluded["site-4"].endswith("× the shortest update")


def test_an_own_attack_that_returns_no_update_is_told_so(run, tmp_path, monkeypatch):
    (tmp_path / "empty_attack.py").write_text("def attack(sites):\n    sites.train()\n")
    monkeypatch.syspath_prepend(tmp_path)
    (report,) = run("empty_attack:attack")
    assert "must return numbers of shape (1, 4810)" in report.excluded["site-4"]


def test_the_manual_lists_every_attack():
    assert [name for name in ATTACKS if f"| `{name}` |" not in MANUAL.read_text()] == []


def test_a_site_trains_no_other_model_than_the_plans(tmp_path, monkeypatch):
    config = load_config(find_config("quickstart"), ["engine=inprocess", "rounds=1", "sites=4"])
    tiny = load_trainer(config.changed(model={"hidden": [5]}))
    monkeypatch.setattr("secagg.engines.apps.load_trainer", lambda config: tiny)
    reports = []
    with pytest.raises(SecAggError, match="every round was void"):
        run_config(config, tmp_path, reports.append)
    assert "sent another model than the one in the plan" in reports[0].excluded["site-0"]
