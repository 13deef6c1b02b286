"""SCAFFOLD, against Algorithm 1 of its paper."""

import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from pydantic import ValidationError
from safetensors.numpy import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import secagg
from secagg.experiments.runner import run_config
from secagg.runs.scaffold import ScaffoldStep
from secagg.transports.flower import records
from tests.training.tasks import config_for

STEPS, RATE = 5, 0.2


class Skewed(secagg.Task):
    """Each site has mostly one class. A batch is all of a site's rows, so nothing is random."""

    classes = ("a", "b", "c")

    def __init__(self, growth=0):
        self.growth = growth

    def model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))

    def data(self, site, path):
        rows, generator = 20 + self.growth * site, torch.Generator().manual_seed(site)
        labels = torch.where(torch.arange(rows) < 14, site % 3, torch.arange(rows) % 3)
        inputs = torch.randn(rows, 4, generator=generator) + torch.eye(4)[labels]
        return TensorDataset(inputs, labels), TensorDataset(inputs[:3], labels[:3])


def config_of(task=Skewed, growth=0, strategy=None, **settings):
    name = {"name": f"{__name__}:{task.__name__}", "options": {"growth": growth}}
    usual = {
        "sites": 4,
        "rounds": 4,
        "evaluation": {"every": 4},
        "training": {"steps": STEPS, "batch_size": 100, "learning_rate": RATE},
        "strategy": {"name": "SCAFFOLD", **(strategy or {})},
    }
    return config_for(task, **usual | settings).changed(task=name)


def paper(task, cohorts, global_rate=1.0, sites=4):
    """With sites of one size, the weights are the paper's 1/|S| and |S|/N."""
    torch.manual_seed(0)
    model, data = task.model(), [task.data(site, None)[0].tensors for site in range(sites)]
    sizes = [len(labels) for _, labels in data]
    x = nn.utils.parameters_to_vector(model.parameters()).detach()
    c, own = torch.zeros_like(x), [torch.zeros_like(x)] * sites
    for cohort in cohorts:
        moves, changes = 0, 0
        for i in cohort:
            y = x
            for _ in range(STEPS):
                nn.utils.vector_to_parameters(y, model.parameters())
                loss = cross_entropy(model(data[i][0]), data[i][1])
                g = nn.utils.parameters_to_vector(torch.autograd.grad(loss, model.parameters()))
                y = y - RATE * (g - own[i] + c)
            new = own[i] - c + (x - y) / (STEPS * RATE)
            moves, changes = moves + sizes[i] * (y - x), changes + sizes[i] * (new - own[i])
            own[i] = new
        x = x + global_rate * moves / sum(sizes[i] for i in cohort)
        c = c + changes / sum(sizes)
    nn.utils.vector_to_parameters(x, model.parameters())
    return model.state_dict()


def cohorts_of(summary):
    return [[int(name[-1]) for name in each.accepted] for each in summary.rounds if each.accepted]


def distance(out, state):
    found = load_file(out / "model.safetensors")
    return max(np.abs(found[name] - state[name].numpy()).max() for name in state)


@pytest.mark.parametrize(
    ("growth", "strategy", "rule"),
    [
        (0, {}, "auto"),
        (10, {"fraction": 0.75, "options": {"server_learning_rate": 1.5}}, "none"),
    ],
)
def test_it_matches_the_paper(tmp_path, growth, strategy, rule):
    summary = run_config(
        config_of(Skewed, growth, strategy, filter={"rule": rule}), tmp_path, print
    )
    assert not any(each.excluded for each in summary.rounds)
    rate = strategy.get("options", {}).get("server_learning_rate", 1)
    assert distance(tmp_path, paper(Skewed(growth), cohorts_of(summary), rate)) < 1e-5


def rejects_a_site_once(seen):
    calls = seen.memory.get("calls", 0) + 1
    return secagg.Ruling({"site-1": "odd"} if calls == 2 else {}, {"calls": calls})


class Crash(BaseException):
    pass


def test_a_rejected_update_and_a_crash_leave_the_variates_as_the_paper_has_them(tmp_path):
    def crash(report):
        if report.round == 2:
            raise Crash

    config = config_of(filter={"rule": f"{__name__}:rejects_a_site_once"})
    with pytest.raises(Crash):
        run_config(config, tmp_path, crash)
    cohorts = cohorts_of(run_config(config, tmp_path, print, resume=True))
    assert cohorts == [[0, 1, 2, 3], [0, 2, 3], [0, 1, 2, 3], [0, 1, 2, 3]]
    assert distance(tmp_path, paper(Skewed(), cohorts)) < 1e-5


def test_a_sites_variate_is_erased_when_the_run_ends(tmp_path, monkeypatch):
    def variates():
        return list(tmp_path.glob("**/state/training/control/*"))

    during = []
    monkeypatch.setattr("secagg.runs.lifecycle._erase_state", lambda *_: None)
    run_config(config_of(rounds=1), tmp_path, lambda report: during.extend(variates()))
    assert (len(during), variates()) == (4, [])


def test_sites_refuse_a_coordinator_that_sends_one_of_them_back(tmp_path, monkeypatch):
    honestly = ScaffoldStep.request

    def request(self, *arguments):
        self._counted[0] = bytes(32)
        return honestly(self, *arguments)

    monkeypatch.setattr(ScaffoldStep, "request", request)
    summary = run_config(config_of(rounds=2, aggregation={"min_sites": 4}), tmp_path, print)
    assert [each.status for each in summary.rounds] == ["completed", "void"]
    assert "no round has counted 4 sites" in summary.rounds[1].excluded["site-0"]


def test_a_site_that_is_sent_another_variate_than_the_rest_refuses(tmp_path, monkeypatch):
    answer = ClientApp.__call__

    def alter(app, message, context):
        if records.CONTROL in message.content and context.node_config["partition-id"] == 0:
            moved = {name: each + 1 for name, each in records.control_in(message.content).items()}
            message.content[records.CONTROL] = records.array_record(moved)
        return answer(app, message, context)

    monkeypatch.setattr(ClientApp, "__call__", alter)
    (report,) = run_config(config_of(rounds=1), tmp_path, print).rounds
    assert "sent a model other than" in report.excluded["site-0"]


class WithAdam(Skewed):
    def optimizer(self, parameters, learning_rate):
        return torch.optim.Adam(parameters, learning_rate)


class TwoSteps(Skewed):
    def training_step(self, model, batch, optimizer):
        super().training_step(model, batch, optimizer)
        return super().training_step(model, batch, optimizer)


@pytest.mark.parametrize(
    ("task", "settings", "cause"),
    [
        (Skewed, {"training": {}}, "same number at every site"),
        (Skewed, {"privacy": {"epsilon": 8.0}}, "would spoil"),
        (WithAdam, {}, "for plain SGD"),
        (TwoSteps, {}, "one step for each batch"),
    ],
)
def test_what_cannot_work_stops_before_the_first_round(tmp_path, task, settings, cause):
    with pytest.raises((secagg.SecAggError, ValidationError), match=cause):
        run_config(config_of(task, **settings), tmp_path, pytest.fail)
