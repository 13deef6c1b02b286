"""Sixteen bits for each parameter."""

import numpy as np
import pytest

from secagg import InMemoryFederation, SecAggError
from secagg.tensors import sixteen_bits
from tests.simulator import Simulator


@pytest.mark.parametrize("scheme", ["mask", "ckks", "mk-ckks"])
def test_the_mean_is_close_and_counters_and_metrics_stay_exact(scheme):
    rng = np.random.default_rng(0)
    updates = [
        {
            "odd": rng.normal(size=70_001),
            "tiny": rng.normal(size=4) / 1e9,
            "steps": np.array(10**6 + site),
        }
        for site in range(5)
    ]
    federation = Simulator(scheme=scheme, bits=16).drop(4, "upload")
    average = federation.begin(updates, [1, 2, 3, 4, 5], [{"loss": 0.123456}] * 5).finish().average
    for name in ("odd", "tiny"):
        wanted = np.average([each[name] for each in updates[:4]], axis=0, weights=[1, 2, 3, 4])
        assert np.abs(average.change[name] - wanted).max() < np.abs(wanted).max() / 500
    assert average.change["steps"] == 10**6 + 2
    assert average.metrics["loss"] == pytest.approx(0.123456, rel=1e-7)


def test_the_largest_values_of_either_sign_do_not_spill_into_their_neighbours():
    edge = np.tile([1, -1, -1, 1, 1, 1, -1, -1], 2000) * np.nextafter(np.float32(1), 0)
    mean = (
        InMemoryFederation(4, filter="none", bits=16).aggregate([edge] * 4, [1.0, 1, 1, 0.99]).mean
    )
    np.testing.assert_allclose(mean, edge, atol=1e-3)


def test_rounding_has_no_bias_and_a_site_uploads_two_bytes_for_each_parameter():
    for value in (0.01, -0.3):
        words = np.concatenate(list(sixteen_bits.packed([(np.full(10**6, value), 1.0)], bytes(32))))
        assert sixteen_bits.unpacked(words, 10**6).mean() == pytest.approx(value, abs=0.002)
    result = InMemoryFederation(3, filter="none", bits=16).aggregate([np.ones(10**6)] * 3)
    assert result.upload_bytes < 2.1e6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"filter": "auto"}, "needs the headroom"),
        ({"sites": 129}, "at most 128"),
        ({"bits": 8}, "16 or 32"),
    ],
)
def test_it_is_refused_where_it_cannot_hold(arguments, cause):
    with pytest.raises(SecAggError, match=cause):
        InMemoryFederation(**{"filter": "none", "bits": 16, **arguments})


def test_nobody_can_know_a_sites_dither():
    federation, updates = (
        InMemoryFederation(3, filter="none", bits=16),
        [np.linspace(0, 1, 999)] * 3,
    )
    assert (federation.aggregate(updates).mean != federation.aggregate(updates).mean).any()
