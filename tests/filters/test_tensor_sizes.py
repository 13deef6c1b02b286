"""The limits on single tensors, of parameters and of running statistics."""

from dataclasses import replace

import numpy as np
import pytest

from secagg.filters.auto import auto
from secagg.filters.observation import TensorSizes
from secagg.filters.statistics import odd_statistics
from tests.filters.scenes import observe

LARGE = [4, 1, 1, 1, 1]


def seen_of(tensors, weights=None):
    """Each tensor has a row for each site."""
    rows = list(tensors.values())
    sizes = TensorSizes(
        names=tuple(tensors),
        counts=np.array([each.shape[1] for each in rows]),
        lengths=np.transpose([np.linalg.norm(each, axis=1) for each in rows]),
        peaks=np.transpose([np.abs(each).max(axis=1) for each in rows]),
    )
    return replace(observe(np.hstack(rows), weights=weights), tensors=sizes)


def changes(**counts):
    rng = np.random.default_rng(0)
    return {name: 1 + 0.5 * rng.normal(size=(5, count)) for name, count in counts.items()}


@pytest.mark.parametrize(
    ("factor", "weights", "out"),
    [(4, None, []), (-12, None, ["0"]), (12, LARGE, []), (-22, LARGE, ["0"])],
)
def test_a_small_tensor_has_a_limit_that_weight_widens_by_less_than_the_allowance(
    factor, weights, out
):
    tensors = changes(body=50_000, head=100)
    tensors["head"][0] *= factor
    assert list(auto(seen_of(tensors, weights)).rejected) == out


@pytest.mark.parametrize(("bias", "out"), [(1, []), (40, ["0"])])
def test_a_bias_of_two_classes_may_be_next_to_zero_at_most_sites(bias, out):
    tensors = changes(body=5000, head=100)
    tensors["bias"] = np.outer([bias, 0.01, -0.01, 0.005, 0.8], [1, -1])
    assert list(auto(seen_of(tensors)).rejected) == out


@pytest.mark.parametrize(("size", "out"), [(3e-8, []), (0.3, ["0"])])
def test_a_tensor_that_moves_only_by_rounding_is_measured_against_the_other_tensors(size, out):
    tensors = changes(body=5000, head=100, bias=32)
    tensors["bias"] *= np.array([size, *[1e-9] * 4])[:, None]
    assert list(auto(seen_of(tensors)).rejected) == out


def deep():
    return changes(**{f"layer{number}": 2000 for number in range(8)}, head=400)


@pytest.mark.parametrize(
    ("body", "weights", "out"), [(1, None, ["0"]), (2, None, []), (1, [2, 1, 1, 1, 1], [])]
)
def test_among_few_sites_one_tensor_may_not_be_far_longer_than_the_sites_others(body, weights, out):
    tensors = deep()
    for name, rows in tensors.items():
        rows[0] *= -4 if name == "head" else body
    assert list(auto(seen_of(tensors, weights)).rejected) == out


def test_a_site_with_a_lopsided_tensor_must_come_well_back_before_it_passes():
    memory, verdicts = {}, []
    for factor in (2.4, 4, 2.4, 1.5, 2.4):
        tensors = deep()
        tensors["head"][0] *= factor
        ruling = auto(replace(seen_of(tensors), memory=memory))
        memory = ruling.memory
        verdicts.append("0" in ruling.rejected)
    assert verdicts == [False, True, True, False, False]


@pytest.mark.parametrize("usual", [0, 0.02])
def test_a_tensor_that_most_sites_do_not_train_is_not_lopsided(usual):
    tensors = deep()
    tensors["head"] *= np.array([4 * (usual or 1), *[usual] * 4])[:, None]
    assert not auto(seen_of(tensors)).rejected


def statistics(usual):
    """Return 20 layers whose root mean square moves by about `usual`, as they are judged."""
    names = [f"{layer}.running_{kind}" for layer in range(20) for kind in ("mean", "var")]
    names += [f"log({layer}.running_var)" for layer in range(20)]
    return {n: usual * rows / 8 for n, rows in changes(**dict.fromkeys(names, 64)).items()}


@pytest.mark.parametrize("weights", [None, LARGE])
@pytest.mark.parametrize(("name", "shift"), [("0.running_mean", 0.8), ("0.running_var", 1)])
def test_not_even_a_large_site_may_move_one_layers_statistics_far(name, shift, weights):
    tensors = statistics(0.1)
    assert not odd_statistics(seen_of(tensors, weights))
    tensors[name][0] = shift / 8
    assert list(odd_statistics(seen_of(tensors, weights))) == ["0"]


def test_a_layer_that_most_sites_hardly_move_may_move_a_little_at_one():
    tensors = statistics(0.1)
    tensors["0.running_var"] *= 0.1
    tensors["0.running_var"][0, 5] = 3 / 8  # one nearly dead channel wakes up
    assert not odd_statistics(seen_of(tensors))
