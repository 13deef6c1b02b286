"""The census: what is summed over all sites before training, in a few passes.

For a network that is means, variances and class counts. The second pass sums distances from the
first one's mean, so a large mean costs no precision. `quantiles` has the census of trees.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from secagg.protocol.wire import is_unset
from secagg.tensors.layout import Array, Tensors

MEANS, VARIANCES = "means", "variances"
MOST_PARTS = 1000

_CONSTANT = 1e-10  # a spread below this share of the mean is the sums' rounding

# A range of values, and about how many parts it is cut into.
Span = tuple[FiniteFloat, FiniteFloat, Annotated[int, Field(ge=1, le=MOST_PARTS)]]


class Bins(BaseModel):
    """How a column's rows are spread. Bin 0 is for no value, and the rest are in order."""

    cuts: list[FiniteFloat] = []  # the largest number in each bin but the last
    shares: list[Annotated[float, Field(ge=0, le=1)]] = []  # of the rows, in each bin


class Statistics(BaseModel):
    """Statistics describe all sites' training data, as far as the census has come."""

    passes: int = 0
    mean: list[float] = []
    scale: list[float] = []  # the standard deviation, or 1 where there is none
    class_counts: list[float] = []
    # The rest is from a census of quantiles.
    rows: int | None = Field(None, exclude_if=is_unset)
    spans: list[list[Span]] = Field([], exclude_if=is_unset)  # for each series, in the next pass
    bins: list[Bins] = Field([], exclude_if=is_unset)  # for each column
    quantiles: list[list[FiniteFloat]] = Field([], exclude_if=is_unset)  # for each series


class Census(ABC):
    """A census says which sums are needed before training, and works out what they show."""

    @property
    @abstractmethod
    def passes(self) -> tuple[str, ...]:
        """The names of the sums that may be needed, in order."""

    @abstractmethod
    def blank(self, what: str, known: Statistics) -> Tensors:
        """Return the part of a site with no rows, which shows the tensors to expect."""

    @abstractmethod
    def after(self, what: str, total: Tensors, known: Statistics) -> Statistics:
        """Return the statistics, updated with all sites' `total` for the pass `what`."""

    def fault(self, what: str, total: Tensors, known: Statistics, most_rows: float) -> str | None:
        """Return why honest sites cannot have given this sum, if that shows."""
        return None

    def next_pass(self, known: Statistics) -> str | None:
        return next(iter(self.passes[known.passes :]), None)


@dataclass(frozen=True)
class Moments(Census):
    """The census that a network needs."""

    numbers: int  # columns to standardise
    classes: int  # to count, if class weights are wanted

    @property
    def passes(self) -> tuple[str, ...]:
        return (MEANS, VARIANCES) if self.numbers else (MEANS,)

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

    def blank(self, what: str, known: Statistics) -> Tensors:
        nothing = [np.zeros(0)] * self.numbers
        return self.part(what, nothing, np.zeros(self.classes), Statistics(mean=[0] * self.numbers))

    def after(self, what: str, total: Tensors, known: Statistics) -> Statistics:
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
