"""Attacks on a model with batch norm and constants, and on single tensors."""

import numpy as np
import pytest

from secagg import Ruling
from secagg.attacks.adversary import ATTACKS, Adversary
from secagg.attacks.coalition import apply_update, flat_update, places_in
from secagg.errors import ConfigError
from secagg.experiments.runner import run_config
from secagg.training.catalogue import load_trainer
from tests.attacks.tasks import config_for

CONSTANTS = ("mask", "gain", "used", "serial")
PARAMETERS = ("norm.weight", "norm.bias", "head.weight", "head.bias")


@pytest.fixture(scope="module")
def trainer():
    return load_trainer(config_for("Buffers"))


@pytest.fixture(scope="module")
def honest(trainer):
    return flat_update(trainer.initial_model(), trainer.train(trainer.initial_model(), 3, 1)[0])


def sent(trainer, name, rule="none", **options):
    config = config_for("Buffers", name, options, filter={"rule": rule})
    (update,) = Adversary(config, trainer, trainer.weights).updates(trainer.initial_model(), 1)
    return update


@pytest.mark.parametrize("name", sorted(ATTACKS.keys() - {"running-statistics"}))
def test_an_attack_leaves_the_buffers_sound(trainer, name):
    model = trainer.initial_model()
    with np.errstate(over="ignore"):
        attacked = apply_update(model, sent(trainer, name))
    for constant in CONSTANTS:
        np.testing.assert_array_equal(attacked[constant], model[constant], strict=True)
    assert (attacked["norm.running_var"] > 0).all()
    counter = attacked["norm.num_batches_tracked"]
    assert (counter.dtype, counter) == (np.int64, 0 if name == "free-rider" else 13)


def test_scaling_acts_on_the_parameters_alone(trainer, honest):
    update = sent(trainer, "scale", factor=-3)
    for name, place in places_in(trainer.initial_model()).items():
        factor = -3 if name in PARAMETERS else 1
        np.testing.assert_allclose(update[place], factor * honest[place], rtol=1e-6)


def test_any_flat_update_keeps_types_and_infinities():
    model = {"mask": np.array([-np.inf, 0]), "count": np.array(5), "bytes": np.uint8([3, 3, 3])}
    moved = apply_update(model, np.array([np.inf, 1, 1.9, -9, 999, np.nan]))
    wanted = {"mask": np.array([-np.inf, 1]), "count": np.array(7), "bytes": np.uint8([0, 255, 3])}
    for name, tensor in wanted.items():
        np.testing.assert_array_equal(moved[name], tensor, strict=True)
    assert flat_update(model, wanted).tolist() == [0, 1, 2, -3, 252, 0]


@pytest.mark.parametrize(
    ("attack", "options", "tensor"),
    [
        ("one-tensor", {}, "head.bias"),
        ("one-tensor", {"tensor": "norm.*"}, "norm.bias"),
        ("one-tensor", {"tensor": "head.weight"}, "head.weight"),
        ("running-statistics", {}, "norm.running_var"),
        ("running-statistics", {"tensor": "*mean"}, "norm.running_mean"),
    ],
)
def test_a_narrow_attack_spends_its_length_on_one_tensor(trainer, honest, attack, options, tensor):
    update, places = sent(trainer, attack, length=3, **options), places_in(trainer.initial_model())
    usual = np.linalg.norm(np.hstack([honest[places[name]] for name in PARAMETERS]))
    place = places[tensor]
    aim = -honest[place] if attack == "one-tensor" else -np.ones(2)
    np.testing.assert_allclose(update[place], 3 * usual * aim / np.linalg.norm(aim), rtol=1e-5)
    np.testing.assert_allclose(np.delete(update, place), np.delete(honest, place), rtol=1e-6)


@pytest.mark.parametrize(
    ("task", "attack", "options", "cause"),
    [
        ("Buffers", "one-tensor", {"tensor": "fc.*"}, "no parameter .* it has norm.weight, "),
        ("Signals", "running-statistics", {}, "no buffer .* it has none"),
    ],
)
def test_a_tensor_that_is_not_there_stops_the_run_before_it_starts(
    tmp_path, task, attack, options, cause
):
    with pytest.raises(ConfigError, match=f"attack.options.tensor: {cause}"):
        run_config(config_for(task, attack, options), tmp_path, pytest.fail)


@pytest.mark.parametrize("attack", ["one-tensor", "running-statistics"])
def test_the_filter_leaves_out_a_site_that_attacks_one_tensor(tmp_path, attack):
    config = config_for("Buffers", attack, {"length": 8}, filter={"rule": "auto"})
    (report,) = run_config(config, tmp_path, lambda report: None).rounds
    assert list(report.excluded) == ["site-3"]


SEEN = []


def recording(seen):
    SEEN.append(seen)
    return Ruling()


def test_the_attackers_copy_of_the_rule_sees_the_parameters_as_the_judge_does(tmp_path):
    config = config_for("Buffers", "own-sideways", filter={"rule": f"{__name__}:recording"})
    run_config(config, tmp_path, lambda report: None)
    *_, copy, judge = SEEN
    assert copy.tensors.names == PARAMETERS
    columns = [judge.tensors.names.index(name) for name in PARAMETERS]
    np.testing.assert_array_equal(copy.tensors.counts, judge.tensors.counts[columns])
    np.testing.assert_array_equal(copy.tensors.lengths, judge.tensors.lengths[:, columns])
    np.testing.assert_array_equal(copy.tensors.peaks, judge.tensors.peaks[:, columns])
    np.testing.assert_allclose(copy.lengths, judge.lengths, rtol=0.25)
