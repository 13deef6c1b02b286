"""The federations of the yardstick of real models: each one's data, training and score."""

import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from real_models_networks import GPT, Dense, GptTop, Head, ResNet18, SmallCnn, cached, load_gpt
from sklearn.datasets import load_breast_cancer
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import update_bn

from secagg.data.images import DEBIAN_FASHION_MNIST, read_idx

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
PACKAGES = ("asyncio", "email", "logging", "http", "unittest")
VOCABULARY, TOKENS, PASSAGES = 256, 24, 160
UNSCORED = -100  # the target that cross_entropy skips


@dataclass(frozen=True)
class Folders:
    cache: Path
    hospitals: Path | None


@dataclass
class Problem:
    """A model is a dict of NumPy arrays: the tensors that training changes."""

    seed: int
    network: torch.nn.Module
    sites: list  # each one's inputs and targets
    test: tuple
    optimiser: Callable
    batch: int
    rounds: int
    targets: dict  # the tensor that each attack on one tensor goes for
    classes: int = 10
    by_loss: bool = False
    parts: int = 1  # the rounds over which a site spreads one pass over its rows

    def __post_init__(self):
        self.weights = [len(targets) for _, targets in self.sites]
        self._trained = {n: p for n, p in self.network.named_parameters() if p.requires_grad}
        self.parameters = list(self._trained)
        tensors = {**self._trained, **dict(self.network.named_buffers())}
        self._live = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
        self.initial = {name: values.copy() for name, values in self._live.items()}

    def train(self, model, site, round_, flipped=False, one_class=False):
        """Return the site's change to the model, after this round's training."""
        inputs, targets = self.sites[site]
        if one_class:
            rows = np.resize(np.flatnonzero(targets == targets.mode().values), len(targets))
            inputs, targets = inputs[rows], targets[rows]
        if flipped:
            targets = torch.where(targets == UNSCORED, targets, self.classes - 1 - targets)
        self._load(model).train()
        optimiser = self.optimiser(self._trained.items())
        epoch, part = divmod(round_, self.parts)
        order = np.random.default_rng([self.seed, site, epoch]).permutation(len(targets))
        order = np.array_split(order, self.parts)[part]
        for rows in np.array_split(order, -(-len(order) // self.batch)):
            optimiser.zero_grad()
            cross_entropy(self.network(inputs[rows]), targets[rows]).backward()
            optimiser.step()
        return {name: np.asarray(values - model[name]) for name, values in self._live.items()}

    @torch.no_grad()
    def score(self, model):
        """Return the test loss of a language model, and otherwise the accuracy in per cent."""
        inputs, targets = self.test
        outputs = torch.cat([*map(self._load(model).eval(), inputs.split(250))])
        if self.by_loss:
            return cross_entropy(outputs, targets).nan_to_num(1e30).item()
        return 100 * (outputs.argmax(1) == targets).float().mean().item()

    @torch.no_grad()
    def loss(self, model):
        """Return the loss on a few training rows of every site, by which an attacker chooses."""
        return self._sample_loss(model).nan_to_num(1e30).item()

    def gradient(self, model):
        slopes = torch.autograd.grad(self._sample_loss(model), [*self._trained.values()])
        return {name: slope.numpy() for name, slope in zip(self._trained, slopes, strict=True)}

    def _sample_loss(self, model):
        inputs, targets = (
            torch.cat([rows[: self.batch // 2] for rows in column])
            for column in zip(*self.sites, strict=True)
        )
        return cross_entropy(self._load(model).eval()(inputs), targets)

    def _load(self, model):
        for name, values in self._live.items():
            values[...] = model[name]
        return self.network


def by_name(optimiser, rate):
    return lambda named: optimiser([{"params": [p], "lr": rate(name)} for name, p in named])


def skewed(inputs, labels, sizes, alpha, seed):
    """Return sites of those sizes, each with a mix of classes from a Dirichlet draw."""
    rng, classes = np.random.default_rng(seed), labels.numpy()
    free, sites = np.ones(len(classes)), []
    for size in sizes:
        counts = np.bincount(classes, free).clip(1)
        odds = free * (rng.dirichlet(np.full(len(counts), alpha)).clip(1e-9) / counts)[classes]
        rows = rng.choice(len(classes), size, replace=False, p=odds / odds.sum())
        free[rows] = 0
        sites.append((inputs[rows], labels[rows]))
    return sites


@cache
def fashion(part, count):
    images = read_idx(DEBIAN_FASHION_MNIST, f"{part}-images", dimensions=3)[:count, None]
    labels = read_idx(DEBIAN_FASHION_MNIST, f"{part}-labels", dimensions=1)[:count]
    return torch.tensor(images) / 255, torch.tensor(labels).long()


def cnn(seed, folders):
    sites = skewed(*fashion("train", 12_000), (512, 384, 256, 192, 128, 96), 1.0, seed)
    targets = {"head": "fc.weight", "bias": "fc.bias", "scale": "bn1.weight", "layer": "bn1"}
    adam = partial(torch.optim.Adam, lr=2e-3, fused=True)
    return Problem(seed, SmallCnn(), sites, fashion("t10k", 2000), adam, 32, 12, targets)


def resnet_features(part, count, folders):
    def compute():
        with torch.random.fork_rng():  # so that a run is the same with and without the cache
            return torch.cat([*map(ResNet18(64).eval().features, images.split(100))])

    images, labels = fashion(part, count)
    return cached(folders.cache / f"resnet-{part}.pt", compute), labels


def resnet_head(seed, folders, sizes=(1200, 700, 400, 250, 160), alpha=1.0):
    sites = skewed(*resnet_features("train", 6000, folders), sizes, alpha, seed)
    sgd = partial(torch.optim.SGD, lr=0.02)
    targets = {"head": "fc.weight", "bias": "fc.bias"}
    test = resnet_features("t10k", 2000, folders)
    return Problem(seed, Head(), sites, test, sgd, 32, 15, targets)


def resnet_all(seed, folders):
    sites = skewed(*fashion("train", 12_000), (800, 480, 320, 320, 160), 1.0, seed)
    network = ResNet18(32)
    network.fc.weight.data.zero_()
    # ImageNet's statistics are so far off that a short run would be spent on forgetting them.
    update_bn([fashion("train", 12_256)[0][-256:]], network)
    targets = {"head": "fc.weight", "bias": "fc.bias", "scale": "bn1.weight", "layer": "bn1"}
    sgd = by_name(torch.optim.SGD, lambda name: 0.3 if name.startswith("fc.") else 0.004)
    return Problem(seed, network, sites, fashion("t10k", 1000), sgd, 32, 5, targets, parts=5)


def gpt(seed, folders):
    """Each site has the source of one package of Python's standard library."""
    tokens, hidden, targets = cached(folders.cache / "gpt.pt", _passages)
    rng, sites, tests = np.random.default_rng(seed), [], []
    for package, size in zip(rng.permutation(len(PACKAGES)), (120, 72, 48, 48, 24), strict=True):
        rows = package * PASSAGES + rng.permutation(PASSAGES)
        sites.append((hidden[rows[:size]], targets[rows[:size]]))
        tests.extend(rows[-12:])
    adam = by_name(torch.optim.Adam, lambda name: 1.5e-4 if name == "embedding" else 5e-3)
    test = hidden[tests], targets[tests]
    aims = {"row": "embedding", "bias": "ln_f.bias", "scale": "ln_f.weight"}
    network = GptTop(tokens)
    return Problem(seed, network, sites, test, adam, 4, 6, aims, VOCABULARY, by_loss=True, parts=6)


def _passages():
    """Return the commonest tokens, the last block's inputs, and each next token among those."""
    from transformers import AutoTokenizer

    tokenizer, rng, passages = AutoTokenizer.from_pretrained(GPT), np.random.default_rng(0), []
    for package in PACKAGES:
        files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
        words = " ".join(file.read_text() for file in files).split()
        ids = torch.tensor(tokenizer(" ".join(words), verbose=False).input_ids)
        pieces = ids.unfold(0, TOKENS + 1, TOKENS + 1)
        passages.append(pieces[rng.choice(len(pieces), PASSAGES, replace=False)])
    passages, network = torch.cat(passages), load_gpt()
    counts = passages.flatten().bincount()
    tokens = counts.argsort(descending=True, stable=True)[:VOCABULARY]
    places = torch.full_like(counts, UNSCORED)
    places[tokens] = torch.arange(VOCABULARY)
    network.h, network.ln_f = network.h[:-1], torch.nn.Identity()
    hidden = [network(batch[:, :-1], use_cache=False)[0] for batch in passages.split(32)]
    return tokens, torch.cat(hidden), places[passages[:, 1:]]


def heart(seed, folders):
    """The UCI Heart Disease data of Janosi, Steinbrunn, Pfisterer and Detrano: is there disease?"""
    files = (folders.hospitals / f"processed.{name}.data" for name in HOSPITALS)
    tables = [np.genfromtxt(file, delimiter=",") for file in files]
    pooled = np.vstack(tables)[:, :-1]
    mean, deviation = np.nanmean(pooled, axis=0), np.nanstd(pooled, axis=0)
    rng, sites, tests = np.random.default_rng(seed), [], []
    for table in map(rng.permutation, tables):
        values = torch.tensor(np.nan_to_num((table[:, :-1] - mean) / deviation)).float()
        labels, cut = torch.tensor(table[:, -1] > 0).long(), len(table) // 3
        sites.append((values[cut:], labels[cut:]))
        tests.append((values[:cut], labels[:cut]))
    return _tabular(seed, sites, tuple(map(torch.cat, zip(*tests, strict=True))))


def table(seed, folders):
    """The Wisconsin breast cancer data of Wolberg, Street and Mangasarian, from scikit-learn."""
    values, labels = load_breast_cancer(return_X_y=True)
    values = torch.tensor((values - values.mean(0)) / values.std(0)).float()
    labels = torch.tensor(labels)
    test, rest = np.split(np.random.default_rng(seed).permutation(len(labels)), [190])
    sites = skewed(values[rest], labels[rest], (132, 60, 48, 36, 24), 1.0, seed)
    return _tabular(seed, sites, (values[test], labels[test]))


def _tabular(seed, sites, test):
    network, sgd = Dense(test[0].shape[1], 32), partial(torch.optim.SGD, lr=0.1)
    targets = {"head": "fc.weight", "bias": "fc.bias"}
    return Problem(seed, network, sites, test, sgd, 16, 15, targets, classes=2)


PROBLEMS = {
    "cnn": cnn,
    "resnet-head": resnet_head,
    "resnet-all": resnet_all,
    "gpt-lora": gpt,
    "heart": heart,
    "table": table,
    "two-large": partial(resnet_head, sizes=(2600, 2600, 160, 160, 160), alpha=100.0),
}


def load_problem(name, seed, folders):
    torch.manual_seed(seed)
    return PROBLEMS[name](seed, folders)
