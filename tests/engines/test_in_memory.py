import subprocess
import sys

import numpy as np
import pytest

import secagg


def test_an_attacker_is_excluded_with_its_numbers():
    updates = np.random.default_rng(0).normal(size=(5, 5000))
    updates[3] *= -10
    result = secagg.InMemoryFederation(5).aggregate(updates)
    assert result.accepted == [0, 1, 2, 4]
    ratio, words = result.excluded[3].removeprefix("update ").split("×")
    assert (float(ratio), words) == (pytest.approx(10, abs=2), " the median length")


def test_lists_of_arrays_give_a_list_of_means():
    updates = [[np.full((2, 3), site, np.float32), np.array(2 * site)] for site in range(4)]
    updates[3].pop()
    result = secagg.InMemoryFederation(4, filter="none").aggregate(updates, [1, 1, 2, 1])
    assert [each.dtype for each in result.mean] == [np.float32, np.int64]
    np.testing.assert_allclose(result.mean[0], np.full((2, 3), 1.25), atol=1e-6)
    assert (type(result.mean), result.mean[1]) == (list, 2)
    assert "no tensor named '1'" in result.excluded[3]


def test_the_site_with_half_of_all_data_is_kept():
    updates = np.random.default_rng(0).normal(size=(5, 5000))
    updates[0] *= 3.9
    assert secagg.InMemoryFederation(5).aggregate(updates, [400, 100, 100, 100, 100]).excluded == {}


def test_an_upload_costs_about_four_bytes_a_parameter():
    result = secagg.InMemoryFederation(3).aggregate([np.ones(500_000, np.float32)] * 3)
    assert 4 < result.upload_bytes / 500_000 <= 4.1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sites": 2}, "sites: 2 cannot hide an update"),
        ({"sites": 0}, "sites: must be a whole number"),
        ({"sites": 4.0}, "sites: must be a whole number"),
        ({"scheme": "plain"}, "scheme"),
        ({"filter": "median"}, "nothing named 'median'; choose from none, auto"),
        ({"filter": print}, "give its import string"),
        ({"colluders": -1}, "colluders"),
        ({"colluders": "1"}, "colluders"),
        ({"min_sites": 2}, "min_sites: must be from 3"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(arguments, cause):
    with pytest.raises(secagg.SecAggError, match=cause):
        secagg.InMemoryFederation(**arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"updates": [np.ones(2)] * 2}, "updates: there are 2 for 3 sites"),
        ({"updates": {"w": np.ones(2)}}, "one update for each site"),
        ({"updates": [[1.0]] * 3}, "of type float, not an array or a tensor"),
        ({"weights": [1, 2]}, "weights: there are 2 for 3 sites"),
        ({"weights": ["a", 1, 2]}, "weights: must be a list of numbers"),
        ({"weights": {1: 9, 2: 1, 3: 1}}, "weights: must be a list of numbers, in the order"),
        ({"weights": {1, 2, 3}}, "weights: must be a list of numbers, in the order"),
        ({"weights": "123"}, "weights: must be a list of numbers, in the order"),
        ({"weights": [10**400, 1, 2]}, "weights: must be a list of numbers"),
        ({"drop": [1]}, "must map site indices to steps"),
        ({"drop": {3: "upload"}}, "no site 3"),
        ({"drop": {0: "uplaod"}}, "no step 'uplaod'; choose from train, upload"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(arguments, cause):
    with pytest.raises(secagg.SecAggError, match=cause):
        secagg.InMemoryFederation(3).aggregate(**{"updates": [np.ones(2)] * 3, **arguments})


def test_it_needs_neither_flower_nor_torch():
    program = (
        "import sys, numpy, secagg; secagg.InMemoryFederation(3).aggregate([numpy.ones(2)] * 3);"
        "print(sorted({'flwr', 'grpc', 'torch'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_every_public_name_exists():
    assert all(callable(getattr(secagg, name)) for name in secagg.__all__)
    assert not hasattr(secagg, "Site")
