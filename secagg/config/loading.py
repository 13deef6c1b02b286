"""How a file and its overrides become a config."""

import copy
import os
import sys
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from secagg.config.schema import Config, anchored
from secagg.errors import ConfigError
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.policy import Reading
from secagg.protocol.schemes.traits import needs_referee
from secagg.storage.model_file import file_sha256
from secagg.validation import explain, reading_file

# The plan's errors name the arguments of `provision`, which a config keeps inside its tables.
_PLAN_KEYS = {
    "min_sites": "aggregation.min_sites",
    "colluders": "aggregation.colluders",
    "judge": "aggregation.judge",
    "bits": "aggregation.bits",
    "evidence": "identity.evidence",
}
_IMPORTS = (("filter", "rule"), ("attack", "name"), ("task", "name"), ("strategy", "name"))
# These keys hold text, even if it looks like a number.
_WORDS = {"data.label", "data.by", "data.group", "data.path"}


def find_config(name: str) -> Path:
    """Return the file of this name, or else the shipped config of this name."""
    shipped = {
        path.stem: path for path in Path(str(resources.files("secagg_configs"))).glob("*.toml")
    }
    if Path(name).is_file():
        return Path(name)
    if name.removesuffix(".toml") in shipped:
        return shipped[name.removesuffix(".toml")]
    if Path(name).is_dir():
        raise ConfigError(f"{name} is a folder: name the config that is in it")
    raise ConfigError(
        f"there is no file {name}; the shipped configs are {', '.join(sorted(shipped))}"
    )


def load_config(
    path: Path,
    overrides: Sequence[str] = (),
    organisations: Mapping[str, str] | None = None,
    relays: Sequence[str] = (),
) -> Config:
    """Read a config file, apply `--set` overrides, and return the checked config.

    `organisations` maps each party to its organisation, if the sites are real ones. `relays` says
    which of those parties are relays.
    """
    tables = read_tables(path, overrides)
    if "sweep" in tables:
        raise ConfigError(f"{path.name} holds a sweep, which only `secagg run` takes")
    return config_from(path, tables, {}, organisations, relays)


def read_tables(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    try:
        with reading_file(path):
            tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    if not tables:
        raise ConfigError(f"{path} holds no settings: to take every default, write format = 1")
    _anchor_paths(tables, path.parent)
    for override in overrides:
        _override(tables, override)
    _anchor_paths(tables, Path.cwd())
    return tables


def config_from(
    path: Path,
    tables: dict[str, Any],
    settings: Mapping[str, Any],
    organisations: Mapping[str, str] | None = None,
    relays: Sequence[str] = (),
) -> Config:
    """Return the config that the tables give with `settings`, which go by dotted key.

    Paths in either are relative to the config's file.
    """
    tables = copy.deepcopy(tables)
    for key, value in settings.items():
        _assign(tables, key, value)
    names = (
        sorted(organisations.keys() - {COORDINATOR, REFEREE, *relays}) if organisations else None
    )
    if names:
        tables["sites"] = len(names)
        if tables.get("relays") != 0 and _text(tables, "aggregation", "scheme") in (None, "mask"):
            # Every relay that is enrolled has a part, as every site does.
            tables["relays"] = len(relays) or tables.get("relays", 0)
    _anchor_paths(tables, path.parent)
    if any(":" in (_text(tables, *key) or "") for key in _IMPORTS):
        _search_in(path.parent.absolute(), Path.cwd())  # for a module that lies beside the config
    if init := _text(tables, "model", "init"):
        tables["model"].setdefault("init_sha256", file_sha256(Path(init)))
    try:
        config = Config.model_validate(tables)
        _find_task_file(config)
        config.plan(organisations=organisations, names=names, relays=relays[: config.relays])
    except ValidationError as error:
        raise ConfigError(f"{path.name}: {explain(error, Config)}") from None
    except ConfigError as error:
        key, _, cause = str(error).partition(":")
        raise ConfigError(f"{path.name}: {_PLAN_KEYS.get(key, key)}:{cause}") from None
    return config


def load_reading(overrides: Sequence[str]) -> Reading:
    tables: dict[str, Any] = {"data": {"reading": {}}}
    for override in overrides:
        if not override.strip().startswith("data.reading."):
            raise ConfigError(f"--set {override}: only keys under data.reading apply here")
        _override(tables, override)
    try:
        return Reading.model_validate(tables["data"]["reading"])
    except ValidationError as error:
        raise ConfigError(f"data.reading.{explain(error, Reading)}") from None


def _text(tables: dict[str, Any], table: str, key: str) -> str | None:
    value = tables[table].get(key) if isinstance(tables.get(table), dict) else None
    return value if isinstance(value, str) else None


def _anchor_paths(tables: dict[str, Any], base: Path) -> None:
    for table, key in (("data", "path"), ("model", "init")):
        if (path := _text(tables, table, key)) is not None:
            tables[table][key] = anchored(path, base)
    file, colon, name = (_text(tables, "task", "name") or "").rpartition(".py:")
    if colon:
        tables["task"]["name"] = f"{anchored(file, base)}.py:{name}"


def _find_task_file(config: Config) -> None:
    if (file := config.task.file) is None:
        return
    if not file.is_file():
        raise ConfigError(f"task.name: there is no file {file}")
    _search_in(file.parent)
    spec = find_spec(file.stem) if file.stem.isidentifier() else None
    if spec is None or spec.origin is None or not file.samefile(spec.origin):
        raise ConfigError(f"task.name: Python cannot import {file} as {file.stem!r}: rename it")


def _search_in(*folders: Path) -> None:
    """Let imports find modules in these folders, here and in an engine's processes."""
    sys.path += [str(folder) for folder in folders if str(folder) not in sys.path]
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)


def _override(tables: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise ConfigError(f"--set {override}: expected KEY=VALUE, such as filter.rule=none")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # a shell has usually taken the quotes away
    _assign(tables, key, text if key in _WORDS and not isinstance(value, str) else value)


def _assign(tables: dict[str, Any], key: str, value: object) -> None:
    *parents, last = key.split(".")
    for parent in parents:
        tables = tables.setdefault(parent, {})
        if not isinstance(tables, dict):
            raise ConfigError(f"--set {key}: {parent} is not a table")
    tables[last] = value
    brings_referee = value is True if last == "referee" else needs_referee(value)
    if key in ("aggregation.referee", "aggregation.scheme") and brings_referee:
        tables.pop("judge", None)  # which the file named, and the referee replaces
