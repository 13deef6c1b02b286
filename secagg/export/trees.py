"""Trees as one PyTorch module, which puts each value in its bin and walks all trees at once."""

from typing import Any

import numpy as np
import torch

from secagg.data.quantiles import LARGEST, narrowed
from secagg.export.whole_model import CATEGORIES, NUMBERS, OnATable, WholeModel, on_a_table
from secagg.tensors.layout import Tensors
from secagg.training.trees.forest import Forest, unpacked
from secagg.training.trees.trainer import TreeTrainer

_TRIAL_ROWS = 500


def whole_forest(trainer: TreeTrainer, model: Tensors) -> WholeModel:
    """Return the trees, to be tried on values at their cuts and just above, where errors show."""
    module, rng = _ForestOnATable(trainer, Forest.of(model)), np.random.default_rng(0)
    values = np.empty((_TRIAL_ROWS, len(module.schema.numbers)))
    for column, bins in zip(values.T, trainer.bins, strict=False):
        above = np.nextafter(narrowed(bins.cuts), np.float32(np.inf))
        column[:] = rng.choice([*bins.cuts, *above, 0.0, np.nan], _TRIAL_ROWS)
    return on_a_table(trainer, model, module, values)


class _ForestOnATable(OnATable):
    cuts: torch.Tensor
    feature: torch.Tensor
    right: torch.Tensor
    value: torch.Tensor
    trees: torch.Tensor

    def __init__(self, trainer: TreeTrainer, forest: Forest) -> None:
        super().__init__(trainer)
        right, numbers = unpacked(forest.right), trainer.bins[: len(self.schema.numbers)]
        cuts = np.full((len(numbers), trainer.settings.bins), np.inf, np.float32)
        for row, own in zip(cuts, numbers, strict=True):
            row[: len(own.cuts)] = narrowed(own.cuts)
        self._depth, self._width, self._rounds = forest.depth, right.shape[-1], len(forest)
        self._has_two_classes = trainer.classes == 2
        self.keep(
            cuts=cuts,
            feature=forest.feature.reshape(-1).astype(np.int64),
            right=right.reshape(-1),
            value=forest.value.reshape(-1),
            trees=np.arange(len(forest) * forest.outputs),
        )

    def outputs(self, inputs: Any) -> torch.Tensor:
        bins, leaves = self._bins(inputs), 2**self._depth
        place = bins[:, :1] * torch.zeros_like(self.trees)
        for level in range(self._depth):
            node = self.trees * (leaves - 1) + (2**level - 1) + place
            own = bins.gather(1, self.feature[node])
            place = 2 * place + self.right[node * self._width + own].long()
        values = self.value[self.trees * leaves + place]
        sums = values.reshape(-1, self._rounds, len(self.trees) // self._rounds).sum(dim=1)
        return torch.cat([torch.zeros_like(sums), sums], dim=1) if self._has_two_classes else sums

    def _bins(self, inputs: Any) -> torch.Tensor:
        parts = []
        if (values := inputs.get(NUMBERS)) is not None:
            below = (values.float().clamp(-LARGEST, LARGEST)[:, :, None] > self.cuts).sum(dim=2)
            parts.append(torch.where(values.isnan(), 0, below + 1))
        if (codes := inputs.get(CATEGORIES)) is not None:
            parts.append(torch.where((codes < 0) | (codes >= self.sizes), 0, codes + 1))
        return torch.cat(parts, dim=1)
