"""Checking settings and files, with errors that say what is wrong and what to write instead."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from secagg.errors import ConfigError, VerificationError, describe, printable

_EXPECTED = {
    "bool_type": "true or false, in lower case",
    "int_type": "a whole number",
    "float_type": "a number, such as 0.1",
    "list_type": 'a list, such as [1, 2] or ["a"]; in a shell, put KEY=VALUE in single quotes',
}


class StrictModel(BaseModel):
    """The base of immutable models that refuse unknown keys and values of the wrong type."""

    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)


@contextmanager
def as_config_error(prefix: str = "") -> Iterator[None]:
    """Turn a failure to validate or verify into a ConfigError, with `prefix` before the cause."""
    try:
        yield
    except ValidationError as error:
        raise ConfigError(f"{prefix}{describe(error)}") from None
    except VerificationError as error:
        raise ConfigError(f"{prefix}{error}") from None


@contextmanager
def reading_file(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a ConfigError that names the file."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def explain(error: ValidationError, kind: type[BaseModel]) -> str:
    """Return the first mistake in settings of this `kind`, with a hint where there is one."""
    first, *others = error.errors(include_input=False, include_url=False)
    key, known = ".".join(map(str, first["loc"])), list(_keys(kind))
    table, _, last = key.rpartition(".")
    if first["type"] == "extra_forbidden":
        return printable(f"{key}: unknown key{_instead(key, known)}")
    if first["type"] == "model_type" and (inside := _keys_in(key, known)):
        return f"{key}: it is a table, so set one of its keys, such as {key}.{inside[0]}"
    # Pydantic adds the name of a union's branch to the key. Ours are of these two kinds.
    if first["type"] == "literal_error" and last.startswith("literal[") and others:
        is_list = others[0]["type"] != "list_type"
        cause = f"a list in which: {others[0]['msg']}" if is_list else _EXPECTED["list_type"]
        return printable(f"{table}: must be {first['ctx']['expected']}, or {cause}")
    if first["type"] == "bool_type" and last == "bool":
        return printable(f"{table}: must be one finite number, one word, true or false")
    expected = _EXPECTED.get(first["type"])
    return printable(f"{key}: must be {expected}") if expected else describe(error)


def _keys(kind: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in kind.model_fields.items():
        yield prefix + name
        for inner in (field.annotation, *get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                yield from _keys(inner, f"{prefix}{name}.")


def _keys_in(table: str, known: list[str]) -> list[str]:
    return [last for key in known for parent, _, last in [key.rpartition(".")] if parent == table]


def _instead(key: str, known: list[str]) -> str:
    table, _, last = key.rpartition(".")
    beside = _keys_in(table, known)
    elsewhere = [each for each in known if each.rpartition(".")[2] == last]
    misspelt = [f"{table}.{each}".lstrip(".") for each in get_close_matches(last, beside, 1, 0.75)]
    if meant := misspelt or elsewhere:
        return f"; did you mean {' or '.join(meant)}?"
    return f"; the keys here are {', '.join(beside)}" if beside else ""
