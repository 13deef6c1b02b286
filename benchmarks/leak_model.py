"""The network, the sketch's map and the attacker's statistics, which all leak measurements use."""

import secrets
from collections import namedtuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from secagg.tensors import sketch

SHAPES = [(64, 784), (64,), (10, 64), (10,)]
SIZES = [int(np.prod(shape)) for shape in SHAPES]
RATE, BATCH = 0.05, 32
View = namedtuple("View", "see guess whitener", defaults=[None])


class Map:
    """The product's own S, read off block by block so that PyTorch can differentiate through it."""

    def __init__(self, size):
        seed, padded = secrets.token_bytes(32), size + -size % sketch.BUCKETS
        self.buckets = torch.zeros(sketch.REPETITIONS, padded, dtype=torch.long)
        self.entries = torch.zeros(sketch.REPETITIONS, padded)
        for start in range(0, padded, sketch.BUCKETS):
            probe = np.zeros(padded, np.int32)
            probe[start : start + sketch.BUCKETS] = np.arange(1, sketch.BUCKETS + 1)
            answer = torch.from_numpy(sketch.sketch(seed, sketch.chunks_of(probe)))
            (hit,) = answer.nonzero(as_tuple=True)
            place = hit // sketch.BUCKETS, start + answer[hit].abs() - 1
            self.buckets[place], self.entries[place] = hit, answer[hit].sign().float()
        self.buckets, self.entries = self.buckets[:, :size], self.entries[:, :size]
        check = np.random.default_rng(0).integers(-9, 9, size, dtype=np.int32)
        real = sketch.sketch(seed, sketch.chunks_of(check))
        np.testing.assert_array_equal(self(torch.from_numpy(check).float()), real)

    def __call__(self, vector):
        return torch.zeros(sketch.SIZE).index_add(
            0, self.buckets.flatten(), (self.entries * vector).flatten()
        )

    def transposed(self, values):
        return (self.entries * values[self.buckets]).sum(dim=0)

    def column(self, index):
        return torch.zeros(sketch.SIZE).index_add(0, self.buckets[:, index], self.entries[:, index])


def gradient(model, images, labels, differentiable=False):
    model = model.detach().requires_grad_()
    w1, b1, w2, b2 = (part.view(s) for part, s in zip(model.split(SIZES), SHAPES, strict=True))
    loss = cross_entropy(torch.relu(images @ w1.T + b1) @ w2.T + b2, labels)
    return torch.autograd.grad(loss, model, create_graph=differentiable)[0]


def update(model, images, labels):
    trained = model
    for batch in zip(images.split(BATCH), labels.split(BATCH), strict=True):
        trained = trained - RATE * gradient(trained, *batch)
    return trained - model


def cosine(first, second):
    return torch.nn.functional.cosine_similarity(first, second, dim=-1)


def whitener(rows, ridge):
    values, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
    return axes * (values + ridge * values.mean()).rsqrt() @ axes.T


def whitened_views(model, known, maps):
    """For each view, how to see an update and how to see a guess, with common directions muted."""
    images, labels = (part[:4000] for part in known)
    errors, sketches = [], [[] for _ in maps]
    for image, label in zip(images, labels, strict=True):
        unit = torch.nn.functional.normalize(gradient(model, image[None], label[None]), dim=0)
        errors.append(unit.split(SIZES)[1])
        for rows, one_map in zip(sketches, maps, strict=True):
            rows.append(one_map(unit))
    left, right = whitener(torch.stack(errors), 0.01), whitener(images, 0.01)

    def plain(vector):
        return (left @ vector.split(SIZES)[0].view(SHAPES[0]) @ right).flatten()

    views = [View(plain, plain)]
    for rows, guess in zip(sketches, maps, strict=True):
        white = whitener(torch.stack(rows), 0.01)
        see, guessed = [(lambda v, w=white, m=m: w @ m(v)) for m in (maps[0], guess)]
        views.append(View(see, guessed, white))
    return views
