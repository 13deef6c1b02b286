"""What a jury hides, and what it does not. Run it through leak.py.

The attacker is the coordinator with one colluding juror, on a jury of five, where that is the most
that the shares withstand. It knows the map, the colluder's own sketch and the trend.
"""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from leak_model import BATCH, Map, gradient, update
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

from secagg.crypto import field
from secagg.crypto.shared_vectors import Sharing, blinded_products, decode
from secagg.tensors import sketch

DEGREE, ROUNDS = 1, 20
VALUE_BITS = 28  # of a sketch's number, with its sign, when five sites share the range
COUNTS = np.bincount(sketch.COUNTED)


@dataclass(frozen=True)
class Hearing:
    """What the attacker gets of the first dealer's sketch."""

    products: list  # with each dealer's sketch, its own first, and last with the trend
    shares: list  # of each juror

    def from_shares(self, jurors):
        """Return what the first jurors' shares interpolate to."""
        rows = dict(enumerate(self.shares[:jurors]))
        return np.array(decode(rows, jurors - 1, jurors).values, float)


def hear(sketches, trend):
    """Deal the sketches and multiply them on shares, with the product's own arithmetic."""
    sharing, jurors = Sharing(DEGREE, sketch.SIZE, len(sketches) + 1), 2 * DEGREE + 1
    dealt = [sharing.shares(sharing.polynomials(whole(each)), jurors) for each in sketches]
    held = [sharing.parts(own) for own in np.stack(dealt, axis=1)]
    public = field.from_ints(whole(trend), sketch.SIZE)[sketch.COUNTED]
    answers = {
        juror: blinded_products(juror, values[:, sketch.COUNTED], public, blinds)
        for juror, (values, blinds) in enumerate(held)
    }
    products = decode(answers, 2 * DEGREE, jurors).values[: len(sketches) + 1]
    return Hearing(products, [values[0] for values, _ in held])


def whole(values):
    return [round(value) for value in values.tolist()]


def fixed(values):
    """Scale a sketch to fill its bits."""
    values = np.asarray(values, float)
    return np.rint(values * 2.0 ** (VALUE_BITS - 1) / np.linalg.norm(values))


def projected(vectors, products, whitener):
    """Return the shortest whitened sketch that has these products with the known vectors."""
    equations = np.linalg.solve(whitener, (np.stack(vectors) * COUNTS).T).T
    return np.linalg.lstsq(equations, np.array(products, float))[0]


def similarity(first, second):
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


class Attacker:
    """Tests whether a site trained on a record."""

    def __init__(self, known, known_map, whitener):
        self.known, self.map, self.whitener = known, known_map, whitener.double().numpy()

    def sketch_of(self, model, images, labels):
        return self.map(update(model, images, labels)).double().numpy()

    def own_sketch(self, model, records):
        rows = torch.randperm(len(self.known[0]))[:records]
        return fixed(self.sketch_of(model, *(part[rows] for part in self.known)))

    def probe(self, model, image, label):
        guess = self.map(-gradient(model, image[None], label[None])).double().numpy()
        return (white := self.whitener @ guess) / np.linalg.norm(white)


def membership(attacker, model, private, records, trials):
    """Return the AUC of each attack on one round."""
    images, labels = private
    own = [attacker.own_sketch(model, records) for _ in range(50)]
    trend, scores = attacker.own_sketch(model, 10 * BATCH), []
    for trial in range(trials):
        rows, colluder = torch.randperm(len(images))[: records + 1], own[trial % len(own)]
        victim = fixed(real := attacker.sketch_of(model, images[rows[:-1]], labels[rows[:-1]]))
        heard = hear([victim, colluder], trend)
        scale = np.linalg.norm(victim) / np.linalg.norm(real)  # which is public
        length = math.sqrt(heard.products[0] / sketch.REPETITIONS) / scale
        seen = [projected([colluder, trend], heard.products[1:], attacker.whitener)]
        seen += [attacker.whitener @ heard.from_shares(count) for count in (DEGREE, DEGREE + 1)]
        for row in (rows[trial % records], rows[-1]):
            probe = attacker.probe(model, images[row], labels[row])
            test = attacker.whitener @ probe / COUNTS  # as the trend, it asks about this record
            aimed = hear([victim], fixed(test)).products[-1] * np.linalg.norm(test)
            alone = sketch.length(attacker.sketch_of(model, images[row][None], labels[row][None]))
            scores.append([-abs(length - alone), *(similarity(v, probe) for v in seen), aimed])
    return [roc_auc_score([1, 0] * trials, column) for column in np.array(scores).T]


def over_rounds(attacker, model, private, trials):
    """Return the AUC after ROUNDS of training on the same records: honest, and with crafted trends.

    The products are computed in the clear here, which gives the same numbers sooner.
    """
    images, labels = private
    chosen = [torch.randperm(len(images))[: BATCH + 1] for _ in range(trials)]
    scores = np.zeros((trials, 2, 2))
    for _ in range(ROUNDS):
        own = [attacker.own_sketch(model, BATCH) for _ in range(10)]
        trend = attacker.own_sketch(model, 10 * BATCH)
        for trial, rows in enumerate(chosen):
            victim = fixed(attacker.sketch_of(model, images[rows[:-1]], labels[rows[:-1]]))
            vectors = [own[trial % len(own)], trend]
            seen = projected(vectors, np.stack(vectors) * COUNTS @ victim, attacker.whitener)
            for side, row in enumerate((rows[0], rows[-1])):
                probe = attacker.probe(model, images[row], labels[row])
                aimed = attacker.whitener @ victim @ probe
                scores[trial, side] += similarity(seen, probe), aimed
        rows = torch.randperm(len(attacker.known[0]))[: 5 * BATCH]
        model = model + update(model, *(part[rows] for part in attacker.known))
    return [roc_auc_score([1, 0] * trials, column) for column in scores.reshape(-1, 2).T]


def small_updates(rng):
    """Return five sites' updates to a logistic regression of 62 parameters, on a real table."""
    features, labels = load_breast_cancer(return_X_y=True)
    features = np.c_[(features - features.mean(0)) / features.std(0), np.ones(len(labels))]
    odds = np.exp(features @ rng.normal(0, 0.2, (31, 2)))
    errors = np.eye(2)[labels] - odds / odds.sum(1, keepdims=True)
    sites = np.array_split(rng.permutation(len(labels)), 5)
    return [fixed((features[rows].T @ errors[rows]).flatten()) // 4 for rows in sites]


def small_map():
    known_map = Map(62)
    return np.stack([known_map.column(index).numpy() for index in range(62)], axis=1).astype(float)


def rebuilding_errors(rng):
    """Return the error of each guess at site 0's update, as a share of the error of the mean.

    The mean of the four honest sites is opened anyway. Site 4 colludes.
    """
    updates, matrix = small_updates(rng), small_map()
    mean, trend = np.mean(updates[:4], axis=0), matrix @ small_updates(rng)[0]
    sketches = [matrix @ each for each in updates]
    heard = hear(sketches, trend)
    vectors = np.stack([sum(sketches[:4]), sketches[4], trend])
    products = np.array([sum(heard.products[:4]), *heard.products[4:]], float)
    equations = vectors * COUNTS @ matrix
    guesses = [mean + np.linalg.lstsq(equations, products - equations @ mean)[0]]
    for jurors in (DEGREE, DEGREE + 1):
        solved = np.linalg.lstsq(matrix, heard.from_shares(jurors))[0] - mean
        # The attacker is even told how far to follow this direction.
        guesses.append(mean + solved * (solved @ (updates[0] - mean)) / (solved @ solved))
    return [
        np.linalg.norm(each - updates[0]) / np.linalg.norm(mean - updates[0]) for each in guesses
    ]


def requests_to_read(victim, bits):
    """Return how many repeated requests read the whole update, with a crafted colluder and trend.

    A vector of powers of two packs several numbers of a sketch into one inner product. A trend's
    numbers have 64 bits, and a colluder's all 127.
    """
    read, requests = [], 0
    while len(read) < len(victim):
        matrix, wanted, vectors = small_map(), iter(range(len(read), len(victim))), []
        packed = []
        for room in (126 // bits, 62 // bits + 1):
            places = [np.abs(matrix[:, i]).argmax() for i in islice(wanted, room)]
            vectors.append(np.zeros(sketch.SIZE, object))
            vectors[-1][places] = [2 ** (bits * k) for k in range(len(places))]
            packed.append(places)
        products = hear([matrix @ victim, vectors[0]], vectors[1]).products[1:]
        for product, places in zip(products, packed, strict=True):
            for place in places:
                product, digit = divmod(product + 2 ** (bits - 1), 2**bits)
                read.append((digit - 2 ** (bits - 1)) * matrix[place, len(read)])
        requests += 1
    np.testing.assert_array_equal(read, victim)
    return requests


def report_crafted(victim):
    # A colluder's announced size can coarsen the scale until sites refuse, at 64 steps a value.
    coarse = np.rint(victim * 64 / np.sqrt(np.mean(victim**2)))
    print(
        f"a crafted colluder and trend read all 62 in {requests_to_read(victim, VALUE_BITS)} "
        f"requests, or in {requests_to_read(coarse, 10)} at the coarsest scale"
    )


def report(model, known, private, known_map, whitener, trials):
    attacker, rng = Attacker(known, known_map, whitener), np.random.default_rng(0)
    products, few, more = np.mean([rebuilding_errors(rng) for _ in range(50)], axis=0)
    print(
        f"62 parameters, error as a share of the mean's: {products:.2f} from inner products, "
        f"{few:.2f} from c jurors' shares, {more:.2f} from c + 1"
    )
    report_crafted(small_updates(rng)[0])
    views = ["length", "inner products", "c jurors", "c + 1 jurors", "crafted trend"]
    print(" " * 34 + "".join(f"{view:>16}" for view in views))
    for records in (1, 32, 320):
        found = membership(attacker, model, private, records, trials)
        title = f"membership AUC among {records} records"
        print(f"{title:34}" + "".join(f"{value:16.2f}" for value in found), flush=True)
    honest, crafted = over_rounds(attacker, model, private, trials // 2)
    print(f"among 32, after {ROUNDS} rounds: {honest:.2f}, or {crafted:.2f} with crafted trends")
