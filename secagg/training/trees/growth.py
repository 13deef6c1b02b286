"""What the coordinator makes of a round's sums: one more level on each tree, and one finished."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from secagg.config.model import Trees
from secagg.tensors.layout import Array
from secagg.training.trees.forest import Forest
from secagg.training.trees.histograms import Sums

_LONGEST_STEP = 5.0  # in log-odds, before the learning rate
_RAREST = 1e-6


@dataclass(frozen=True)
class _Splits:
    """The best split of each node. `sides` has the gradient, hessian and rows, left and right."""

    gain: Array
    feature: Array
    right: Array  # by bin
    sides: Array


@dataclass(frozen=True)
class Growth:
    """The coordinator's part: it finds the splits and the leaves' values."""

    settings: Trees
    rate: float
    numbers: int  # the features after these are categories
    classes: int
    seed: int

    def grown(self, forest: Forest, sums: Sequence[Sums]) -> Forest:
        """Return the forest after the round whose sums, one for each feature, these are."""
        start = np.zeros(forest.outputs)
        if not len(forest):
            start, sums = self._from_the_mean(sums)
        splits = self._best(sums, self._offered(forest, len(sums)), 8 * forest.right.shape[-1])
        feature, right = forest.growing_feature.copy(), forest.growing_right.copy()
        for level in range(forest.depth):
            nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
            feature[level, :, nodes] = splits.feature[:, nodes]
            right[level, :, nodes] = np.packbits(splits.right[:, nodes], axis=-1)
        leaves = splits.sides[:, :, nodes].reshape(3, forest.outputs, -1)
        tree = self._finished(feature[-1].copy(), right[-1].copy(), leaves)
        tree["value"] += start[:, None]
        feature[-1], right[-1] = 0, 0
        return Forest(
            **{name: np.concatenate([getattr(forest, name), [own]]) for name, own in tree.items()},
            growing_feature=np.roll(feature, 1, axis=0),
            growing_right=np.roll(right, 1, axis=0),
        )

    def _from_the_mean(self, sums: Sequence[Sums]) -> tuple[Array, list[Sums]]:
        """Return the best constant output, and the sums as they would be from there.

        With no tree yet, all rows have one prediction, so the gradients give the labels' sums.
        """
        rows = np.maximum(sums[0].rows[:, 0].sum(axis=-1), 1)
        now = 1 / self.classes if self.classes else 0.0
        mean = now - sums[0].gradient[:, 0].sum(axis=-1) / rows
        if self.classes:
            mean = mean.clip(_RAREST, 1 - _RAREST)
            start, curve = (
                np.log(mean / (1 - mean) if self.classes == 2 else mean),
                mean * (1 - mean),
            )
        else:
            start, curve = mean, np.ones_like(mean)
        shift, curve = (mean - now)[:, None, None], curve[:, None, None]
        return start, [Sums(s.gradient + shift * s.rows, curve * s.rows, s.rows) for s in sums]

    def _offered(self, forest: Forest, features: int) -> Array:
        """Return which features each node may split on.

        Trees that grow together see nearly the same gradients, and would all make one split.
        """
        places = np.broadcast_to(np.arange(features), (*forest.feature.shape[1:], features))
        drawn = np.random.default_rng([self.seed, len(forest)]).permuted(places, axis=-1)
        return np.asarray(drawn < max(round(self.settings.column_share * features), 2))

    def _best(self, sums: Sequence[Sums], offered: Array, width: int) -> _Splits:
        by_bin = [np.stack([getattr(own, each.name) for each in fields(own)]) for own in sums]
        whole, shape = by_bin[0].sum(axis=-1), sums[0].rows.shape[:2]
        best = _Splits(
            np.zeros(shape),
            np.zeros(shape, np.int32),
            np.zeros((*shape, width), bool),
            np.stack([whole, np.zeros_like(whole)], axis=-1),
        )
        for feature, own in enumerate(by_bin):
            hosts = self._rehouse_rare(feature, own)
            for order in self._orders(feature, own):
                self._try(best, feature, own, order, hosts, offered[..., feature])
        return best

    def _rehouse_rare(self, feature: int, by_bin: Array) -> Array:
        """Move each category with too few rows to decide its side into the node's commonest.

        Among numbers, the rows with no value move to the median's bin. Return each bin's host.
        """
        rows, bins = by_bin[2], np.arange(by_bin.shape[-1])
        rare, host = rows < self.settings.min_rows, rows.argmax(axis=-1)
        if feature < self.numbers:
            up_to = rows[..., 1:].cumsum(axis=-1)
            rare, host = rare & (bins == 0), 1 + (2 * up_to >= up_to[..., -1:]).argmax(axis=-1)
        moved = (by_bin * rare).sum(axis=-1)
        by_bin[:, rare] = 0
        by_bin[:, bins == host[..., None]] += moved.reshape(3, -1)
        return np.where(rare, host[..., None], bins)

    def _orders(self, feature: int, by_bin: Array) -> list[Array]:
        """Return the orders of the bins in which a split may put the first ones on the left."""
        gradient, hessian, rows = by_bin
        if feature >= self.numbers:
            return [np.argsort(gradient / (hessian + self.settings.l2), axis=-1, kind="stable")]
        in_order = np.broadcast_to(np.arange(rows.shape[-1]), rows.shape)
        return [in_order, np.roll(in_order, -1, axis=-1)] if rows[..., 0].any() else [in_order]

    def _try(
        self, best: _Splits, feature: int, by_bin: Array, order: Array, hosts: Array, offered: Array
    ) -> None:
        left = np.take_along_axis(by_bin, order[None], axis=-1).cumsum(axis=-1)
        right = left[..., -1:] - left
        gains = self._worth(left) + self._worth(right) - self._worth(left[..., -1:])
        gains[np.minimum(left[2], right[2]) < self.settings.min_rows] = 0
        # Of bins that are empty here, half go to each side.
        tied = gains >= gains.max(axis=-1, keepdims=True)
        last = (tied.cumsum(axis=-1) > (tied.sum(axis=-1, keepdims=True) - 1) // 2).argmax(axis=-1)
        outputs, nodes = np.nonzero(offered & (gains.max(axis=-1) > best.gain))
        chosen = outputs, nodes, last[outputs, nodes]
        sides = np.stack([left[:, *chosen], right[:, *chosen]], axis=-1)
        goes_right = np.argsort(order[outputs, nodes], axis=-1) > chosen[2][:, None]
        goes_right = np.take_along_axis(goes_right, hosts[outputs, nodes], axis=-1)
        best.gain[outputs, nodes], best.feature[outputs, nodes] = gains[chosen], feature
        best.sides[:, outputs, nodes], best.right[outputs, nodes] = sides, False
        best.right[outputs, nodes, : goes_right.shape[-1]] = goes_right

    def _worth(self, sums: Array) -> Array:
        """Return twice what the best step would take off the loss of those rows."""
        return np.asarray(sums[0] ** 2 / (sums[1] + self.settings.l2))

    def _finished(self, feature: Array, right: Array, leaves: Array) -> dict[str, Array]:
        """Return a tree with its leaves' values, from this round's gradients.

        Its upper splits are from earlier rounds. One is undone if sites have since gone, and left
        too few rows on a side.
        """
        outputs = leaves.shape[1]
        gain = np.zeros(feature.shape, np.float32)
        cut = np.zeros((outputs, 1), bool)  # whether a node lies below a split that was undone
        for level in range(self.settings.depth):
            nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
            below = leaves.reshape(3, outputs, 2**level, -1)
            sides = below.reshape(3, outputs, 2**level, 2, -1).sum(axis=-1)
            is_split = right[:, nodes].any(axis=-1)
            cut |= is_split & (sides[2].min(axis=-1) < self.settings.min_rows)
            whole = sides.sum(axis=-1)
            below[:, cut] = 0
            below[:, cut, 0] = whole[:, cut]
            feature[:, nodes][cut], right[:, nodes][cut] = 0, 0
            gained = (self._worth(sides).sum(axis=-1) - self._worth(whole)).clip(0)
            gain[:, nodes] = np.where(is_split & ~cut, gained / 2, 0)
            cut = np.repeat(cut, 2, axis=1)
        step = -leaves[0] / (leaves[1] + self.settings.l2)
        step = step.clip(-_LONGEST_STEP, _LONGEST_STEP) if self.classes else step
        enough = leaves[2] >= self.settings.min_rows
        value, rows = self.rate * step * enough, (leaves[2] * enough).astype(np.int64)
        return {"feature": feature, "right": right, "value": value, "rows": rows, "gain": gain}
