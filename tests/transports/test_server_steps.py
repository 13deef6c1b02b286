"""Under a filter, a strategy's own step cannot undo what is promised of the mean."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower

from secagg import SecureMod, SecureStrategy, provision
from secagg.engines.local_grid import LocalGrid

SITES = 4
STEPPING = {
    "FedAdam": lambda: flower.FedAdam(fraction_evaluate=0),
    "FedYogi": lambda: flower.FedYogi(fraction_evaluate=0),
    "FedAdagrad": lambda: flower.FedAdagrad(fraction_evaluate=0),
    "FedAvgM": lambda: flower.FedAvgM(fraction_evaluate=0, server_momentum=0.9),
}


def start_model():
    return {
        "weight": np.zeros(8, np.float32),
        "bn.running_mean": np.zeros(4, np.float32),
        "bn.running_var": np.full(4, 0.01, np.float32),
        "bn.num_batches_tracked": np.array(0),
    }


def honest(site, model):
    """The data's variance is a tenth of the model's, and a round goes most of the way there."""
    return model | {
        "weight": model["weight"] + np.random.default_rng(site).normal(1, 0.3, 8),
        "bn.running_mean": 0.2 * model["bn.running_mean"] + 0.008,
        "bn.running_var": 0.2 * model["bn.running_var"] + 0.0008,
        "bn.num_batches_tracked": np.rint(model["bn.num_batches_tracked"]) + 16,
    }


def models(folder, strategy, model, train=honest, rounds=3, mean_only=False, **plan):
    """Return the model after each round, as the server's own `evaluate_fn` sees it."""
    provision(folder, SITES, **plan)
    app, seen = ClientApp(mods=[SecureMod(folder)]), []

    @app.train()
    def reply(message, context):
        new = train(context.node_config["partition-id"], plain(message.content["arrays"]))
        content = {"arrays": record(new), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    result = SecureStrategy(strategy, folder, mean_only=mean_only).start(
        LocalGrid(app, SITES), record(model), rounds, evaluate_fn=lambda _, a: seen.append(plain(a))
    )
    assert len(result.train_metrics_clientapp) == rounds  # so none was void
    return seen[1:]


def record(model):
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in model.items()})


def plain(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


@pytest.mark.parametrize("name", STEPPING)
def test_statistics_and_counters_take_the_mean_and_parameters_the_step(tmp_path, name):
    stepped = models(tmp_path / "stepped", STEPPING[name](), start_model())
    averaged = models(tmp_path / "averaged", flower.FedAvg(fraction_evaluate=0), start_model())
    for ours, wanted in zip(stepped, averaged, strict=True):
        for tensor in wanted.keys() - {"weight"}:
            np.testing.assert_allclose(ours[tensor], wanted[tensor], rtol=1e-5)
    assert np.abs(stepped[-1]["weight"] - averaged[-1]["weight"]).min() > 0.5


def test_with_no_filter_the_step_is_flowers_own(tmp_path):
    (model,) = models(tmp_path, STEPPING["FedAdam"](), start_model(), rounds=1, filter="none")
    assert (model["bn.running_var"] < 0).all()


def test_the_strategy_is_left_as_it_was_given(tmp_path):
    strategy = STEPPING["FedAdam"]()
    models(tmp_path, strategy, start_model(), rounds=1)
    assert "aggregate_train" not in vars(strategy)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("name", ["FedAdam", "FedAvgM"])
def test_a_step_does_not_turn_a_masks_infinity_into_nan(tmp_path, name):
    model = start_model() | {"mask": np.array([0, -np.inf], np.float32)}
    last = models(tmp_path, STEPPING[name](), model)[-1]
    np.testing.assert_array_equal(last["mask"], model["mask"])


class Noising(flower.FedAdam):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        noise = {"bn.running_var": np.array([-9, -9, 9, 9]), "bn.num_batches_tracked": -9}
        return record({n: v + noise.get(n, 0) for n, v in plain(arrays).items()}), metrics


def test_a_strategy_of_ones_own_keeps_its_noise_wherever_that_is_valid(tmp_path):
    strategy = Noising(fraction_evaluate=0)
    (model,) = models(tmp_path, strategy, start_model(), rounds=1, mean_only=True)
    np.testing.assert_allclose(model["bn.running_var"], [0.01, 0.01, 9, 9], rtol=0.02)
    assert model["bn.num_batches_tracked"] == 0


def test_flowers_noise_for_privacy_stays_on_the_statistics(tmp_path):
    inner = STEPPING["FedAvgM"]()
    strategy = flower.DifferentialPrivacyClientSideFixedClipping(inner, 4.0, 100.0, SITES)
    start = start_model() | {"bn.running_var": np.full(64, 0.01, np.float32)}
    start["bn.running_mean"] = np.zeros(64, np.float32)
    (model,) = models(tmp_path, strategy, start, rounds=1)
    assert model["bn.running_mean"].std() > 10
    assert model["bn.running_var"].min() > 0
    assert model["bn.running_var"].max() > 10


def test_one_site_cannot_take_a_half_precision_model_out_of_its_range(tmp_path):
    def train(site, model):
        return {"weight": model["weight"] + np.float32(100_000 if site == 3 else 1000)}

    watched = {"rule": "auto", "enforce": False}
    start = {"weight": np.zeros(8, np.float16)}
    seen = models(tmp_path, flower.FedAvg(fraction_evaluate=0), start, train, 4, filter=watched)
    assert [each["weight"][0] for each in seen] == [25_750, 51_500, 51_500, 51_500]


def test_a_counter_that_an_earlier_run_left_as_a_float_hides_no_poison(tmp_path):
    def train(site, model):
        new = honest(site, model)
        return new | {"weight": new["weight"] * (-0.5 if site == 3 else 0.01)}

    start = start_model() | {"bn.num_batches_tracked": np.array(48.0)}
    strategy = flower.FedAvg(fraction_evaluate=0)
    (model,) = models(tmp_path, strategy, start, train, rounds=1, filter="norm")
    assert (model["weight"] > 0).all()
    assert model["bn.num_batches_tracked"] == pytest.approx(64)
