"""What an update gives away: in the clear, as a sketch, under a jury, and through sums.

    .venv/bin/python benchmarks/leak.py [--only sketch jury sums] [--picture docs/leak.png]

The attacker knows the model, has images of its own from the same population, and is told the
label. These are attacks that we could think of, so each figure is a floor on what leaks.
"""

import argparse

import leak_jury
import numpy as np
import torch
from leak_model import BATCH, SHAPES, SIZES, Map, cosine, gradient, update, whitened_views
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score

from secagg.config.data import Data
from secagg.data.images import load_examples

PARTS = ["sketch", "jury", "sums"]
VIEWS = ["plain update", "sketch, map known", "sketch, map unknown"]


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


def membership(model, images, labels, views, records, trials, sites=1):
    """AUC of telling a record that a site trained on from one that it did not."""
    scores = []
    for trial in range(trials):
        rows = torch.randperm(len(images))[: sites * records + 1]
        change = sum(update(model, images[own], labels[own]) for own in rows[:-1].split(records))
        for row in (rows[trial % records], rows[-1]):
            probe = -gradient(model, images[row][None], labels[row][None])
            scores.append([cosine(view.see(change), view.guess(probe)) for view in views])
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


def of_sketches(model, known, private, maps, views, options):
    def report(title, values):
        print(f"{title:44}" + "".join(f"{value:21.2f}" for value in values), flush=True)

    print(" " * 44 + "".join(f"{view:>21}" for view in VIEWS))
    rows, likeness = rebuild_images(model, *private, known, maps, options.images)
    report("likeness of an image rebuilt from its update", likeness)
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


def of_sums(model, private, plain, trials):
    """What opened sums give away, whoever judges. Colluders have subtracted their own updates."""
    for sites in (2, 4, 9):
        (auc,) = membership(model, *private, [plain], BATCH, trials, sites)
        print(f"membership AUC in the sum of {sites} honest sites: {auc:.2f}", flush=True)
    for sites in (4, 9):
        public, secret = (subtracted(model, *private, sites, fresh) for fresh in (False, True))
        print(
            f"a request repeated without one of {sites} sites: cosine to its update "
            f"{public:.2f} with public seeds, {secret:.2f} with secret ones"
        )


def subtracted(model, images, labels, sites, fresh, trials=10):
    """How close two sums' difference is to the missing update. `fresh` shuffles the rows anew."""
    cosines = []
    for _ in range(trials):
        own = torch.randperm(len(images))[: sites * 10 * BATCH].view(sites, -1)
        again = own[1:, torch.randperm(own.shape[1])] if fresh else own[1:]
        first, second = (
            [update(model, images[r], labels[r]) for r in each] for each in (own, again)
        )
        cosines.append(float(cosine(sum(first) - sum(second), first[0])))
    return np.mean(cosines)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", help="where to save the rebuilt images")
    parser.add_argument("--images", type=int, default=16)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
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
    views = whitened_views(model, known, maps)
    if "sketch" in options.only:
        of_sketches(model, known, private, maps, views, options)
    if "jury" in options.only:
        leak_jury.report(model, known, private, maps[0], views[1].whitener, options.trials)
    if "sums" in options.only:
        of_sums(model, private, views[0], options.trials)


if __name__ == "__main__":
    main()
