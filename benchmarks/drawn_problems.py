"""Federations of four to seven sites, with their data, model and training drawn by lot."""

from functools import cache, partial

import numpy as np
import torch
from real_models_problems import Problem, fashion, resnet_features, skewed
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from torch import nn

ROUNDS = 15
TABLES = {"cancer": load_breast_cancer, "wine": load_wine, "digits": load_digits}
DATA = (*TABLES, "fashion", "fashion-few", "resnet")


def drawn(seed, folders, split=None):
    """`split` shares the rows among the sites. Without it, the skew is drawn too."""
    rng = np.random.default_rng([seed, 7])
    torch.manual_seed(seed)
    data = DATA[seed % len(DATA)]
    sites, test, classes = (split or _any_skew)(*_rows(data, rng, folders), rng)
    kind = rng.choice(["linear", "dense", "dense", "deep", "batch norm"])
    network = _network(kind, test[0].shape[1], int(rng.choice([16, 32, 64])), classes)
    method = rng.choice(["SGD", "SGD", "momentum", "Adam"])
    pace = float(np.exp(rng.uniform(-1.2, 0.7))) * (0.3 if data == "resnet" else 1)
    optimiser = {
        "SGD": partial(torch.optim.SGD, lr=0.1 * pace),
        "momentum": partial(torch.optim.SGD, lr=0.025 * pace, momentum=0.9),
        "Adam": partial(torch.optim.Adam, lr=0.005 * pace, fused=True),
    }[method]
    batch = 16 if sum(len(labels) for _, labels in sites) < 700 else 32
    targets = {"head": "fc.weight", "bias": "fc.bias"}
    return Problem(seed, network, sites, test, optimiser, batch, ROUNDS, targets, classes)


def _any_skew(values, labels, rng):
    return _split(values, labels, rng.choice([0.3, 0.5, 1, 1, 3, 100]), rng)


def strong_skew(values, labels, rng):
    return _split(values, labels, 0.1, rng)


def own_class(values, labels, rng):
    """The sites are alike, except that one holds only one class, and no other site holds that."""
    sites, test, classes = _split(values, labels, 100, rng)
    holder, kind = rng.integers(len(sites)), rng.integers(classes)
    own = torch.cat([rows[kinds == kind] for rows, kinds in sites])[: len(sites[holder][0])]
    sites = [(rows[kinds != kind], kinds[kinds != kind]) for rows, kinds in sites]
    sites[holder] = own, torch.full((len(own),), kind)
    return sites, test, classes


def _rows(data, rng, folders):
    if data in TABLES:
        return _table(data)
    if data == "resnet":
        return resnet_features("train", 6000, folders)
    images, labels = fashion("train", 12_000)
    values = nn.functional.avg_pool2d(images, 2).flatten(1)
    if data == "fashion":
        return values, labels
    chosen = torch.tensor(rng.choice(10, rng.integers(2, 5), replace=False)).sort()[0]
    kept = torch.isin(labels, chosen)
    return values[kept], torch.searchsorted(chosen, labels[kept])


@cache
def _table(name):
    values, labels = TABLES[name](return_X_y=True)
    values = (values - values.mean(0)) / (values.std(0) + 0.1 * (name == "digits"))
    return torch.tensor(values).float(), torch.tensor(labels)


def _split(values, labels, alpha, rng):
    test, rest = np.split(rng.permutation(len(labels)), [min(1000, len(labels) // 3)])
    shares = rng.lognormal(0, rng.uniform(0.1, 1), rng.integers(4, 8))
    total = min(0.7 * len(rest), rng.uniform(600, 1800))
    sizes = np.sort((total * shares / shares.sum()).clip(6).astype(int))[::-1]
    sites = skewed(values[rest], labels[rest], sizes, alpha, rng)
    if rng.random() < 0.3:  # each site measures with instruments of its own
        spread = values.std(0) * rng.uniform(0.1, 0.5)
        sites = [(rows + spread * torch.randn_like(spread), labels) for rows, labels in sites]
    return sites, (values[test], labels[test]), int(labels.max()) + 1


def _network(kind, columns, width, classes):
    layers = {
        "linear": [],
        "dense": [nn.Linear(columns, width), nn.ReLU()],
        "deep": [nn.Linear(columns, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()],
        "batch norm": [nn.Linear(columns, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()],
    }[kind]
    network = nn.Sequential(*layers)
    network.add_module("fc", nn.Linear(width if layers else columns, classes))
    return network
