"""Lazy and quantised tensors, and buffers that never change."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from secagg import InMemoryFederation, SecAggError
from secagg.experiments.runner import run_config
from secagg.training.catalogue import load_trainer
from tests.attacks.tasks import config_for


def trained(config, out, **more):
    last = run_config(config, out, lambda report: None, **more).rounds[-1]
    return last, load_file(out / "model.safetensors")


def test_a_lazy_tensor_is_named_and_trains_once_its_module_has_run(tmp_path):
    with pytest.raises(SecAggError, match=r"'1\.weight' is lazy"):
        load_trainer(config_for("Lazy"))
    assert trained(config_for("LazyButRun"), tmp_path)[0].metrics["accuracy"] > 0.6


def test_a_quantised_tensor_stays_at_the_site(tmp_path):
    last, model = trained(config_for("Quantised"), tmp_path)
    assert len(last.accepted) == 4
    assert sorted(model) == ["1.bias", "1.weight", "3.bias", "3.weight"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.nn.LazyLinear(2).state_dict()["weight"], "is lazy"),
        (lambda: torch.quantize_per_tensor(torch.ones(3), 1, 0, torch.qint8), "is quantised"),
        (lambda: torch.ones(3, device="meta"), "of type torch.float32 on meta"),
    ],
)
def test_an_update_that_cannot_be_averaged_has_its_tensor_named(make, cause):
    good, odd = {"weight": torch.ones(3)}, {"weight": make()}
    with pytest.raises(SecAggError, match=f"tensor 'weight' {cause}"):
        InMemoryFederation(4).aggregate([odd] * 4)
    result = InMemoryFederation(4).aggregate([good, good, good, odd])
    assert f"tensor 'weight' {cause}" in result.excluded[3]


def assert_learnt_and_constants_stayed(config, last, model):
    start = load_trainer(config).initial_model()
    for name in ("mask", "gain", "used", "serial"):
        np.testing.assert_array_equal(model[name], start[name], strict=True)
    assert last.metrics["accuracy"] > 0.7


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"filter": {"rule": "auto"}},
        *({"strategy": {"name": name}} for name in ("FedAvgM", "FedAdam", "FedProx")),
        {"strategy": {"name": "FedYogi", "options": {"eta": 0.1}}},
        *({"baseline": name} for name in ("fedavg", "median", "trimmed-mean", "krum", "pooled")),
    ],
    ids=str,
)
@pytest.mark.long
def test_a_model_with_a_causal_mask_trains_and_its_constants_stay(tmp_path, settings):
    config = config_for("Buffers", rounds=3, training={"learning_rate": 0.5}, **settings)
    assert_learnt_and_constants_stayed(config, *trained(config, tmp_path))


def test_krum_still_tells_the_attacker_from_the_rest_beside_a_mask(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.attacks.tasks.ROWS", (20, 60, 60, 60, 60))
    config = config_for("Buffers", "scale", baseline="krum")
    # With NaN for every distance it would take the first site, which is the odd one here.
    assert trained(config, tmp_path)[0].accepted[0] in ("site-1", "site-2", "site-3")


def test_a_run_with_a_causal_mask_resumes_to_the_same_model(tmp_path):
    config = config_for("Buffers", rounds=3, strategy={"name": "FedAdam"})

    def interrupt(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_config(config, tmp_path / "resumed", interrupt)
    resumed, model = trained(config, tmp_path / "resumed", resume=True)
    assert resumed.model_sha256 == trained(config, tmp_path / "whole")[0].model_sha256
    assert_learnt_and_constants_stayed(config, resumed, model)
