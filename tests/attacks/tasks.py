"""Small tasks to attack. In each the last site is the largest."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import secagg
from secagg.config.schema import Config

ROWS = (60, 80, 100, 200)


def config_for(task, attack=None, options=None, /, **settings):
    """Return a config with no filter, for the class of that name in this module."""
    usual = {
        "engine": "inprocess",
        "sites": len(ROWS),
        "rounds": 1,
        "task": {"name": f"{__name__}:{task}"},
        "training": {"batch_size": 16, "learning_rate": 0.1},
        "filter": {"rule": "none"},
        "attack": {"name": attack, "count": 1, "options": options or {}} if attack else {},
    }
    return Config(**usual | settings)


class Signals(secagg.Task):
    """Two channels of 14 steps, whose first value tells the class."""

    classes = ("low", "high")

    def model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(28, 16), nn.ReLU(), nn.Linear(16, 2))

    def examples(self, count):
        inputs = torch.randn(count, 2, 14)
        return TensorDataset(inputs, (inputs[:, 0, 0] > 0).long())

    def data(self, site, path):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(site)
            return self.examples(ROWS[site]), self.examples(20)


class Amounts(Signals):
    classes = None

    def model(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(28, 1))

    def examples(self, count):
        inputs = torch.randn(count, 2, 14)
        return TensorDataset(inputs, 1 + inputs[:, 0, 0] / 2)


class _Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.full((14, 14), -torch.inf).triu(1))
        self.register_buffer("gain", torch.full((14,), 0.7))
        self.register_buffer("used", torch.ones(14, dtype=torch.bool))
        self.register_buffer("serial", torch.tensor(2**60 + 1))
        self.norm, self.head = nn.BatchNorm1d(2), nn.Linear(28, 2)

    def forward(self, inputs):
        mixed = self.norm(inputs) @ self.mask.softmax(dim=1).T
        return self.head((mixed * self.gain * self.used).flatten(1))


class Buffers(Signals):
    """Batch norm, a causal mask, and constants of other types."""

    def model(self):
        return _Masked()


class _Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.EmbeddingBag(12, 2, mode="sum")

    def forward(self, inputs):
        return self.words(inputs["ids"] if isinstance(inputs, dict) else inputs)


class Tokens(Signals):
    def model(self):
        return _Bag()

    def examples(self, count):
        ids = torch.randint(10, (count, 3))
        return TensorDataset(ids, (ids.sum(dim=1) > 13).long())


class Records(Tokens):
    def examples(self, count):
        return [({"ids": ids, "note": "text"}, label) for ids, label in super().examples(count)]


class MarkedRecords(Records):
    def add_trigger(self, inputs):
        inputs["ids"][:, 0] = 11
        return inputs


class LongerTokens(Tokens):
    def add_trigger(self, inputs):
        return nn.functional.pad(inputs, (1, 0), value=11)


class Lazy(Signals):
    def model(self):
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(2))


class LazyButRun(Lazy):
    def model(self):
        module = super().model()
        module(torch.zeros(1, 2, 14))
        return module


class Quantised(Signals):
    def model(self):
        module = super().model()
        module.register_buffer("table", torch.quantize_per_tensor(torch.ones(3), 1, 0, torch.qint8))
        return module
