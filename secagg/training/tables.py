"""The config's keys for data, and what a plan and a model say of a table's columns."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from secagg.protocol.policy import Reading

Columns = dict[str, Literal["number"] | list[str]]  # each feature: a number, or its categories


class ConfigTable(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)


class Data(ConfigTable):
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
    reading: Reading = Reading()


class Schema(ConfigTable):
    """Features are in this order whatever a file's is. With two classes, the second is positive."""

    columns: Columns
    label: str
    classes: list[str] | None  # None if the label is a number
