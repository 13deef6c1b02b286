"""The census: means, variances and class counts over all sites, from two secure sums.

The second pass sums distances from the first one's mean, so a large mean costs no precision.
"""

from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from secagg.tensors.layout import Array, Tensors

MEANS, VARIANCES = PASSES = ("means", "variances")

_CONSTANT = 1e-10  # a spread below this share of the mean is the sums' rounding


class Statistics(BaseModel):
    """Statistics describe all sites' training data, as far as the census has come."""

    passes: int = 0
    mean: list[float] = []
    scale: list[float] = []  # the standard deviation, or 1 where there is none
    class_counts: list[float] = []


@dataclass(frozen=True)
class Census:
    """A census says which statistics the sites sum before training, and works them out."""

    numbers: int  # columns to standardise
    classes: int  # to count, if class weights are wanted

    @property
    def passes(self) -> tuple[str, ...]:
        """The names of the sums that are needed, in order."""
        return PASSES if self.numbers else PASSES[:1]

    def part(self, what: str, columns: list[Array], classes: Array, known: Statistics) -> Tensors:
        """Return one site's part of the pass `what`, given what earlier passes have made `known`.

        `classes` holds each one's count. Each sum is a tensor of its own, and so is precise
        relative to itself.
        """
        counts, sums = [], {}
        for index, column in enumerate(columns):
            values = column[~np.isnan(column)]
            counts.append(len(values))
            if what == VARIANCES:
                values = values - known.mean[index]
                sums[f"squares {index}"] = np.asarray(np.square(values).sum())
            sums[f"sum {index}"] = np.asarray(values.sum())
        tensors = {"counts": np.array(counts, np.float64), **sums}
        if what == MEANS:
            tensors["classes"] = classes.astype(np.float64)
        return tensors

    def blank(self, what: str) -> Tensors:
        """Return the part of a site with no rows, which shows the tensors to expect."""
        nothing = [np.zeros(0)] * self.numbers
        return self.part(what, nothing, np.zeros(self.classes), Statistics(mean=[0] * self.numbers))

    def after(self, what: str, total: Tensors, known: Statistics) -> Statistics:
        """Return the statistics, updated with all sites' `total` for the pass `what`."""
        counts = np.maximum(np.rint(total["counts"]), 1)
        means = np.array([total[f"sum {index}"] for index in range(self.numbers)]) / counts
        if what == MEANS:
            classes = np.rint(total["classes"]).clip(0).tolist()
            found = {"passes": 1, "mean": means.tolist() or known.mean, "class_counts": classes}
            return known.model_copy(update=found)
        squares = np.array([total[f"squares {index}"] for index in range(self.numbers)])
        spread = np.sqrt((squares - counts * means**2).clip(0) / np.maximum(counts - 1, 1))
        means += known.mean
        scale = np.where(spread > _CONSTANT * np.abs(means), spread, 1.0)
        return known.model_copy(
            update={"passes": 2, "mean": means.tolist(), "scale": scale.tolist()}
        )
