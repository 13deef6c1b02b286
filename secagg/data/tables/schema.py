"""Works out what a table's columns are, where the config does not say."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from secagg.config.data import SITE, Columns, Data, Schema
from secagg.data.tables.cells import (
    NOT_AVAILABLE,
    Cells,
    as_categories,
    category,
    in_order,
    listed,
    locate,
    normalise,
    numbers_and_texts,
    quoted,
)
from secagg.data.tables.files import SAMPLE_LABEL, file_name, open_sheet
from secagg.data.tables.spellings import Holders, spelt_twice, unshared
from secagg.errors import ConfigError, logger

MAX_INFERRED = 100  # categories or classes
MAX_DECLARED = np.iinfo(np.int16).max
FEW = 10  # so few categories are believed however short the table is
MAX_NUMBERED_CLASSES = 20

_DATE = re.compile(r"[0-9]{1,4}([-/. ])([0-9]{1,2}|[a-z]{3,9})\1[0-9]{1,4}([ t].*)?")
_AMOUNT = re.compile(r"[-+]?[$€£¥] ?[-+]?[0-9][0-9., ]*|[-+]?[0-9][0-9., ]*[^0-9]+")


@dataclass
class _Survey:
    """A survey counts the numbers and the text in one column, over all the files."""

    is_label: bool = False
    numbers: int = 0
    texts: int = 0
    gaps: bool = False
    holders: Holders = field(default_factory=dict)  # stops growing once there are too many values
    first_number: str = ""
    first_text: str = ""

    @property
    def values(self) -> set[str]:
        return set(self.holders)

    def add(self, cells: Cells, data: Data, file: str, sites: Cells | None = None) -> None:
        """Count a chunk's cells. `sites` says who holds each row, if the file is not one site's."""
        numbers, texts = numbers_and_texts(cells, data.reading)
        if numbers.any() and not self.numbers:
            self.first_number = f"{file}: {locate(cells, numbers)}"
        if texts.any() and not self.texts:
            self.first_text = f"{file}: {locate(cells, texts)}"
        self.numbers += int(numbers.sum())
        self.texts += int(texts.sum())
        self.gaps = self.gaps or not numbers.all()
        if (self.is_label or not numbers.all()) and len(self.holders) <= MAX_INFERRED:
            wanted = np.ones(len(cells), bool) if self.is_label else ~numbers
            values = as_categories(cells[wanted], data.reading)
            found = [(file, values)] if sites is None else values.groupby(sites[wanted])
            for holder, own in found:
                for value in set(own.unique()) - {""}:
                    self.holders.setdefault(value, set()).add(str(holder))

    def require_categories(self, key: str, instead: str) -> None:
        """Refuse text that would be misread as categories."""
        values = self.values - NOT_AVAILABLE
        declare = f"list them all in {key}"
        if self.numbers >= self.texts:
            raise ConfigError(
                f"{self.first_text} is not a number, unlike others in the column. Correct it, or "
                "add it to data.reading.missing if it means no value. If the values are "
                f"categories, {declare}"
            )
        if len(self.values) > MAX_INFERRED or len(values) >= max(FEW, self.texts // 2 + 1):
            cause = "is one of very many values, like an identifier, a date or free text"
        elif self.numbers:
            raise ConfigError(
                f"{self.first_text} is text, but other cells are numbers ({self.first_number}). "
                "Correct them, or add what means no value to data.reading.missing. If the values "
                f"are categories, {declare}"
            )
        elif all(map(_DATE.fullmatch, values)):
            cause = "looks like a date"
        elif _have_one_unit(values):
            cause = "looks like a number with a unit, and the cells must hold the number alone"
        else:
            return
        raise ConfigError(
            f"{self.first_text} {cause}. {instead}. If the values are categories, {declare}"
        )


def infer_schema(data: Data, paths: Sequence[Path | None]) -> Schema:
    """Read every file, and return the one schema that they all fit.

    It has an indicator for each number column that may have an empty cell.
    """
    sees_all = data.split != "own" or SITE in (data.path or "")
    label = _label(data, paths)
    roles = _roles(data, label)
    declared = _declared(data, roles)
    classes = None if data.classes is None else _distinct(data.classes, "data.classes")
    if classes is not None and data.predict == "number":
        raise ConfigError('data.classes: a label has none if data.predict is "number"')
    surveys: dict[str, _Survey] = {}
    if classes is None and data.predict != "number":
        surveys[label] = _Survey(is_label=True)
    found: dict[str, set[str]] = {}
    watched = {name for name, kind in declared.items() if kind == "number" and not data.indicators}
    needed = {label: "data.label"} | dict.fromkeys(declared, "data.columns")
    for path in paths:
        with open_sheet(path, data.reading, needed, roles) as sheet:
            found[file := file_name(path)] = set(sheet.names)
            for name in sheet.names:
                if name not in roles and (name not in declared or name in watched):
                    surveys.setdefault(name, _Survey())
            for chunk in sheet.chunks:
                by = chunk.get(normalise(data.by or ""))
                sites = None if by is None else "site " + as_categories(by, data.reading)
                for name in surveys.keys() & sheet.names:
                    surveys[name].add(chunk[name], data, file, sites)
    files = ", ".join(found)
    labels = surveys.pop(label, None)
    _require_same_columns(found, roles, sorted(surveys))
    undeclared = sorted(surveys.keys() - declared.keys())
    inferred = {name: _feature(name, surveys[name], files) for name in undeclared}
    if not (columns := declared | inferred):
        raise ConfigError(
            f"{files}: no column is left to learn from. Check data.drop and data.reading.separator"
        )
    if labels is not None:
        classes = _classes(labels, data, f"{files}: the label {quoted(label)}")
    if classes is not None and len(classes) < 2:
        raise ConfigError(f"data.classes: there must be two or more, not {len(classes)}")
    complete = {name for name in surveys if not surveys[name].gaps} if sees_all else set()
    schema = Schema(columns=dict(sorted(columns.items())), label=label, classes=classes)
    gaps = [name for name in schema.numbers if name not in complete]
    return schema.model_copy(update={"indicators": gaps})


def _label(data: Data, paths: Sequence[Path | None]) -> str:
    if data.label is not None:
        return normalise(data.label)
    if any(paths):
        raise ConfigError("data.label: name the column to predict")
    return SAMPLE_LABEL


def _roles(data: Data, label: str) -> dict[str, str]:
    """Return the config key that names each column that is not a feature."""
    named = [("data.drop", name) for name in data.drop]
    named += [("data.group", data.group or ""), ("data.by", data.by or "")]
    roles = {normalise(name): key for key, name in named if name}
    if label in roles:
        raise ConfigError(f"{roles[label]}: {quoted(label)} is the label")
    return roles | {label: "data.label"}


def _declared(data: Data, roles: dict[str, str]) -> Columns:
    """Return data.columns with its names and categories in their one spelling."""
    declared: Columns = {}
    for written, kind in data.columns.items():
        name = normalise(written)
        if name in declared:
            raise ConfigError(f"data.columns: {quoted(name)} is there twice")
        if name in roles:
            raise ConfigError(
                f"data.columns: {quoted(name)} is no feature, as {roles[name]} has it"
            )
        if kind == "number":
            declared[name] = "number"
        else:
            declared[name] = in_order(_distinct(kind, f"data.columns: {quoted(name)}"))
    return declared


def _distinct(written: list[str], key: str) -> list[str]:
    values = [category(each) for each in written]
    if "" in values or len(set(values)) < len(values) or not 0 < len(values) <= MAX_DECLARED:
        raise ConfigError(
            f"{key} needs up to {MAX_DECLARED} values that are not empty and differ in more than "
            f"letter case and spaces, and it has [{listed(written)}]"
        )
    return values


def _require_same_columns(
    found: dict[str, set[str]], roles: dict[str, str], features: list[str]
) -> None:
    everything = set[str]().union(*found.values())
    # A misspelt name would leave in the very column that was meant to stay out.
    for name in sorted(roles.keys() - everything):
        raise ConfigError(
            f"{roles[name]}: there is no column {quoted(name)} in {', '.join(found)}. There are "
            f"{listed(sorted(everything))}"
        )
    for file, names in found.items():
        if lacking := [name for name in features if name not in names]:
            raise ConfigError(
                f"{file}: it lacks {listed(lacking)}, which another file has. Use the same "
                "columns, or add the odd ones to data.drop"
            )


def _feature(name: str, survey: _Survey, files: str) -> Literal["number"] | list[str]:
    """Return "number" or the categories of a feature, or refuse a column that is neither."""
    if survey.texts:
        survey.require_categories("data.columns", "Change the column, or add it to data.drop")
        if twins := spelt_twice(survey.holders):
            logger.warning("secagg: the column %s has %s", quoted(name), twins)
        return in_order(survey.values)
    if not survey.numbers:
        raise ConfigError(
            f"{files}: column {quoted(name)} is empty. Add it to data.drop, or say what it holds "
            "in data.columns"
        )
    return "number"


def _classes(survey: _Survey, data: Data, label: str) -> list[str] | None:
    """Return the label's classes, or None if it is a number."""
    values = in_order(survey.values)
    if unclear := sorted(survey.values & NOT_AVAILABLE):
        raise ConfigError(
            f"{label} has {quoted(unclear[0])}. Delete the rows that have no label or, if it is a "
            "class, list all the classes in data.classes"
        )
    if len(values) < 2:
        has = f"only the value {quoted(values[0])}" if values else "no values"
        raise ConfigError(f"{label} has {has}. Check data.label, or list all in data.classes")
    if survey.texts:
        if data.predict != "class" or len(values) > MAX_INFERRED:
            survey.require_categories("data.classes", "Check data.label")
    elif data.predict is None and len(values) > 2:
        whole = all(re.fullmatch(r"[+-]?[0-9]+", value) for value in values)
        if not whole or len(values) > MAX_NUMBERED_CLASSES:
            return None
        raise ConfigError(
            f"{label} has {len(values)} whole numbers, which may be classes or amounts. Set "
            'data.predict to "class" or "number"'
        )
    elif len(values) > MAX_INFERRED:
        raise ConfigError(
            f'{label} has over {MAX_INFERRED} values. Set data.predict to "number", or list them '
            "in data.classes"
        )
    if fault := spelt_twice(survey.holders) or unshared(survey.holders):
        raise ConfigError(
            f"{label} has {fault}. Spell each class one way or, if they do differ, list them all "
            "in data.classes"
        )
    return values


def _have_one_unit(values: set[str]) -> bool:
    units = {re.sub(r"[-+0-9., ]", "", value) for value in values}
    return len(values) > 1 and len(units) == 1 and all(map(_AMOUNT.fullmatch, values))
