"""The config's keys for data, and what a plan and a model say of a table's columns."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from secagg.protocol.policy import Reading
from secagg.validation import StrictModel

SITE = "{site}"  # in a path, it stands for the site's number
_OF_A_TABLE = (
    "label",
    "by",
    "group",
    "drop",
    "predict",
    "classes",
    "columns",
    "scaling",
    "indicators",
)

Columns = dict[str, Literal["number"] | list[str]]  # each feature: a number, or its categories


class Data(StrictModel):
    """The config's [data]: which examples there are, and how sites share them."""

    name: Literal["digits", "fashion-mnist", "table"] = "digits"
    path: str | None = None
    split: Literal["iid", "dirichlet", "column", "own"] = "iid"
    alpha: Annotated[float, Field(gt=0)] = 0.5
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.2
    label: str | None = None
    by: str | None = None  # the column that says which site has a row
    group: str | None = None
    drop: list[str] = []
    predict: Literal["class", "number"] | None = None
    classes: list[str] | None = None
    columns: Columns = {}
    scaling: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]] = {}
    # The number columns for which a network is also told whether the cell was empty.
    indicators: list[str] | None = Field(None, exclude_if=lambda names: names is None)
    reading: Reading = Reading()

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if self.name != "table" and (keys := [k for k in _OF_A_TABLE if getattr(self, k)]):
            raise ValueError(f'{keys[0]} is for a table: set data.name = "table"')
        if (self.split == "column") != (self.by is not None):
            raise ValueError('split = "column" and by, the column that names the site, go together')
        if SITE in (self.path or "") and self.split != "own":
            raise ValueError(f'a path with {SITE} gives each site a file: set data.split = "own"')
        return self

    def path_at(self, site: int) -> str | None:
        return self.path.replace(SITE, str(site)) if self.path else None


class Schema(StrictModel):
    """Features are in this order whatever a file's is. With two classes, the second is positive."""

    columns: Columns
    label: str
    classes: list[str] | None  # None if the label is a number
    indicators: list[str] = Field([], exclude=True)

    @property
    def numbers(self) -> list[str]:
        return [name for name, kind in self.columns.items() if kind == "number"]

    @property
    def categories(self) -> dict[str, list[str]]:
        return {name: kind for name, kind in self.columns.items() if kind != "number"}

    @property
    def indicator_places(self) -> list[int]:
        """Their places among the number columns."""
        wanted = set(self.indicators)
        return [place for place, name in enumerate(self.numbers) if name in wanted]


def schema_of(data: Data) -> Schema:
    """Return the columns, the label and the classes that the config's [data] declares."""
    label, indicators = data.label or "", data.indicators or []
    return Schema(columns=data.columns, label=label, classes=data.classes, indicators=indicators)
