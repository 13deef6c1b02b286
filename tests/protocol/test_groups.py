"""Sites that lie about their statistics, or about the size of one tensor."""

import copy

import numpy as np
import pytest

from secagg.protocol.privacy import noise_for
from secagg.protocol.reasons import Cause
from secagg.tensors import running_statistics
from secagg.tensors.change import pack_sizes, unpack_sizes
from tests.engines.test_real_models import SITES, model_and_updates
from tests.simulator import Simulator

ACCEPT_ALL = f"{model_and_updates.__module__}:accept_all"
FIRST_STATISTIC = 3260  # its place in the vector, after the parameters


def federation_of(model, updates, rule="auto", **settings):
    return Simulator(SITES, rule, **settings).begin(updates, model=model)


def understating(model, updates, attack, **settings):
    """Return the honest updates, and a round in which site 5 attacks under its honest sizes."""
    said = federation_of(model, updates).run_until("upload").replies("train")["site-5"]
    honest = copy.deepcopy(updates)
    attack(updates[5])
    federation = federation_of(model, updates, **settings)
    return honest, federation.lie_in_announcement(5, lambda own: own.replace(sizes=said.sizes))


def assert_within(change, honest):
    for size in (np.linalg.norm, lambda values: np.abs(values).max()):
        assert 0 < size(change) <= 1.21 * np.mean([size(each) for each in honest])


def site_5_sends(monkeypatch, hostile, change):
    """Alter the relative statistics that the site with the update `hostile` sends."""
    honestly = running_statistics.RunningStatistics.relative

    def relative(self, update, start, model):
        sent = honestly(self, update, start, model)
        return change(dict(sent)) if update is hostile else sent

    monkeypatch.setattr(running_statistics.RunningStatistics, "relative", relative)


@pytest.mark.parametrize("settings", [{}, {"referee": True}])
@pytest.mark.parametrize("place", [FIRST_STATISTIC - 1, FIRST_STATISTIC, FIRST_STATISTIC + 239])
def test_a_site_whose_upload_differs_from_its_sketch_in_either_group_is_named(settings, place):
    federation = federation_of(*model_and_updates(), **settings).add_to_upload(5, {place: 1})
    outcome = federation.finish()
    assert outcome.average is None
    assert {site: why.cause for site, why in outcome.excluded.items()} == {"site-5": Cause.EXPELLED}


def test_the_two_groups_are_sketched_under_different_maps():
    values = np.random.default_rng(0).normal(size=64).astype(np.float32)
    updates = [{"w": 8 * values, "running_mean": 64 * values}] * SITES
    federation = federation_of(None, updates, "norm")
    federation.finish()
    first, second = np.frombuffer(federation.replies("sketch")["site-0"].sketch, "<i8").reshape(
        2, -1
    )
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.3


def test_as_the_docs_say_a_sketch_shows_the_sizes_of_few_values_even_without_its_map():
    values = np.random.default_rng(0).normal(size=(SITES, 48))
    federation = federation_of(None, [{"w": np.ones(9), "running_mean": v} for v in values], "norm")
    federation.finish()
    row = np.frombuffer(federation.replies("sketch")["site-0"].sketch, "<i8")[512:576]
    read = np.abs(row[row != 0]) * 48**0.5 / federation.ledger.terms.factor("site-0", 1)
    np.testing.assert_allclose(np.sort(read), np.sort(np.abs(values[0])), atol=1e-6)


@pytest.mark.parametrize("group", ["length", "statistics"])
def test_a_group_that_is_longer_than_announced_is_rejected(group):
    model, updates = model_and_updates()
    federation = federation_of(model, updates).lie_in_announcement(
        5, lambda said: said.replace(**{group: getattr(said, group) - 2})
    )
    assert "longer than the update that it announced" in federation.finish().excluded["site-5"]


def test_statistics_that_would_coarsen_the_scale_are_left_out_before_the_upload():
    federation = federation_of(*model_and_updates()).lie_in_announcement(
        5, lambda said: said.replace(statistics=said.statistics + 12)
    )
    assert list(federation.finish().excluded) == ["site-5"]
    assert "site-5" not in federation.replies("upload")


@pytest.mark.parametrize("change", [{"sizes": b""}, {"sizes": bytes(2)}, {"statistics": None}])
def test_an_announcement_must_cover_each_group_and_tensor(change):
    federation = federation_of(*model_and_updates())
    federation.lie(5, "train", lambda said: said.replace(**change))
    assert federation.finish().excluded["site-5"].cause is Cause.INVALID


def long_head(update):
    update["head.bias"] *= -60


def one_value(update):
    update["body.weight"][7, 7] = 0.08


@pytest.mark.parametrize("settings", [{}, {"scheme": "ckks"}])
@pytest.mark.parametrize(
    ("attack", "tensor"), [(long_head, "head.bias"), (one_value, "body.weight")]
)
def test_a_tensor_whose_size_was_understated_is_cut_down(settings, attack, tensor):
    model, updates = model_and_updates()
    honest, federation = understating(model, updates, attack, **settings)
    outcome = federation.finish()
    assert len(outcome.weights) == SITES
    assert outcome.warnings == (
        f"tensor {tensor!r} is cut down: a site understated its change to it",
    )
    assert_within(outcome.average.change[tensor], [each[tensor] for each in honest])


def test_a_liar_that_spikes_every_tensor_cannot_stop_the_model_from_learning():
    def spike_all(update):
        for name in ("body.weight", "head.weight", "head.bias"):
            update[name].flat[0] = 14 * np.abs(update[name]).max()

    honest, federation = understating(*model_and_updates(), spike_all)
    outcome = federation.finish()
    assert len(outcome.warnings) == 3
    for name in ("body.weight", "head.weight", "head.bias"):
        wanted, found = np.mean([each[name] for each in honest], 0), outcome.average.change[name]
        assert np.corrcoef(wanted.flat[1:], found.flat[1:])[0, 1] > 0.999
        assert np.linalg.norm(found.flat[1:]) > 0.7 * np.linalg.norm(wanted.flat[1:])


def test_an_understated_length_shows_even_where_no_value_stands_out():
    model, updates = model_and_updates()
    for update in updates:
        update["head.weight"][0, 0] = 0.05  # so that the bound on its peak is loose
    honest, federation = understating(
        model, updates, lambda update: update["head.weight"][1:].fill(0.1), rule=ACCEPT_ALL
    )
    change = federation.finish().average.change["head.weight"]
    assert_within(change, [each["head.weight"] for each in honest])


def test_statistics_are_held_to_their_sizes_too():
    def shift_a_channel(update):
        update["stem.running_mean"][0] += 0.03

    model, updates = model_and_updates()
    outcome = understating(model, updates, shift_a_channel)[1].finish()
    assert "'stem.running_mean' is cut down" in outcome.warnings[0]


def test_a_rejected_sites_sizes_leave_a_liar_no_room():
    model, updates = model_and_updates()
    updates[0]["head.bias"] *= 1000
    honest, federation = understating(model, updates, long_head)
    outcome = federation.finish()
    assert list(outcome.excluded) == ["site-0"]
    assert_within(outcome.average.change["head.bias"], [each["head.bias"] for each in honest[1:]])


def test_a_tensor_that_all_sites_say_they_left_alone_stays_exactly_as_it_is():
    model, updates = model_and_updates()
    for update in updates:
        update["head.bias"][:] = 0
    outcome = understating(model, updates, lambda each: each["head.bias"].fill(3e-9))[1].finish()
    assert not outcome.average.change["head.bias"].any()


def test_the_trend_follows_what_the_model_took():
    def trend_after(attack):
        model, updates = model_and_updates()
        federation = understating(model, updates, attack)[1]
        federation.finish()
        ledger = federation.ledger
        return np.frombuffer(ledger.store.get(ledger.state.reputation.trend), np.float32)

    assert np.abs(trend_after(one_value)).max() < 1.3 * np.abs(trend_after(lambda _: None)).max()


def test_an_honest_sum_that_rounding_lengthens_is_not_cut_down():
    model, updates = model_and_updates()
    for update in updates:
        update["head.bias"][:] = 6.5e-10  # which every site rounds up to one step
    warnings = federation_of(model, updates).finish().warnings
    assert len(warnings) == 1
    assert "close to the rounding error" in warnings[0]


def test_a_statistic_that_would_overflow_keeps_its_value():
    model, updates = model_and_updates()
    model["stem.running_var"][0] = 3e38
    for update in updates:
        update["stem.running_var"][0] = 1e38
    change = federation_of(model, updates).finish().average.change["stem.running_var"]
    assert change[0] == 0
    assert change[1:].all()


def test_false_logarithms_cannot_raise_a_variance(monkeypatch):
    model, updates = model_and_updates()
    name = "stem.running_var"
    site_5_sends(monkeypatch, updates[5], lambda sent: sent | {f"log({name})": np.full(16, 2.0)})
    outcome = federation_of(model, updates, {"rule": "auto", "enforce": False}).finish()
    wanted = np.mean([each[name] for each in updates], 0).clip(0)
    np.testing.assert_allclose(outcome.average.change[name], wanted, atol=1e-8)


def test_a_tally_has_no_groups_whatever_its_tensors_are_named():
    updates = [{"running_var": np.full(3, -1.0 - site)} for site in range(SITES)]
    federation = Simulator(SITES, "auto").begin(updates, tally=True)
    np.testing.assert_allclose(federation.finish().average.change["running_var"], -3.5, 1e-6)
    assert federation.replies("train")["site-0"].statistics is None


def test_a_false_plain_change_cannot_lower_a_variance_below_the_geometric_mean(monkeypatch):
    model, updates = model_and_updates()
    name = "stem.running_var"
    for update in updates:
        update[name] = -0.9 * model[name]
    site_5_sends(monkeypatch, updates[5], lambda sent: sent | {name: 1.6 * sent[name]})
    outcome = federation_of(model, updates).finish()
    assert len(outcome.weights) == SITES  # the plain mean of these variances is 0.01 of the old
    np.testing.assert_allclose(model[name] + outcome.average.change[name], 0.1 * model[name], 1e-3)


def test_no_lie_that_is_accepted_makes_a_variance_negative(monkeypatch):
    model, updates = model_and_updates()
    name = "stem.running_var"
    low = {name: np.full(16, -2.0), f"log({name})": np.full(16, -3.0)}
    site_5_sends(monkeypatch, updates[5], lambda sent: sent | low)
    outcome = federation_of(model, updates, {"rule": "auto", "enforce": False}).finish()
    assert len(outcome.weights) == SITES
    assert (model[name] + outcome.average.change[name] > 0).all()


def test_under_privacy_variances_stay_positive_and_a_warning_names_the_layer():
    model, updates = model_and_updates()
    model["mask"], zeros = np.array([0, -np.inf], np.float32), np.zeros(2, np.float32)
    privacy = {"epsilon": 4.0, "delta": 1e-5, "clip": 1.0, "noise": noise_for(4.0, 1e-5, 1)}
    updates = [each | {"mask": zeros} for each in updates]
    outcome = federation_of(model, updates, "none", privacy=privacy).finish()
    change = outcome.average.change
    assert (model["stem.running_var"] + change["stem.running_var"] > 0).all()
    assert 0 < np.count_nonzero(change["stem.running_var"]) < 16  # the rest keep their value
    assert not change["mask"].any()
    assert any("'body.running_var': GroupNorm" in warning for warning in outcome.warnings)


def test_a_plan_in_the_first_format_has_sites_reveal_nothing_more():
    federation = federation_of(*model_and_updates(), format=1)
    assert federation.finish().average
    said = federation.replies("train")["site-0"]
    assert (said.sizes, said.statistics) == (b"", None)
    assert len(federation.replies("sketch")["site-0"].sketch) == 8 * 512


def test_a_size_is_rounded_up_by_at_most_a_quarter_of_an_octave():
    sizes = np.array([0, 1e-200, 1e-9, 0.3, 1, 4, 1e30])
    bounds = unpack_sizes(pack_sizes(sizes))
    assert bounds[0] == 0
    assert (bounds[1:] > sizes[1:]).all()
    assert (bounds[2:] <= 2**0.25 * sizes[2:]).all()
    assert np.isfinite(unpack_sizes(b"\xff\x7f\x00\x80")).all()


def test_a_plan_in_the_first_format_averages_integers_as_it_was_signed_to():
    updates = [{"w": np.ones(4), "num_batches_tracked": np.array(n)} for n in [0] * 5 + [60_000]]
    outcome = federation_of(None, updates, "norm", format=1).finish()
    assert outcome.average.change["num_batches_tracked"] == 10_000


@pytest.mark.parametrize("name", ["num_batches_tracked", "positions"])
def test_under_privacy_one_site_cannot_move_an_integer_by_the_allowance_for_rounding(name):
    privacy = {"epsilon": 4.0, "delta": 1e-5, "clip": 1.0, "noise": noise_for(4.0, 1e-5, 1)}
    updates = [{"w": np.ones(40), name: np.array(0)}] * SITES
    federation = federation_of(None, updates, ACCEPT_ALL, privacy=privacy, weights=[0.1] * SITES)
    assert federation.add_to_upload(5, {40: -3}).finish().average.change[name] == 0
