"""Updates put before a rule, round after round, with no protocol around them."""

import numpy as np

from secagg.filters.observation import Observation
from secagg.tensors import sketch


def observe(updates, *, trend=None, weights=None, memory=None, sketch_seed=None):
    """Inner products are exact, unless there is a seed for a sketch."""
    updates = np.asarray(updates, np.float64)
    count, dimension = updates.shape
    rows = np.vstack([updates, np.zeros(dimension) if trend is None else trend])
    weights = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    return Observation(
        sites=tuple(map(str, range(count))),
        weights=weights,
        allowances=np.maximum(1, weights / np.median(weights)),
        gram=rows @ rows.T if sketch_seed is None else _sketched_gram(rows, sketch_seed),
        dimension=dimension,
        memory=memory or {},
    )


def play(rule, rounds, weights=None):
    """Each round's rejections on real sketches, by the site's index."""
    memory, trend, verdicts = {}, None, []
    for number, updates in enumerate(rounds):
        seen = observe(updates, trend=trend, weights=weights, memory=memory, sketch_seed=number)
        ruling = rule(seen)
        kept = [site not in ruling.rejected for site in seen.sites]
        mean = np.average(updates, axis=0, weights=seen.weights * kept)
        memory, trend = ruling.memory, 0.2 * mean + (0 if trend is None else 0.8 * trend)
        verdicts.append({int(site): why for site, why in ruling.rejected.items()})
    return verdicts


def _sketched_gram(rows, seed):
    scale = 2**20 / (np.abs(rows).max() or 1)
    words = np.rint(rows * scale).astype(np.int32)
    sketches = [sketch.sketch(seed.to_bytes(32), sketch.chunks_of(row)) for row in words]
    return sketch.inner_products(np.array(sketches) / scale)
