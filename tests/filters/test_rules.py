import numpy as np
import pytest
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy.multikrum import select_multikrum

from secagg import InMemoryFederation
from secagg.config.loading import find_config, load_config
from secagg.errors import ConfigError
from secagg.filters.rules import foolsgold, multi_krum, norm
from tests.filters.scenes import observe, play


def test_norm_rejects_above_its_limit_and_allows_for_weight():
    updates = np.outer([1, 1, 1, 2, -3], np.ones(10))
    assert norm(observe(updates)).rejected == {"4": "update 3.0× the median length"}
    assert list(norm(observe(updates), limit=1.5).rejected) == ["3", "4"]
    assert norm(observe(updates, weights=[1, 1, 1, 1, 2])).rejected == {}


def kept_by_flower(updates, attackers, keep):
    contents = [
        RecordDict({"arrays": ArrayRecord([update]), "metrics": MetricRecord({"site": site})})
        for site, update in enumerate(updates)
    ]
    return sorted(each["metrics"]["site"] for each in select_multikrum(contents, attackers, keep))


@pytest.mark.parametrize("seed", range(3))
def test_multi_krum_on_sketches_keeps_what_flower_keeps_of_whole_updates(seed):
    rng = np.random.default_rng(seed)
    updates = 1 + rng.normal(size=(9, 5000))
    flipped, noisy = rng.choice(9, 2, replace=False)
    updates[flipped] -= 2  # no longer than the others
    updates[noisy] += 1.5 * rng.normal(size=5000)
    federation = InMemoryFederation(9, filter={"rule": "multi-krum", "options": {"attackers": 2}})
    assert federation.aggregate(updates).accepted == kept_by_flower(updates, 2, keep=7)


@pytest.mark.parametrize("attackers", [1, 2, 4])
def test_multi_krum_on_exact_distances_is_flowers_even_in_close_cases(attackers):
    for updates in np.random.default_rng(0).normal(size=(10, 11, 6)):
        rejected = multi_krum(observe(updates), attackers=attackers).rejected
        kept = [site for site in range(11) if str(site) not in rejected]
        assert kept == kept_by_flower(updates, attackers, keep=11 - attackers)


def test_krum_with_5_sites_and_2_attackers_is_refused_before_training():
    overrides = ["sites=5", "filter.rule=multi-krum", "filter.options.attackers=2"]
    with pytest.raises(
        ConfigError, match=r"filter\.options\.attackers: .* 7 sites, and there are 5"
    ):
        load_config(find_config("quickstart"), overrides)


def test_multi_krum_accepts_nobody_when_too_few_are_left_to_judge():
    assert len(multi_krum(observe(np.eye(4))).rejected) == 4


def test_foolsgold_rejects_sybils_and_remembers_them():
    rounds = np.random.default_rng(0).normal(size=(6, 8, 2000))
    rounds[:5, 7] = rounds[:5, 6]
    assert [list(verdict) for verdict in play(foolsgold, rounds)] == [[6, 7]] * 6


def test_foolsgold_keeps_sites_that_are_all_alike():
    assert foolsgold(observe(np.ones((5, 10)))).rejected == {}


@pytest.mark.parametrize("rule", [norm, multi_krum])
def test_a_reason_says_little_about_a_huge_update(rule):
    updates = np.eye(5)
    updates[0] *= 12_345.678
    assert "over 100× the median" in rule(observe(updates)).rejected["0"]
