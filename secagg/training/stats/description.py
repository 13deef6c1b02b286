"""The result of `secagg stats`, as the run's model holds it. A hidden figure is None."""

from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from secagg.errors import ConfigError
from secagg.storage.model_file import read_model
from secagg.tensors.layout import Tensors

SHARES = (0.05, 0.25, 0.5, 0.75, 0.95)  # at which the quantiles are
TENSOR = "description"
_Count = Annotated[int, Field(ge=0)] | None


class Series(BaseModel):
    """A column over all rows, or over the rows of one class."""

    count: _Count  # of the rows that have a value
    missing: FiniteFloat | None = None  # the share that has none
    mean: FiniteFloat | None = None
    deviation: FiniteFloat | None = None
    quantiles: list[FiniteFloat] = []
    counts: list[_Count]  # in each category or bin


class Bin(BaseModel):
    """The values from `low` up to but not including `high`. None is for no end."""

    low: FiniteFloat | None
    high: FiniteFloat | None
    steps: Annotated[int, Field(ge=1)]  # its width, in narrowest bins


class Column(BaseModel):
    name: str
    categories: list[str] | None = None  # none for a number
    bins: list[Bin] = []
    series: list[Series]  # over all rows, and then for each class

    @model_validator(mode="after")
    def _has_each_count(self) -> Self:
        if {len(each.counts) for each in self.series} != {len(self.categories or self.bins)}:
            raise ValueError("its counts are not those of its bins")
        return self


class Description(BaseModel):
    """What all sites' rows are like, column by column."""

    format: Literal[1] = 1
    rows: int
    census_rows: int  # which the quantiles are of; they differ if a site was missing once
    min_count: int
    label: str
    classes: list[str]
    columns: list[Column]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(read_model(path)[0][TENSOR].tobytes())
        except (KeyError, ValidationError):
            raise ConfigError(f"{path} does not hold the result of `secagg stats`") from None

    def as_model(self) -> Tensors:
        return {TENSOR: np.frombuffer(self.model_dump_json().encode(), np.uint8)}
