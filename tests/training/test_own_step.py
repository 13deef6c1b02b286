"""A task's own step or loop, and the learning rate that it is given."""

import numpy as np
import pytest
import torch

from secagg.config.schema import Config, Training
from secagg.errors import ConfigError
from secagg.training.catalogue import load_trainer
from tests.training.tasks import Rows, config_for, trained

FEDPROX = {"strategy": {"name": "FedProx", "options": {"proximal_mu": 3}}}
WEIGHTED = {"training": {"batch_size": 8, "learning_rate": 0.1, "class_weights": [1, 4]}}


class Scaled(Rows):
    def training_step(self, model, batch, optimizer):
        scaler = torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        loss = self.batch_loss(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        return loss.item()


class Mixed(Rows):
    def training_step(self, model, batch, optimizer):
        with torch.autocast("cpu", torch.bfloat16):
            return super().training_step(model, batch, optimizer)


class Accumulating(Rows):
    def training_loop(self, model, batches, optimizer):
        for batch in batches:
            (self.batch_loss(model, batch) / len(batches)).backward()
        optimizer.step()  # and its gradients stay behind


class OwnOptimiser(Rows):
    def training_loop(self, model, batches, optimizer):
        return super().training_loop(model, batches, torch.optim.SGD(model.parameters(), 0.1))


class WithClosure(Rows):
    def training_step(self, model, batch, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := self.batch_loss(model, batch)).backward()
            return loss

        return optimizer.step(closure=closure)


class Lookahead(torch.optim.Optimizer):
    """As libraries write a wrapper: it never calls Optimizer's constructor, so has no hooks."""

    def __init__(self, inner):
        self.zero_grad, self.step = inner.zero_grad, inner.step


class Wrapping(Rows):
    def optimizer(self, parameters, learning_rate):
        return Lookahead(torch.optim.SGD(parameters, learning_rate))


def test_fedprox_pulls_through_an_optimiser_without_hooks():
    own, usual = (trained(task, **FEDPROX)[0]["weight"] for task in (Wrapping, Rows))
    np.testing.assert_allclose(own, usual, atol=1e-6)


def test_a_closure_cannot_erase_fedproxs_pull():
    trained(WithClosure)
    with pytest.raises(ConfigError, match=r"FedProx.*closure"):
        trained(WithClosure, **FEDPROX)


@pytest.mark.parametrize("settings", [{}, FEDPROX, WEIGHTED])
def test_an_own_step_gets_fedproxs_pull_and_the_class_weights(settings):
    (own, said), (usual, loss) = trained(Scaled, **settings), trained(Rows, **settings)
    np.testing.assert_allclose(own["weight"], usual["weight"], atol=1e-6)
    assert said == pytest.approx(loss)
    assert np.allclose(own["weight"], trained(Rows)[0]["weight"], atol=1e-3) == (not settings)


def test_mixed_precision_comes_close_to_full():
    gap = abs(trained(Mixed)[0]["weight"] - trained(Rows)[0]["weight"]).max()
    assert 0 < gap < 0.05


def test_accumulating_all_batches_is_one_large_step_in_every_round():
    whole = trained(Rows, training={"batch_size": 32, "learning_rate": 0.1})[0]
    trainer = load_trainer(config_for(Accumulating))
    for _ in range(2):
        model, metrics = trainer.train(trainer.initial_model(), 0, 1)
        np.testing.assert_allclose(model["weight"], whole["weight"], atol=1e-6)
        assert metrics == {}


def test_fedprox_is_refused_where_it_would_do_nothing():
    trained(OwnOptimiser)
    with pytest.raises(ConfigError, match="trained without it"):
        trained(OwnOptimiser, **FEDPROX)


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine"}, [1, 0.85355, 0.5, 0.14645]),
        ({"schedule": [1, 0.1]}, [1, 0.1, 0.1, 0.1]),
        ({"schedule": "linear", "warmup": 2}, [1 / 3, 2 / 3, 1, 0.5]),
        ({"schedule": "cosine", "warmup": 4}, [0.2, 0.4, 0.6, 0.8]),
    ],
)
def test_the_rate_follows_the_schedule_and_no_made_up_round_gives_another(settings, factors):
    rates = [Training(learning_rate=1, **settings).rate_in(n, 4) for n in (-99, 1, 2, 3, 4, 99)]
    assert rates == pytest.approx([factors[0], *factors, factors[-1]], abs=1e-5)


def test_keys_that_the_first_release_lacks_are_in_a_plan_only_if_they_are_set():
    usual = Config().experiment()
    assert usual["evaluation"] == {"every": 1}
    assert not {"schedule", "warmup"} & usual["training"].keys()
    config = Config(training={"schedule": "cosine", "warmup": 1}, evaluation={"patience": 2})
    planned = Config.of_plan(config.plan())
    assert (planned.training, planned.evaluation) == (config.training, config.evaluation)
