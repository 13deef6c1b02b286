"""Tensors that stay at the site: FedBN and a personal head."""

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from safetensors.numpy import load_file
from torch import nn
from torch.nn.functional import cross_entropy

from secagg.errors import ConfigError, PeerError
from secagg.experiments.runner import run_config
from secagg.training.catalogue import load_trainer
from secagg.training.local_tensors import LocalTensors
from secagg.training.site import SiteTraining, cached_trainer
from tests.training.plain import fedavg
from tests.training.tasks import FedBN, config_for

NORM = [f"1.{name}" for name in nn.BatchNorm1d(1).state_dict()]


class Head(FedBN):
    local_tensors = "3"


def plain(local, rounds):
    def loss(model, inputs, targets):
        return cross_entropy(model(inputs), targets)

    datasets = [FedBN().data(site, None)[0] for site in range(3)]
    return fedavg(FedBN().model, datasets, loss, torch.optim.SGD, [0.1] * rounds, 8, local=local)


def assert_matches(out, wanted, local):
    assert load_file(out / "model.safetensors").keys() == wanted[0].keys() - set(local)
    for site, state in enumerate(wanted):
        kept = load_file(out / f"sites/site-{site}/local.safetensors")
        assert kept.keys() == set(local)
        for name, values in (
            load_file(out / f"sites/site-{site}/model.safetensors") | kept
        ).items():
            if values.dtype.kind == "f":
                np.testing.assert_allclose(values, state[name], atol=1e-5, rtol=0)


def plain_loss(states):
    losses = []
    for site, state in enumerate(states):
        module, (inputs, labels) = FedBN().model().eval(), FedBN().data(site, None)[1].tensors
        module.load_state_dict({name: torch.tensor(each) for name, each in state.items()})
        losses.append(cross_entropy(module(inputs), labels).item())
    return np.mean(losses)


def test_fedbn_matches_its_paper_and_its_batch_norm_is_in_no_message(tmp_path, monkeypatch):
    carried, answer = [], ClientApp.__call__

    def listen(app, message, context):
        carried.append(bytes_of(message.content))
        carried.append(bytes_of((reply := answer(app, message, context)).content))
        return reply

    monkeypatch.setattr(ClientApp, "__call__", listen)
    summary = run_config(config_for(FedBN, rounds=3), tmp_path, print)
    assert_matches(tmp_path, wanted := plain(NORM, 3), NORM)
    assert summary.rounds[-1].metrics["loss"] == pytest.approx(plain_loss(wanted), abs=1e-5)
    heard, shared = b"".join(carried), load_file(tmp_path / "model.safetensors")
    assert b"3.weight" in heard and shared["3.weight"].tobytes() in heard  # so it would be seen
    kept = load_file(tmp_path / "sites/site-1/local.safetensors")
    assert [name for name in NORM if name.encode() in heard] == []
    assert [name for name in NORM[:4] if kept[name].tobytes() in heard] == []


def bytes_of(content):
    return b"".join(
        name.encode() + (value if isinstance(value, bytes) else bytes(getattr(value, "data", b"")))
        for record in content.values()
        for name, value in record.items()
    )


def test_a_personal_head_survives_a_crash_just_after_it_was_stored(tmp_path, monkeypatch):
    config, keep = config_for(Head, rounds=3, evaluation={"every": 3}), LocalTensors.keep

    def crash(local, round_, *tensors):
        keep(local, round_, *tensors)
        if round_ == 2 and "site-1" in local.folder.parts:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalTensors, "keep", crash)
        run_config(config, tmp_path, print)
    cached_trainer.cache_clear()  # as in a new process
    run_config(config, tmp_path, print, resume=True)
    assert_matches(tmp_path, plain(head := ["3.weight", "3.bias"], 3), head)


def test_the_unprotected_baseline_keeps_them_at_the_sites_too(tmp_path):
    summary = run_config(config_for(FedBN, rounds=2, baseline="fedavg"), tmp_path, print)
    assert_matches(tmp_path, wanted := plain(NORM, 2), NORM)
    assert summary.rounds[-1].metrics["loss"] == pytest.approx(plain_loss(wanted), abs=1e-5)


@pytest.mark.parametrize(
    "settings", [{"baseline": "pooled"}, {"baseline": "alone"}, {"attack": {"count": 1}}]
)
def test_other_baselines_and_drills_run_with_them(tmp_path, settings):
    (report,) = run_config(config_for(FedBN, **settings), tmp_path, print).rounds
    assert len(report.accepted) == 3 and "auroc" in report.metrics


def test_a_coordinator_cannot_ask_for_them_by_sending_them(tmp_path):
    trainer = load_trainer(config := config_for(FedBN, baseline="fedavg"))
    whole, settings = {**trainer.initial_model(), **trainer.initial_local}, {"server-round": 1}
    with pytest.raises(PeerError, match="another model"):
        SiteTraining(config, tmp_path).train(0, whole, settings | {"statistics": "{}"})


def test_a_round_that_diverges_does_not_spoil_them_for_good(tmp_path):
    local = LocalTensors(tmp_path, {"w": np.zeros(2)})
    local.keep(1, local.before(1), {"w": np.ones(2)})
    local.keep(2, local.before(2), {"w": np.array([2, np.nan])})
    assert local.before(3)["w"].tolist() == [1, 1]
    (tmp_path / "local.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="is damaged"):
        local.before(3)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["1.*", "haed"], "'haed' matches no tensor"),
        ([nn.BatchNorm2d], "'BatchNorm2d' matches no tensor"),
        (["*"], "leaves no parameter"),
        ([nn.ReLU()], "takes tensors' names and layers' classes"),
    ],
)
def test_a_mistake_in_naming_them_stops_the_run(monkeypatch, given, cause):
    monkeypatch.setattr(FedBN, "local_tensors", given)
    with pytest.raises(ConfigError, match=cause):
        load_trainer(config_for(FedBN))
