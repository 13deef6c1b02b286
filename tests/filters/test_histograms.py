"""The rule for trees, on the sums of real sites."""

import numpy as np
import pytest

from secagg.data.poisons import flip_labels
from secagg.filters.histograms import COUNTS, GRADIENTS, HESSIANS, histograms
from secagg.filters.observation import Observation, TensorSizes
from tests.training.cohort import after_census, cohort, config

SKEWED = ("data.split=dirichlet", "data.alpha=0.3")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort(3000).to_csv("cohort.csv", index=False)


def observed(parts, weights, names, memory):
    tensors = np.array([[part[name].ravel() for name in names] for part in parts.values()])
    flat = np.vstack([tensors.reshape(len(parts), -1), np.zeros(tensors[0].size)])
    counts, own = np.full(len(names), tensors.shape[2]), np.array(weights)[list(parts)]
    sizes = TensorSizes(names, counts, np.linalg.norm(tensors, axis=2), abs(tensors).max(axis=2))
    sites = tuple(map(str, parts))
    return Observation(sites, own, 1 + 0 * own, flat @ flat.T, flat.shape[1], memory, sizes)


def rejections(*settings, attack=None, during=range(99), away=(), label="outcome"):
    """Return the sites that are rejected in each round. The last site attacks, or is away."""
    usual = ("sites=5", "rounds=12", "trees.depth=4", "trees.bins=16")
    trainer = after_census(config("trees", *usual, *settings, label=label))
    model, weights, found = trainer.initial_model(), trainer.weights, []
    memories = {(GRADIENTS,): {}, tuple(trainer.origin(model))[1:]: {}}
    for round_ in range(1, 13):
        parts = {
            site: trainer.train(model, site, round_)[0] for site in range(5 - (round_ in away))
        }
        if attack is flip_labels and round_ in during:
            parts[4] = trainer.train(model, 4, round_, attack)[0]
        elif attack and round_ in during:
            parts[4] = {name: attack.get(name, 1) * each for name, each in parts[4].items()}
        rulings = {k: histograms(observed(parts, weights, k, own)) for k, own in memories.items()}
        memories = {names: ruling.memory for names, ruling in rulings.items()}
        found.append({int(site) for ruling in rulings.values() for site in ruling.rejected})
        kept = [
            weights[site] * np.array([*parts[site].values()]) for site in parts.keys() - found[-1]
        ]
        model = trainer.advanced(model, dict(zip(parts[0], sum(kept), strict=True)))
    return found


@pytest.mark.parametrize("label", ["outcome", "grade", "stay"])
@pytest.mark.parametrize("away", [(), range(4, 9)], ids=["all there", "one comes back"])
def test_no_honest_site_is_left_out_however_its_classes_are_mixed(label, away):
    assert rejections(*SKEWED, label=label, away=away) == [set()] * 12


@pytest.mark.parametrize("start", [1, 2, 9])
@pytest.mark.parametrize("attack", [flip_labels, {GRADIENTS: 10}], ids=["flipped", "inflated"])
def test_an_attacker_is_left_out_from_when_it_starts(attack, start):
    found = rejections(attack=attack, during=range(start, 99))
    assert found == [set()] * (start - 1) + [{4}] * (13 - start)


def test_a_site_that_mends_its_labels_comes_back():
    assert rejections(attack=flip_labels, during=[1, 2]) == [{4}] * 2 + [set()] * 10


@pytest.mark.parametrize("attack", [{COUNTS: 1.5}, {HESSIANS: 1.5}, {COUNTS: -1, HESSIANS: -1}])
def test_counts_and_hessians_are_held_to_what_rows_can_give(attack):
    assert rejections(attack=attack)[0] == {4}
