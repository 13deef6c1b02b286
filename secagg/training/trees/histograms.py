"""What a site adds to a round of trees, in the form in which it is summed and judged.

For each node that may be split, and each bin of each feature, there are three sums over the rows:
of the loss's gradient, of its hessian, and of ones. They are sent as what a split would have on its
left, which is what decides it, and is far less noisy than a single bin.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from secagg.data.census import Bins
from secagg.filters.histograms import COUNTS, GRADIENTS, HESSIANS
from secagg.tensors.layout import Array, Tensors
from secagg.training.trees.forest import Forest, descend

_OF_A_TOTAL = 0.25  # a node's whole gradient says more of a site's mix of classes than of poison


@dataclass(frozen=True)
class Sums:
    """Arrays of one shape, whose first axes are output and node."""

    gradient: Array
    hessian: Array
    rows: Array


class Histograms:
    """The layout of the sums. On the last axis a node's total is first, and then each feature's.

    The bin for no value is left out, since the total gives it. Nodes are numbered as in one tree,
    but level k is that of the growing tree with k levels.
    """

    def __init__(self, bins: Sequence[Bins], numbers: int, depth: int, outputs: int) -> None:
        self._numbers, self._depth, self._outputs = numbers, depth, outputs
        self.sizes = [len(own.shares) for own in bins]
        ends = np.cumsum([1, *(size - 1 for size in self.sizes)]).tolist()
        self._places = [slice(start, stop) for start, stop in pairwise(ends)]
        self.shape = outputs, 2**depth - 1, ends[-1]
        # Less the part that a node's total explains, sites with unlike classes point the same way.
        self._usual, self._weights = np.zeros(ends[-1]), np.full(ends[-1], _OF_A_TOTAL)
        for feature, (own, place) in enumerate(zip(bins, self._places, strict=True)):
            shares = self._usual[place] = self._to_left(feature, np.array(own.shares)).clip(max=1)
            self._weights[place] = (shares @ (1 - shares) + 0.25) ** -0.5  # so features count alike

    def blank(self, *, classes: bool) -> Tensors:
        """With a number to predict, every hessian is 1."""
        names = (GRADIENTS, COUNTS, HESSIANS) if classes else (GRADIENTS, COUNTS)
        return {name: np.zeros(self.shape) for name in names}

    def of_site(
        self, forest: Forest, binned: Array, gradient: Array, hessian: Array | None
    ) -> Tensors:
        """Return the sums, divided by the number of rows. `gradient` has a row for each output."""
        outputs, nodes, _ = self.shape
        node = np.stack(
            [
                descend(forest.growing_feature[k], forest.growing_right[k], binned, k) + 2**k - 1
                for k in range(self._depth)
            ]
        )
        node += np.arange(outputs)[:, None] * nodes
        terms = {GRADIENTS: gradient, COUNTS: None} | (
            {} if hessian is None else {HESSIANS: hessian}
        )
        weights = {
            name: None if each is None else np.broadcast_to(each, node.shape).reshape(-1)
            for name, each in terms.items()
        }
        sums = {name: np.empty(self.shape) for name in terms}
        for feature, (size, place) in enumerate(zip(self.sizes, self._places, strict=True)):
            cells = (node * size + binned[feature]).reshape(-1)
            for name, own in weights.items():
                found = np.bincount(cells, own, outputs * nodes * size).reshape(
                    outputs, nodes, size
                )
                sums[name][..., place] = self._to_left(feature, found)
                if not feature:
                    sums[name][..., 0] = found.sum(axis=-1)
        sums[GRADIENTS] -= sums[GRADIENTS][..., :1] * self._usual
        sums[GRADIENTS] *= self._weights
        for each in sums.values():
            each /= binned.shape[1]
        return sums

    def opened(self, total: Tensors) -> list[Sums]:
        """Return each feature's sums by bin, held to what some rows could have given."""
        gradients = total[GRADIENTS] / self._weights
        gradients += gradients[..., :1] * self._usual
        counts, found = np.rint(total[COUNTS]), []
        for feature in range(len(self.sizes)):
            rows = self._by_bin(feature, counts).clip(0)
            gradient = self._by_bin(feature, gradients)
            if HESSIANS in total:
                hessian = self._by_bin(feature, total[HESSIANS]).clip(0, rows / 4)
                found.append(Sums(gradient.clip(-rows, rows), hessian, rows))
            else:
                found.append(Sums(gradient * (rows > 0), rows, rows))
        return found

    def _to_left(self, feature: int, by_bin: Array) -> Array:
        """Categories have no order, so each stands alone."""
        return by_bin[..., 1:].cumsum(axis=-1) if feature < self._numbers else by_bin[..., 1:]

    def _by_bin(self, feature: int, sums: Array) -> Array:
        own = sums[..., self._places[feature]]
        own = np.diff(own, axis=-1, prepend=0) if feature < self._numbers else own
        return np.concatenate([sums[..., :1] - own.sum(axis=-1, keepdims=True), own], axis=-1)
