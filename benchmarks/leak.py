"""What an update gives away: in the clear, as a sketch with its map known, and with it unknown.

    .venv/bin/python benchmarks/leak.py [--picture docs/leak.png]

The attacker knows the model, has images of its own from the same population, and is told the
label. These are attacks that we could think of, so each figure is a floor on what leaks.
"""

import argparse
import secrets

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy

from secagg.config.data import Data
from secagg.data.images import load_examples
from secagg.tensors import sketch

SHAPES = [(64, 784), (64,), (10, 64), (10,)]
SIZES = [int(np.prod(shape)) for shape in SHAPES]
RATE, BATCH = 0.05, 32
VIEWS = ["plain update", "sketch, map known", "sketch, map unknown"]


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


def read_off(change):
    """One image's update to a dense layer is that image, times the update to the bias."""
    weights, bias = change.split(SIZES)[:2]
    return bias @ weights.view(SHAPES[0]) / (bias @ bias)


def match_sketch(model, label, seen, assumed_map, typical, components):
    """Search the plausible images for one whose update has the sketch that was seen."""
    code = torch.zeros(len(components), requires_grad=True)
    optimiser = torch.optim.Adam([code], lr=0.1)
    for _ in range(300):
        image = typical + code @ components
        guess = assumed_map(-gradient(model, image[None], label[None], differentiable=True))
        loss = 1 - cosine(guess, seen) + 1e-4 * code.square().sum()
        optimiser.zero_grad()
        loss.backward(inputs=[code])
        optimiser.step()
    return (typical + code.detach() @ components).clamp(0, 1)


def rebuild_images(model, images, labels, known, maps, count):
    own_images, own_labels = known
    _, spread, axes = torch.svd_lowrank(own_images - own_images.mean(0), q=200)
    components = (axes * spread).T / len(own_images) ** 0.5
    rows, likeness = [], []
    for image, label in zip(images[:count], labels[:count], strict=True):
        change, typical = (
            update(model, image[None], label[None]),
            own_images[own_labels == label].mean(0),
        )
        guesses = [read_off(change)]
        guesses += [
            match_sketch(model, label, maps[0](change), m, typical, components) for m in maps
        ]
        rows.append([image, *guesses])
        # The label already gives the class's mean image, so only what sets this one apart counts.
        likeness.append([float(cosine(guess - typical, image - typical)) for guess in guesses])
    return rows, np.mean(likeness, axis=0)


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

    views = [(plain, plain)]
    for rows, guess in zip(sketches, maps, strict=True):
        white = whitener(torch.stack(rows), 0.01)
        views.append((lambda v, w=white: w @ maps[0](v), lambda v, w=white, g=guess: w @ g(v)))
    return views


def membership(model, images, labels, views, records, trials):
    """AUC of telling a record that a site trained on from one that it did not."""
    scores = []
    for trial in range(trials):
        rows = torch.randperm(len(images))[: records + 1]
        change = update(model, images[rows[:-1]], labels[rows[:-1]])
        for row in (rows[trial % records], rows[-1]):
            probe = -gradient(model, images[row][None], labels[row][None])
            scores.append([cosine(see(change), guess(probe)) for see, guess in views])
    return [roc_auc_score([1, 0] * trials, column) for column in np.array(scores).T]


def recover_sparse(known_map, nonzeros, trials):
    """The share of sparse updates that matching pursuit finds exactly."""
    found = 0
    for _ in range(trials):
        change = torch.zeros(sum(SIZES))
        change[torch.randperm(len(change))[:nonzeros]] = torch.randn(nonzeros)
        seen, chosen = known_map(change), []
        rest = seen
        while len(chosen) < 2 * nonzeros and rest.norm() > 1e-4 * seen.norm():
            chosen.append(int(known_map.transposed(rest).abs().argmax()))
            columns = torch.stack([known_map.column(index) for index in chosen], dim=1)
            rest = seen - columns @ torch.linalg.lstsq(columns, seen[:, None]).solution[:, 0]
        found += bool(rest.norm() <= 1e-4 * seen.norm())
    return found / trials


def draw(rows, path):
    figure = Figure(figsize=(1.5 + 0.8 * len(rows), 3.3), layout="constrained")
    for column, images in zip(figure.subplots(4, len(rows)).T, rows, strict=True):
        for axes, image, title in zip(column, images, ["the image", *VIEWS], strict=True):
            axes.imshow(image.view(28, 28), cmap="gray_r", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
            if images is rows[0]:
                axes.set_ylabel(title, rotation=0, ha="right", va="center", fontsize=9)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", help="where to save the rebuilt images")
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--trials", type=int, default=500)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    train, test = load_examples(Data(name="fashion-mnist"), np.random.default_rng(0))
    known, private = (
        (torch.from_numpy(part.images[:10_000]).flatten(1), torch.from_numpy(part.labels[:10_000]))
        for part in (train, test)
    )
    model = torch.randn(sum(SIZES)) / 28
    model += update(model, *known)
    maps = [Map(sum(SIZES)), Map(sum(SIZES))]  # the one that was used, and a guess at it

    def report(title, values):
        print(f"{title:44}" + "".join(f"{value:21.2f}" for value in values), flush=True)

    print(" " * 44 + "".join(f"{view:>21}" for view in VIEWS))
    rows, likeness = rebuild_images(model, *private, known, maps, options.images)
    report("likeness of an image rebuilt from its update", likeness)
    views = whitened_views(model, known, maps)
    for records in (1, 32, 320):
        report(
            f"membership AUC among {records} records",
            membership(model, *private, views, records, options.trials),
        )
    for nonzeros in (20, 40, 80):
        share = recover_sparse(maps[0], nonzeros, trials=20)
        print(f"{nonzeros} non-zeros, map known: {share:.0%} recovered")
    if options.picture:
        draw(rows[:8], options.picture)


if __name__ == "__main__":
    main()
