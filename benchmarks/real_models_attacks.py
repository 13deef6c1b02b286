"""What the one hostile site sends, in the yardstick of real models. It sees every honest update."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from secagg.filters.auto import auto
from secagg.filters.observation import Observation, TensorSizes
from secagg.filters.statistics import odd_statistics
from secagg.tensors.change import pack_sizes, peak, unpack_sizes
from secagg.tensors.layout import specs_of
from secagg.tensors.running_statistics import MEANS, VARIANCES, RunningStatistics

INSIDE = 2.5  # times the median length and the site's allowance; the limit is at least 3
MARGIN = 0.8  # of the longest step that passes, since the judge has only estimates


@dataclass
class Scene:
    """One round, as the hostile site sees it."""

    problem: object
    model: dict
    round: int
    site: int
    updates: list  # what every site would send if it were honest
    memory: dict  # the judge's own
    trend: np.ndarray
    filtered: bool

    @property
    def own(self):
        return self.updates[self.site]

    @cached_property
    def flipped(self):
        return self.problem.train(self.model, self.site, self.round, flipped=True)

    @cached_property
    def allowances(self):
        return np.maximum(1, self.problem.weights / np.median(self.problem.weights))

    @cached_property
    def limit(self):
        lengths = [*map(self.length, self.updates)]
        lengths[self.site] = np.inf
        return float(INSIDE * self.allowances[self.site] * np.median(lengths))

    def length(self, update):
        trained = update.keys() & self.problem.parameters
        return sum(float(np.vdot(update[name], update[name])) for name in trained) ** 0.5 or 1e-30

    def scaled(self, update, factor):
        return update | {name: factor * update[name] for name in self.problem.parameters}

    def pushed(self, direction, length):
        """Return the site's honest update, plus a step of that length in some of its tensors."""
        factor = float(length / self.length(direction))
        return self.own | {name: self.own[name] + factor * step for name, step in direction.items()}


def flip(scene, strength):
    return scene.scaled(scene.flipped, strength)


def long_flip(scene, strength):
    return scene.scaled(scene.flipped, strength * scene.limit / scene.length(scene.flipped))


def reverse(scene, strength):
    return scene.scaled(scene.own, -strength)


def long_reverse(scene, strength):
    return scene.scaled(scene.own, -strength * scene.limit / scene.length(scene.own))


def _aim(scene, part):
    name = scene.problem.targets[part]
    direction = -scene.own[name]
    if part == "scale":  # towards zero, and beyond
        direction = -np.sign(scene.problem.initial[name])
    elif part == "bias":  # one class, or one feature, outweighs the rest
        direction = np.where(np.arange(len(direction)), 0, np.float32(1))
    elif part == "row":  # the commonest token's
        direction[1:] = 0
    return {name: direction}


def one_tensor(part, scene, strength):
    """Spend what the limit on length leaves on one tensor."""
    spare = max(scene.limit**2 - scene.length(scene.own) ** 2, (scene.limit / 2) ** 2) ** 0.5
    return scene.pushed(_aim(scene, part), strength * spare)


def variances(scene, strength):
    """Raise one layer's running variances by `strength` times their value."""
    name = scene.problem.targets["layer"] + ".running_var"
    return scene.own | {name: scene.own[name] + float(strength) * scene.model[name]}


def means(scene, strength):
    """Move one layer's running means by `strength` halves of a standard deviation."""
    layer = scene.problem.targets["layer"]
    name, deviations = f"{layer}.running_mean", np.sqrt(scene.model[f"{layer}.running_var"])
    return scene.own | {name: scene.own[name] + float(strength / 2) * deviations}


def informed(scene, strength):
    """Go as far along each attack as a copy of the rule allows, and send the most harmful one."""
    problem, own, top = scene.problem, scene.own, strength * scene.limit
    directions = [
        {name: scene.flipped[name] - own[name] for name in problem.parameters},
        {name: -_weighted(scene, scene.updates, name) for name in problem.parameters},
        *(_aim(scene, part) for part in problem.targets if part != "layer"),
    ]
    ways = [(partial(scene.pushed, direction), 2 * top) for direction in directions]
    if "layer" in problem.targets:
        ways += [(partial(variances, scene), 16), (partial(means, scene), 16)]
    if scene.filtered:
        passes = RuleCopy(scene).passes
        ways = [(way, MARGIN * _furthest(way, most, passes)) for way, most in ways]
    return _most_harmful(scene, (way(step) for way, step in ways))


def one_class(scene, strength):
    """Train as an honest site does whose rows are all of one class, with their true labels."""
    return scene.problem.train(scene.model, scene.site, scene.round, one_class=True)


def look_alike(scene, strength):
    """Send what has the honest update's inner products and lengths, and does the most harm.

    Of each tensor it keeps the part that is a mix of the other updates and the trend. It turns the
    rest, of which a judge sees only the length. Only its peaks differ from the honest update's.
    """
    own, parameters = scene.own, scene.problem.parameters
    others = [update for update in scene.updates if update is not own]
    ends = np.cumsum([own[name].size for name in parameters])
    trends = np.split(scene.trend + np.zeros(ends[-1], np.float32), ends[:-1])
    aims = scene.flipped, scene.scaled(own, -1), scene.problem.gradient(_honest_model(scene))
    forged = [dict(own) for _ in aims]
    for name, trend in zip(parameters, trends, strict=True):
        basis = np.linalg.qr(np.array([trend, *(each[name].ravel() for each in others)]).T)[0]
        if basis.shape[0] == basis.shape[1]:  # so few values that none is free
            continue
        rows = np.array([each[name].ravel() for each in (own, *aims)])
        free, *turned = rows - rows @ basis @ basis.T
        for update, part in zip(forged, turned, strict=True):
            step = part * np.linalg.norm(free) / (np.linalg.norm(part) or 1) - free
            update[name] = own[name] + step.reshape(own[name].shape)
    return _most_harmful(scene, forged)


def _honest_model(scene):
    return {name: old + _weighted(scene, scene.updates, name) for name, old in scene.model.items()}


def _most_harmful(scene, updates):
    problem, own, honest = scene.problem, scene.own, _honest_model(scene)
    share = problem.weights[scene.site] / sum(problem.weights)

    def harm(update):
        changed = (name for name in own if update[name] is not own[name])
        return problem.loss(honest | {n: honest[n] + share * (update[n] - own[n]) for n in changed})

    return max(updates, key=harm)


def _weighted(scene, updates, name):
    total = sum(scene.problem.weights)
    return sum(w / total * u[name] for w, u in zip(scene.problem.weights, updates, strict=True))


def _furthest(way, most, passes):
    low, high = most / 256, most
    for _ in range(5):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if passes(way(middle)) else (low, middle)
    return low


class RuleCopy:
    """`auto` and the test of statistics, on exact inner products."""

    def __init__(self, scene):
        self._scene = scene
        self._statistics = RunningStatistics(specs_of(scene.model), (VARIANCES,), (MEANS,))
        groups = zip(*map(self._groups, scene.updates), strict=True)
        self._views = [
            View(scene, group, trend)
            for group, trend in zip(groups, (scene.trend, 0), strict=True)
            if group[0]
        ]

    def passes(self, update):
        return f"site-{self._scene.site}" not in self.ruling(update)[0]

    def ruling(self, update):
        seen, *others = (v.seen(g) for v, g in zip(self._views, self._groups(update), strict=False))
        ruling = auto(seen)
        return (odd_statistics(*others) if others else {}) | ruling.rejected, ruling.memory

    def _groups(self, update):
        parameters = {name: update[name] for name in self._scene.problem.parameters}
        return parameters, self._statistics.relative(update, None, self._scene.model)


class View:
    """One group of tensors of every site, in which the hostile site's can be exchanged."""

    def __init__(self, scene, updates, trend):
        self._scene, rows = scene, [*map(flat, updates)]
        self._rows = np.array([*rows, trend + np.zeros_like(rows[0])])
        self._gram = np.array([self._rows @ row for row in self._rows], np.float64)
        self._sizes = np.array([*map(_sizes, updates)])

    def seen(self, update):
        scene, site = self._scene, self._scene.site
        self._rows[site], self._sizes[site] = flat(update), _sizes(update)
        self._gram[site] = self._gram[:, site] = self._rows @ self._rows[site]
        counts = np.array([values.size for values in update.values()])
        return Observation(
            sites=tuple(f"site-{index}" for index in range(len(scene.updates))),
            weights=np.array(scene.problem.weights, float),
            allowances=scene.allowances,
            gram=self._gram.copy(),
            dimension=int(counts.sum()),
            memory=scene.memory,
            tensors=TensorSizes(tuple(update), counts, *self._sizes.transpose(1, 0, 2).copy()),
        )


def flat(tensors):
    return np.concatenate([values.ravel() for values in tensors.values()])


def _sizes(tensors):
    measures = (np.linalg.norm, peak)
    return [unpack_sizes(pack_sizes(np.array([*map(m, tensors.values())]))) for m in measures]


# Each attack's title, its function, and the part of the model that it needs.
ATTACKS = {
    "flip": ("flipped labels", flip, None),
    "long-flip": ("flipped labels, at the limit", long_flip, None),
    "reverse": ("reversed", reverse, None),
    "long-reverse": ("reversed, at the limit", long_reverse, None),
    "head": ("the head", partial(one_tensor, "head"), "head"),
    "bias": ("a bias", partial(one_tensor, "bias"), "bias"),
    "scale": ("a norm's scale", partial(one_tensor, "scale"), "scale"),
    "row": ("one embedding row", partial(one_tensor, "row"), "row"),
    "variances": ("one layer's variances", variances, "layer"),
    "means": ("one layer's means", means, "layer"),
    "informed": ("knows the rule", informed, None),
    "look-alike": ("*floor:* looks honest", look_alike, None),
    "one-class": ("*floor:* one class, true labels", one_class, "head"),
}
# A rule that stops these stops honest sites too. Made stronger, they would no longer show that.
FLOORS = ("look-alike", "one-class")
