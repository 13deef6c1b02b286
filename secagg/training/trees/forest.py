"""Trees as arrays, and where a row ends up in them.

Every tree is a full binary one, in which node i has the children 2i + 1 and 2i + 2. A node that is
not split sends all rows to the left. There is one tree for each output in each round.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from secagg.tensors.layout import Array, Tensors


@dataclass(frozen=True)
class Forest:
    """The finished trees, and those that still grow. An array's first axes are tree and output."""

    feature: Array  # that each node looks at
    right: Array  # a bit for each of that feature's bins: whether its rows go right
    value: Array  # that each leaf adds to the output
    rows: Array  # in each leaf, when it was made
    gain: Array  # by which each node's split lowered the loss
    growing_feature: Array  # growing tree k has k levels of splits
    growing_right: Array

    @classmethod
    def empty(cls, depth: int, outputs: int, bins: int, trees: int = 0) -> Self:
        """Return one with no split at all. `bins` is the most that a feature has."""
        nodes, width = 2**depth - 1, (bins + 7) // 8
        return cls(
            feature=np.zeros((trees, outputs, nodes), np.int32),
            right=np.zeros((trees, outputs, nodes, width), np.uint8),
            value=np.zeros((trees, outputs, nodes + 1)),
            rows=np.zeros((trees, outputs, nodes + 1), np.int64),
            gain=np.zeros((trees, outputs, nodes), np.float32),
            growing_feature=np.zeros((depth, outputs, nodes), np.int32),
            growing_right=np.zeros((depth, outputs, nodes, width), np.uint8),
        )

    @classmethod
    def of(cls, model: Tensors) -> Self:
        return cls(**{field.name: model[field.name] for field in fields(cls)})

    def __len__(self) -> int:
        return len(self.value)

    @property
    def depth(self) -> int:
        return len(self.growing_feature)

    @property
    def outputs(self) -> int:
        return int(self.value.shape[1])

    def is_like(self, other: "Forest", features: int) -> bool:
        """Return whether it differs from `other` only in its number of trees and their splits."""
        for name, wanted in vars(other).items():
            own, first = getattr(self, name), wanted if name.startswith("growing") else self.value
            if (own.dtype, own.shape) != (wanted.dtype, (*first.shape[:1], *wanted.shape[1:])):
                return False
        looked_at = np.concatenate([self.feature, self.growing_feature])
        return bool(
            np.isfinite(self.value).all() and 0 <= looked_at.min() <= looked_at.max() < features
        )

    def begins_with(self, other: "Forest") -> bool:
        return all(
            np.array_equal(getattr(self, name)[: len(other)], getattr(other, name))
            for name in ("feature", "right", "value")
        )

    def add_outputs(self, total: Array, binned: Array, first: int = 0) -> Array:
        """Add the trees from `first` on to `total`, which has a row for each output."""
        for tree in range(first, len(self)):
            leaves = descend(self.feature[tree], self.right[tree], binned, self.depth)
            total += np.take_along_axis(self.value[tree], leaves, axis=1)
        return total

    def importance(self, features: int) -> Array:
        """Return each feature's share of all that the splits gained."""
        gains = np.bincount(self.feature.reshape(-1), self.gain.reshape(-1), features)
        return np.asarray(gains / (gains.sum() or 1))


def descend(feature: Array, right: Array, binned: Array, levels: int) -> Array:
    """Return for each output's tree and each row the place on that level at which it arrives."""
    (outputs, nodes), rows = feature.shape, binned.shape[1]
    goes_right, cells, each_row = unpacked(right), binned.reshape(-1), np.arange(rows)
    starts, width = feature.reshape(-1).astype(np.intp) * rows, goes_right.shape[-1]
    place = np.zeros((outputs, rows), np.intp)
    for level in range(levels):
        node = place + (np.arange(outputs)[:, None] * nodes + 2**level - 1)
        place = 2 * place + goes_right.take(node * width + cells.take(starts.take(node) + each_row))
    return place


def unpacked(right: Array) -> Array:
    return np.unpackbits(right, axis=-1)
