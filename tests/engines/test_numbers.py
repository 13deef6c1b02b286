"""The mean is right, whatever the shapes, types, weights and dropouts."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg import InMemoryFederation, RoundAborted, SecAggError
from secagg.crypto.masks import CHUNK


@pytest.fixture(
    scope="module", params=["mask", "ckks", pytest.param("mk-ckks", marks=pytest.mark.long)]
)
def scheme(request):
    return request.param


@pytest.fixture(scope="module")
def federations(scheme):
    made = {}

    def get(sites, rule="none"):
        if (sites, rule) not in made:
            made[sites, rule] = InMemoryFederation(sites, scheme, rule)
        return made[sites, rule]

    return get


@pytest.fixture
def aggregate(federations):
    return lambda updates, *more, **named: federations(len(updates)).aggregate(
        updates, *more, **named
    )


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def assert_precise(mean, updates, weights=None):
    exact = np.average(np.array(updates, np.float64), axis=0, weights=weights)
    assert np.abs(mean - exact).max(initial=0) <= 1e-6 * np.abs(updates).max(initial=0)


@pytest.mark.parametrize("weight", [60_000, 5_000_000])
def test_large_weights_overflow_nothing(aggregate, weight):
    assert (aggregate([np.full(50, 0.5, np.float32)] * 10, [weight] * 10).mean == 0.5).all()


@pytest.mark.parametrize("weights", [range(1, 11), [3, 3_000_000, 3], [1e-9, 0.25, 0.5]])
def test_uneven_weights_lose_no_precision(aggregate, weights):
    updates = normal(len(weights), 300)
    assert_precise(aggregate(updates, list(weights)).mean, updates, weights)


@pytest.mark.parametrize("value", [100.0, 1e-7, 1e-30, 3e38])
def test_nothing_saturates_or_vanishes(aggregate, value):
    mean = aggregate([np.full(9, value, np.float32)] * 3).mean
    np.testing.assert_allclose(mean, value, rtol=1e-6)


def test_each_tensor_is_precise_relative_to_itself(aggregate):
    large, small = 1e4 * normal(3, 40), 1e-6 * normal(3, 40, seed=1)
    mean = aggregate([{"large": a, "small": b} for a, b in zip(large, small, strict=True)]).mean
    assert_precise(mean["large"], large)
    assert_precise(mean["small"], small)


@pytest.mark.parametrize("rule", ["none", "auto"])
@pytest.mark.parametrize("last", [0.0, 8.0])
def test_zeros_exclude_nobody(federations, rule, last):
    result = federations(4, rule).aggregate([np.zeros(20)] * 3 + [np.full(20, last)])
    assert (result.mean == last / 4).all()
    assert result.excluded == {}


@pytest.mark.parametrize("rule", ["none", "auto"])
@pytest.mark.parametrize("make", [np.asarray, torch.tensor])
def test_scalars_and_empty_tensors_keep_their_shape(federations, rule, make):
    updates = [{"scalar": make(v), "empty": make(np.zeros((0, 3)))} for v in (1.0, 2.0, 3.0)]
    mean = federations(3, rule).aggregate(updates).mean
    assert (mean["scalar"].shape, mean["scalar"], mean["empty"].shape) == ((), 2, (0, 3))
    assert type(mean["scalar"]) is type(updates[0]["scalar"])


@pytest.mark.parametrize("rule", ["none", "auto"])
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_counters_stay_integers(federations, rule, make):
    mean = federations(3, rule).aggregate([make(count) for count in (10, 11, 13)]).mean
    assert (mean, mean.dtype) == (11, make(0).dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.uint8])
def test_a_tensor_keeps_its_type(aggregate, dtype):
    mean = aggregate([torch.full((4,), value, dtype=dtype) for value in (1, 2, 3)]).mean
    assert (mean.dtype, mean.tolist()) == (dtype, [2] * 4)


GOOD = {"w": np.ones(4), "b": np.ones(2)}


@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({**GOOD, "b": np.array([1, np.nan])}, "'b' holds NaN or infinity"),
        ({**GOOD, "b": np.array([1, -np.inf])}, "'b' holds NaN or infinity"),
        ({**GOOD, "b": np.array([1, 1e300])}, "'b' holds values too large"),
        ({**GOOD, "w": np.ones((2, 2))}, "'w' has shape (2, 2), not (4,)"),
        ({**GOOD, "w": np.ones(4, complex)}, "'w' has type complex128"),
        ({**GOOD, "extra": np.ones(1)}, "unexpected tensor named 'extra'"),
        ({"w": GOOD["w"], "bias": GOOD["b"]}, "no tensor named 'b'"),
        ({**GOOD, "b": "text"}, "'b' is of type str"),
        ({0: np.ones(4)}, "name is not a string"),
        (None, "of type NoneType"),
    ],
)
def test_a_bad_update_is_excluded_with_its_reason(aggregate, bad, cause, position):
    updates = [GOOD] * 3
    updates.insert(position, bad)
    result = aggregate(updates)
    assert list(result.excluded) == [position]
    assert cause in result.excluded[position]
    assert {name: values.tolist() for name, values in result.mean.items()} == {
        "w": [1] * 4,
        "b": [1] * 2,
    }


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf")])
def test_a_site_with_no_positive_weight_is_excluded(aggregate, weight):
    assert "weight" in aggregate([GOOD] * 4, [1, 1, 1, weight]).excluded[3]


def test_key_order_and_memory_order_do_not_matter(aggregate):
    values = normal(6, 4)
    updates = [{"a": values, "b": values[0]}] * 2 + [
        {"b": values[0], "a": np.asfortranarray(values)}
    ]
    assert_precise(aggregate(updates).mean["a"], [values])


@pytest.mark.parametrize(
    "size", [4089, 4090, 4096, 4097, 5609, 51_200, CHUNK - 4, CHUNK, 2 * CHUNK + 1]
)
def test_the_mean_has_the_updates_length(aggregate, size):
    updates = normal(3, size).astype(np.float32)
    assert_precise(aggregate(updates).mean, updates)


def test_the_fifth_site_drops_before_uploading(aggregate):
    result = aggregate([np.full(3, value) for value in np.arange(1.0, 6)], drop={4: "upload"})
    assert (result.mean.tolist(), result.accepted) == ([2.5] * 3, [0, 1, 2, 3])
    assert result.excluded == {4: "dropped out (at upload)"}


@pytest.mark.parametrize("rule", ["none", "auto"])
def test_the_mean_stays_precise_when_the_site_with_nearly_all_the_weight_drops(federations, rule):
    updates = normal(5, 200)
    result = federations(5, rule).aggregate(updates, [3e6, 3, 3, 3, 3], drop={0: "upload"})
    assert_precise(result.mean, updates[1:])
    assert list(result.excluded) == [0]


def test_a_tensor_lost_in_the_shared_scale_is_warned_of(federations):
    updates = [{"large": np.full(9, 1e4), "small": np.full(9, 1e-3)}] * 3
    with pytest.warns(UserWarning, match="'small' is close to the rounding error"):
        federations(3, "auto").aggregate(updates)


TENSOR = st.tuples(
    st.lists(st.integers(0, 5), max_size=3).map(tuple),
    st.sampled_from(["float16", "float32", "float64", "int8", "int64", "bool"]),
    st.integers(-3, 1),
)
STEP = st.sampled_from(["train", "upload", "sketch", "confirm", "unmask", "recover"])
DROPS = st.dictionaries(st.integers(0, 5), STEP, max_size=2)
WEIGHTS = st.lists(st.integers(1, 10**7) | st.floats(0.01, 100), min_size=6, max_size=6)


@settings(max_examples=25)
@given(st.lists(TENSOR, min_size=1, max_size=4), WEIGHTS, DROPS, st.integers(0, 2**32))
def test_with_no_filter_any_round_gives_the_weighted_mean(
    federations, tensors, weights, drop, seed
):
    rng = np.random.default_rng(seed)
    updates = [
        {
            str(index): np.asarray(rng.normal(size=shape) * 10.0**exponent).astype(dtype)
            for index, (shape, dtype, exponent) in enumerate(tensors)
        }
        for _ in range(6)
    ]
    result = federations(6).aggregate(updates, weights, drop)
    assert result.accepted == [s for s in range(6) if drop.get(s) not in ("train", "upload")]
    assert sorted([*result.accepted, *result.excluded]) == list(range(6))
    for name, mean in result.mean.items():
        values = np.array([updates[site][name] for site in result.accepted], np.float64)
        exact = np.average(values, axis=0, weights=[weights[site] for site in result.accepted])
        casting = np.spacing(np.abs(mean)).astype(float) / 2 if mean.dtype.kind == "f" else 0.5
        if mean.dtype == np.float16:  # each site blurs its value by up to half a step
            casting += np.spacing(np.abs(values).max(axis=0).astype(np.float16)).astype(float) / 2
        assert (mean.shape, mean.dtype) == (updates[0][name].shape, updates[0][name].dtype)
        assert (np.abs(mean - exact) <= 1e-6 * np.abs(values).max(initial=0) + casting).all()


@pytest.mark.filterwarnings("ignore:the change of tensor")
@settings(max_examples=10)
@given(st.integers(1, 3000), st.integers(-20, 20), WEIGHTS, DROPS, st.integers(0, 2**32))
def test_with_a_filter_each_coordinate_is_good_to_the_longest_length(
    scheme, size, exponent, weights, drop, seed
):
    updates = normal(6, size, seed=seed)
    updates *= 10.0**exponent / np.linalg.norm(updates, axis=1, keepdims=True)
    result = InMemoryFederation(6, scheme).aggregate(updates, weights, drop)
    assert result.accepted == [
        s for s in range(6) if drop.get(s) not in ("train", "upload", "sketch")
    ]
    exact = np.average(updates[result.accepted], axis=0, weights=np.array(weights)[result.accepted])
    assert np.abs(result.mean - exact).max() <= 6 * 1e-8 * 10.0**exponent


def test_a_void_round_raises_with_the_numbers_and_the_next_one_works(aggregate):
    with pytest.raises(RoundAborted, match="2 can take part, and the plan needs 3") as caught:
        aggregate([GOOD] * 3, drop={1: "train"})
    assert isinstance(caught.value, SecAggError)
    assert list(caught.value.excluded) == [1]
    assert aggregate([GOOD] * 3).accepted == [0, 1, 2]


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_the_largest_integers_do_not_wrap_and_their_rounding_is_warned_of(aggregate, make):
    with pytest.warns(UserWarning, match="too much for its mean to be exact"):
        mean = aggregate([make([2**63 - 1])] * 3).mean
    assert int(mean[0]) == pytest.approx(2**63, rel=1e-6)
