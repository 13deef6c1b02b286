"""What real models bring to a round: running statistics, counters, masks and small tensors."""

import warnings

import numpy as np
import pytest
import torch

from secagg import InMemoryFederation, Ruling, SecAggError

SITES = 6
JUDGES = [{}, {"referee": True}, {"scheme": "ckks"}]


def accept_all(seen):
    return Ruling()


def report_dimension(seen):
    return Ruling({seen.sites[0]: f"{seen.dimension} {' '.join(seen.tensors.names)}"})


def model_and_updates(seed=0):
    """As in a pretrained network, one layer's statistics dwarf all else, and one's are tiny."""
    rng = np.random.default_rng(seed)
    model = {
        "body.weight": rng.normal(size=(60, 50)),
        "body.running_mean": 100 * rng.normal(size=64),
        "body.running_var": 1e4 * rng.uniform(0.5, 2, 64),
        "stem.running_mean": 0.01 * rng.normal(size=16),
        "stem.running_var": 1e-3 * rng.uniform(0.5, 2, 16),
        "head.weight": rng.normal(size=(4, 60)),
        "head.bias": np.zeros(20),
    }
    steps = {
        name: 0.1 * values if "running" in name else 1e-3 * np.ones_like(values)
        for name, values in model.items()
    }
    steps["head.bias"] *= 0.1
    common = {name: rng.normal(size=values.shape) for name, values in model.items()}
    updates = [
        {
            name: (step * (common[name] + 0.3 * rng.normal(size=step.shape))).astype(np.float32)
            for name, step in steps.items()
        }
        | {"stem.num_batches_tracked": np.array(10)}
        for _ in range(SITES)
    ]
    model = {name: values.astype(np.float32) for name, values in model.items()}
    return model | {"stem.num_batches_tracked": np.array(500)}, updates


def assert_plain_mean(result, updates, weights=None):
    shares = np.array(weights or [1] * SITES, float)[result.accepted]
    for name, mean in result.mean.items():
        wanted = np.average([updates[site][name] for site in result.accepted], 0, shares)
        np.testing.assert_allclose(mean, wanted, atol=2e-6 * np.abs(wanted).max(), err_msg=name)


@pytest.mark.parametrize("settings", JUDGES)
@pytest.mark.parametrize("with_model", [True, False])
def test_honest_sites_give_the_plain_mean_precisely_in_every_tensor(settings, with_model):
    model, updates = model_and_updates()
    if not with_model:  # then all statistics share one scale, so they must be of one size
        updates = [{n: v for n, v in each.items() if "stem.run" not in n} for each in updates]
    weights = [3, 1, 2, 1, 1, 2]
    with warnings.catch_warnings(action="error"):
        result = InMemoryFederation(SITES, **settings).aggregate(
            updates, weights, model=model if with_model else None
        )
    assert result.excluded == {}
    assert list(result.mean) == list(updates[0])
    assert_plain_mean(result, updates, weights)


@pytest.mark.parametrize("settings", JUDGES)
@pytest.mark.parametrize("with_model", [True, False])
def test_a_head_times_minus_fifty_cannot_hide_behind_the_statistics(settings, with_model):
    model, updates = model_and_updates()
    updates[5]["head.weight"] *= -50
    federation = InMemoryFederation(SITES, filter="norm", **settings)
    assert list(federation.aggregate(updates, model=model if with_model else None).excluded) == [5]


def test_a_rule_sees_the_parameters_alone_and_the_size_of_each():
    model, updates = model_and_updates()
    federation = InMemoryFederation(SITES, filter=f"{__name__}:report_dimension")
    said = federation.aggregate(updates, model=model).excluded[0]
    assert said == "3260 body.weight head.weight head.bias"


def spike(update):
    update["body.weight"][7, 7] = 0.08


def long_bias(update):
    update["head.bias"] *= -60


@pytest.mark.parametrize("settings", JUDGES)
@pytest.mark.parametrize(("attack", "tensor"), [(spike, "body.weight"), (long_bias, "head.bias")])
def test_one_tensor_cannot_take_a_sites_whole_allowance(settings, attack, tensor):
    model, updates = model_and_updates()
    attack(updates[2])
    by_length = InMemoryFederation(SITES, filter="norm", **settings)
    assert by_length.aggregate(updates, model=model).excluded == {}
    result = InMemoryFederation(SITES, **settings).aggregate(updates, model=model)
    assert list(result.excluded) == [2]
    assert tensor in result.excluded[2]


STATISTICS_ATTACKS = {
    "a negative variance": lambda old, own: np.where(np.arange(16) == 3, -0.2, own),
    "a variance of almost zero": lambda old, own: -0.9999 * old,
    "a far larger variance": lambda old, own: 10 * old,
}


@pytest.mark.parametrize("settings", JUDGES)
@pytest.mark.parametrize("attack", STATISTICS_ATTACKS)
def test_one_layers_small_variances_are_judged_under_any_rule(settings, attack):
    model, updates = model_and_updates()
    name = "stem.running_var"
    updates[4][name] = STATISTICS_ATTACKS[attack](model[name], updates[4][name])
    federation = InMemoryFederation(SITES, filter=f"{__name__}:accept_all", **settings)
    result = federation.aggregate(updates, model=model)
    assert list(result.excluded) == [4]
    assert_plain_mean(result, updates)


def test_statistics_of_the_usual_length_are_rejected_if_they_point_another_way():
    model, updates = model_and_updates()
    for name in [name for name in model if "running" in name]:
        updates[1][name] *= -2
    federation = InMemoryFederation(SITES, filter=f"{__name__}:accept_all")
    assert list(federation.aggregate(updates, model=model).excluded) == [1]


def test_a_site_with_a_negative_variance_is_told_so():
    model, updates = model_and_updates()
    updates[4]["stem.running_var"][3] = -1.001 * model["stem.running_var"][3]
    excluded = InMemoryFederation(SITES).aggregate(updates, model=model).excluded
    assert excluded == {4: "tensor 'stem.running_var' holds a negative variance (at train)"}


@pytest.mark.parametrize("with_model", [True, False])
def test_statistics_that_most_sites_froze_keep_their_value(with_model):
    model, updates = model_and_updates()
    for update in updates:
        update |= {name: 0 * values for name, values in update.items() if "running" in name}
    updates[5]["stem.running_mean"] += 1e6
    with pytest.warns(UserWarning, match="'stem.running_mean' keeps its value"):
        mean = (
            InMemoryFederation(SITES).aggregate(updates, model=model if with_model else None).mean
        )
    assert not mean["stem.running_mean"].any()


def test_odd_statistics_never_take_the_rejections_to_half_of_the_sites():
    model, updates = model_and_updates()
    updates[0]["body.weight"] *= 10
    for site in (4, 5):
        updates[site]["stem.running_var"] = 10 * model["stem.running_var"]
    assert len(InMemoryFederation(SITES).aggregate(updates, model=model).excluded) == 2


def test_one_odd_honest_site_does_not_shield_an_attacker_among_four():
    model, updates = model_and_updates()
    for site, factor in ((1, 1), (3, 20)):
        updates[site]["stem.running_var"] = factor * model["stem.running_var"]
    assert list(InMemoryFederation(4).aggregate(updates[:4], model=model).excluded) == [3]


def test_statistics_that_a_huge_ratio_has_coarsened_are_warned_of():
    model, updates = model_and_updates()
    for update in updates:
        update["body.running_var"][0] = 1e12
    with pytest.warns(UserWarning, match="running_.* close to the rounding error"):
        InMemoryFederation(SITES).aggregate(updates, model=model)


@pytest.mark.parametrize(("value", "warned"), [(0.3, False), (1e-6, True)])
def test_a_change_that_is_only_the_tensors_own_rounding_is_not_warned_of(value, warned):
    model, updates = model_and_updates()
    model["body.bias"] = np.full(64, value, np.float32)
    for update in updates:
        update["body.bias"] = np.full(64, 3e-9, np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        InMemoryFederation(SITES).aggregate(updates, model=model)
    assert any("'body.bias' is close" in str(each.message) for each in caught) == warned


def test_statistics_of_unusual_kinds_are_averaged():
    model, updates = model_and_updates()
    more = {
        "dead.running_var": (np.zeros(4), np.full(4, 1e-6)),
        "empty.running_var": (np.zeros(0), np.zeros(0)),
        "odd.running_var": (np.array([1, 1, -1e-9]), np.array([0.1, 0.1, 0])),
        "odd.running_mean": (np.zeros(5), np.full(5, 0.1)),
    }
    model |= {name: old for name, (old, _) in more.items()}
    updates = [each | {name: step for name, (_, step) in more.items()} for each in updates]
    mean = InMemoryFederation(SITES).aggregate(updates, model=model).mean
    for name, (_, step) in more.items():
        np.testing.assert_allclose(mean[name], step, rtol=1e-5, atol=1e-12)


def test_a_tensor_cannot_take_the_name_of_a_variances_logarithm():
    updates = [each | {"log(stem.running_var)": np.ones(3)} for each in model_and_updates()[1]]
    with pytest.raises(SecAggError, match="is reserved: rename that tensor"):
        InMemoryFederation(SITES).aggregate(updates)


def test_a_name_that_is_long_once_escaped_still_fits_in_a_reason():
    name = "\\" * 300 + "running_var"
    updates = [{"w": np.ones(9), name: np.full(2, step)} for step in (0.1, 0.1, 0.1, 2)]
    model = {"w": np.ones(9), name: np.ones(2)}
    assert list(InMemoryFederation(4).aggregate(updates, model=model).excluded) == [3]


def test_a_large_sites_counter_counts_in_full():
    model, updates = model_and_updates()
    updates[0]["stem.num_batches_tracked"] = np.array(500)
    mean = InMemoryFederation(SITES).aggregate(updates, [50, 1, 1, 1, 1, 1], model=model).mean
    assert mean["stem.num_batches_tracked"] == round(25_050 / 55)


def test_a_rule_that_is_only_watched_flags_odd_statistics_too():
    model, updates = model_and_updates()
    updates[4]["stem.running_var"] = 10 * model["stem.running_var"]
    federation = InMemoryFederation(SITES, filter={"rule": "auto", "enforce": False})
    result = federation.aggregate(updates, model=model)
    assert (result.excluded, list(result.flagged)) == ({}, [4])


def test_the_plan_can_name_other_statistics():
    model, updates = model_and_updates()
    renamed = [{n.replace("running_", "ema_"): v for n, v in t.items()} for t in (model, *updates)]
    rule = {"rule": f"{__name__}:report_dimension", "variances": ["*ema_var"]}
    federation = InMemoryFederation(SITES, filter={**rule, "statistics": ["*.ema_mean"]})
    assert federation.aggregate(renamed[1:], model=renamed[0]).excluded[0].startswith("3260 ")


def test_a_channel_that_dies_keeps_a_positive_variance_next_to_zero():
    model, updates = model_and_updates()
    for update in updates:
        update["stem.running_var"][0] = -model["stem.running_var"][0]
    result = InMemoryFederation(SITES).aggregate(updates, model=model)
    new = model["stem.running_var"] + result.mean["stem.running_var"]
    assert result.excluded == {}
    assert 0 < new[0] < 1e-8


@pytest.mark.parametrize(
    ("step", "least", "most"),
    [(-100_000, 10, 10), (100_000, 10, 10), (-1000, 0, 0), (2000, 10, 128)],
)
def test_a_counter_moves_only_as_most_sites_allow(step, least, most):
    model, updates = model_and_updates()
    updates[3]["stem.num_batches_tracked"] = np.array(step)
    mean = InMemoryFederation(SITES).aggregate(updates, model=model).mean
    assert least <= mean["stem.num_batches_tracked"] <= most


def test_an_index_buffer_that_one_site_changes_stays_as_it_is():
    updates = [each | {"positions": np.zeros(8, np.int64)} for each in model_and_updates()[1]]
    updates[0]["positions"] += 600
    with pytest.warns(UserWarning, match="'positions' keeps its value"):
        assert not InMemoryFederation(SITES).aggregate(updates).mean["positions"].any()


@pytest.mark.parametrize("rule", ["auto", "none"])
def test_a_causal_mask_stays_as_it_is(rule):
    model, updates = model_and_updates()
    model["mask"] = np.triu(np.full((4, 4), -np.inf, np.float32), 1)
    with np.errstate(invalid="ignore"):
        updates = [each | {"mask": model["mask"] - model["mask"]} for each in updates]
    result = InMemoryFederation(SITES, filter=rule).aggregate(updates, model=model)
    assert result.excluded == {}
    np.testing.assert_array_equal(model["mask"] + result.mean["mask"], model["mask"])


def test_nan_beside_a_mask_still_excludes_its_site():
    model, updates = model_and_updates()
    model["mask"] = np.array([0, -np.inf], np.float32)
    updates = [each | {"mask": np.array([0, np.nan], np.float32)} for each in updates]
    updates[2]["mask"][0] = np.nan
    assert list(InMemoryFederation(SITES).aggregate(updates, model=model).excluded) == [2]


@pytest.mark.parametrize(
    ("model", "cause"),
    [({"head.bias": np.zeros(20)}, "no tensor named 'body.weight'"), ("resnet", "not an array")],
)
def test_a_model_that_does_not_fit_the_updates_is_named(model, cause):
    with pytest.raises(SecAggError, match=f"^model: .*{cause}"):
        InMemoryFederation(SITES).aggregate(model_and_updates()[1], model=model)


WATCHED = {"rule": "auto", "enforce": False}


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize("name", ["weight", "running_var"])
def test_one_site_cannot_make_a_half_precision_model_infinite(convert, name):
    model = {name: convert(np.full(4, 60_000, np.float16))}
    updates = [{name: convert(np.full(4, step, np.float16))} for step in (500, 500, 500, 60_000)]
    mean = InMemoryFederation(4, filter=WATCHED).aggregate(updates, model=model).mean
    assert (model[name] + mean[name]).tolist() == [60_000] * 4


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_a_site_with_a_wider_type_cannot_make_a_half_precision_mean_infinite(convert):
    updates = [convert(np.full(4, 4000, np.float16))] * 3 + [convert(np.full(4, 5e5, np.float32))]
    assert InMemoryFederation(4, filter=WATCHED).aggregate(updates).mean.tolist() == [65504] * 4


def test_a_fall_that_the_updates_coarse_type_rounds_leaves_no_variance_negative():
    model = {"running_var": torch.full((4,), 0.999)}
    updates = [{"running_var": torch.full((4,), -0.996, dtype=torch.bfloat16)}] * 3
    updates.append({"running_var": -model["running_var"]})
    mean = InMemoryFederation(4).aggregate(updates, [1, 1, 1, 20], model=model).mean
    assert (model["running_var"] + mean["running_var"] > 0).all()


def test_a_counter_that_is_held_as_a_float_does_not_run_backwards():
    updates = [{"num_batches_tracked": np.array(step)} for step in (10.0, 10.0, 10.0, -25.0)]
    result = InMemoryFederation(4, filter="norm").aggregate(updates, [1, 1, 1, 2])
    assert (result.excluded, result.mean["num_batches_tracked"]) == ({}, 0)


@pytest.mark.parametrize(("ratio", "left_out"), [(0.53, []), (1.45, []), (0.4, [2]), (1.6, [2])])
def test_another_scanners_contrast_passes_and_a_larger_change_does_not(ratio, left_out):
    model, updates = model_and_updates()
    rng = np.random.default_rng(0)
    for update in updates:  # sites differ in a later layer, as those with different classes do
        update["body.running_mean"] += rng.normal(0, 0.3, 64) * np.sqrt(model["body.running_var"])
    updates[2]["stem.running_var"] = (ratio - 1) * model["stem.running_var"]
    assert list(InMemoryFederation(SITES).aggregate(updates, model=model).excluded) == left_out


def test_a_rise_that_is_free_in_one_layer_is_not_free_in_every_layer():
    model, updates = model_and_updates()
    updates[2] |= {name: 0.4 * model[name] for name in model if name.endswith("running_var")}
    assert list(InMemoryFederation(SITES).aggregate(updates, model=model).excluded) == [2]


def other_statistic(name, old, steps):
    model, updates = model_and_updates()
    updates = [each | {name: step} for each, step in zip(updates, steps, strict=True)]
    federation = InMemoryFederation(SITES, filter={"rule": "norm", "statistics": [name]})
    return federation.aggregate(updates, model=model | {name: old}), updates


def test_one_number_that_wanders_about_zero_gets_nobody_left_out():
    steps = np.array([0.01, 0.012, 0.008, 0.011, 0.002, -0.09])
    assert other_statistic("level", np.array(0.002), steps)[0].excluded == {}


def test_a_statistic_with_large_values_costs_the_others_no_precision():
    steps = np.random.default_rng(0).normal(1e8, 1e7, (SITES, 32))
    assert_plain_mean(*other_statistic("totals", np.full(32, 1e9), steps))


def test_a_statistic_with_small_values_is_judged_against_its_own_size():
    steps = np.random.default_rng(0).normal(0, 1e-4, (SITES, 32))
    steps[4] = -0.01
    assert list(other_statistic("vector", np.full(32, 0.01), steps)[0].excluded) == [4]
