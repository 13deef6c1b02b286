"""An experiment's config: its keys, and how a file and overrides become one."""

import os
import sys
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from secagg.errors import ConfigError, describe
from secagg.federation.code import import_strings
from secagg.federation.folder import POLICY
from secagg.federation.planning import draft_plan
from secagg.filters.plugins import Options
from secagg.identity.evidence import Requirements
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE, Filter, Plan
from secagg.protocol.wire import MAX_SITES
from secagg.training.tables import ConfigTable, Data

_Positive = Annotated[int, Field(gt=0)]
_PositiveNumber = Annotated[float, Field(gt=0)]

_IN_PLAN = {"rounds", "seed", "data", "model", "training", "attack"}


class Model(ConfigTable):
    hidden: list[_Positive] = [64]


class Training(ConfigTable):
    epochs: _Positive = 1
    steps: _Positive | None = None
    batch_size: _Positive = 32
    learning_rate: _PositiveNumber = 0.05


class Aggregation(ConfigTable):
    scheme: Literal["mask", "ckks"] = "mask"
    referee: bool | None = None
    colluders: Annotated[int, Field(ge=0)] = 1
    min_sites: _Positive | None = None
    timeout: _PositiveNumber = 600.0


class Attack(ConfigTable):
    name: str = "scale"
    count: Annotated[int, Field(ge=0)] = 0
    options: Options = {}


class Identity(ConfigTable):
    evidence: Requirements = {}
    tampered: Annotated[int, Field(ge=0)] = 0


class Config(ConfigTable):
    format: Literal[1] = 1
    engine: Literal["simulation", "inprocess", "local"] = "simulation"
    rounds: _Positive = 20
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    sites: Annotated[int, Field(gt=0, le=MAX_SITES)] = 10
    data: Data = Data()
    model: Model = Model()
    training: Training = Training()
    aggregation: Aggregation = Aggregation()
    filter: Filter = Filter()
    attack: Attack = Attack()
    identity: Identity = Identity()

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if self.attack.count >= self.sites:
            raise ValueError(f"attack.count: must be less than sites, which is {self.sites}")
        if self.identity.tampered >= self.sites:
            raise ValueError(f"identity.tampered: must be less than sites, which is {self.sites}")
        if self.data.name == "digits" and self.data.path is not None:
            raise ValueError("data.path: digits reads no file; set data.name to fashion-mnist")
        if self.aggregation.scheme == "ckks" and self.aggregation.referee is False:
            raise ValueError("aggregation.referee: CKKS needs one, to hold the key")
        return self

    @classmethod
    def of_plan(cls, plan: Plan) -> Self:
        if plan.experiment is None:
            raise ConfigError("the plan does not say what is trained: use `secagg plan propose`")
        aggregation = {
            "scheme": plan.scheme,
            "referee": bool(plan.referee),
            "colluders": plan.colluders,
            "min_sites": plan.min_sites,
        }
        settled = {"sites": len(plan.sites), "aggregation": aggregation, "filter": plan.filter}
        try:
            config = cls.model_validate({**plan.experiment, **settled})
        except ValidationError as error:
            raise ConfigError(f"the plan's experiment: {describe(error)}") from None
        # Above all a path, which would let the plan choose what a site reads.
        if config.data.path is not None or not plan.experiment.keys() <= _IN_PLAN:
            raise ConfigError("the plan's experiment sets what only a party itself may set")
        return config

    @classmethod
    def of_party(cls, party: Party, folder: Path) -> "Config":
        """The plan's experiment, on the data that the party's own policy names."""
        config = cls.of_plan(party.plan)
        # Two keys, so that a plan that looks like a rehearsal can never read a site's own data.
        own = config.data.split == "own"
        path = party.policy.data if own else party.policy.shared_data
        if path is None and own:
            raise ConfigError(
                f'the plan uses each party\'s own data: put data = "PATH" in {folder / POLICY}'
            )
        if path is None:
            return config
        return config.changed(data={**config.data.model_dump(), "path": _anchored(path, folder)})

    @property
    def site_imports(self) -> list[str]:
        # An attacker rehearses against the rule.
        return import_strings(self.attack.name, *[self.filter.rule] * bool(self.attack.count))

    @property
    def coordinator_imports(self) -> list[str]:
        return import_strings(self.filter.rule)

    def changed(self, **tables: object) -> "Config":
        try:
            return Config.model_validate({**self.model_dump(), **tables})
        except ValidationError as error:
            raise ConfigError(describe(error)) from None

    def experiment(self) -> dict[str, Any]:
        return self.model_dump(include=_IN_PLAN, exclude={"data": {"path"}})

    def plan(
        self,
        weights: Sequence[float] | None = None,
        names: Sequence[str] | None = None,
        organisations: Mapping[str, str] | None = None,
    ) -> Plan:
        return draft_plan(
            names or self.sites,
            scheme=self.aggregation.scheme,
            referee=bool(self.aggregation.referee),
            filter=self.filter.model_dump(),
            colluders=self.aggregation.colluders,
            min_sites=self.aggregation.min_sites,
            weights=weights,
            organisations=organisations,
            evidence=self.identity.evidence,
            experiment=self.experiment(),
        )


# The plan's errors name the arguments of `provision`, which a config keeps inside its tables.
_PLAN_KEYS = {
    "min_sites": "aggregation.min_sites",
    "colluders": "aggregation.colluders",
    "evidence": "identity.evidence",
}


_IMPORTS = (("filter", "rule"), ("attack", "name"))


def find_config(name: str) -> Path:
    """A file, or else a shipped config by its name."""
    shipped = {
        path.stem: path for path in Path(str(resources.files("secagg_configs"))).glob("*.toml")
    }
    if Path(name).is_file():
        return Path(name)
    if name.removesuffix(".toml") in shipped:
        return shipped[name.removesuffix(".toml")]
    raise ConfigError(
        f"there is no file {name}; the shipped configs are {', '.join(sorted(shipped))}"
    )


def load_config(
    path: Path, overrides: Sequence[str] = (), organisations: Mapping[str, str] | None = None
) -> Config:
    """`organisations` gives each party's, and so the sites, if they are not made up here."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    if not tables:
        raise ConfigError(f"{path} holds no settings: to take every default, write format = 1")
    _anchor_data_path(tables, path.parent)
    for override in overrides:
        _override(tables, override)
    names = sorted(organisations.keys() - {COORDINATOR, REFEREE}) if organisations else None
    if names:
        tables["sites"] = len(names)
    _anchor_data_path(tables, Path.cwd())
    _find_modules_in(tables, path.parent.absolute(), Path.cwd())
    try:
        config = Config.model_validate(tables)
        config.plan(organisations=organisations, names=names)
    except ValidationError as error:
        raise ConfigError(f"{path.name}: {describe(error)}") from None
    except ConfigError as error:
        key, _, cause = str(error).partition(":")
        raise ConfigError(f"{path.name}: {_PLAN_KEYS.get(key, key)}:{cause}") from None
    return config


def _anchor_data_path(tables: dict[str, Any], base: Path) -> None:
    data = tables.get("data")
    if isinstance(data, dict) and isinstance(data.get("path"), str):
        data["path"] = _anchored(data["path"], base)


def _anchored(path: str, base: Path) -> str:
    return str((base / os.path.expanduser(path)).absolute())  # noqa: PTH111


def _find_modules_in(tables: dict[str, Any], *folders: Path) -> None:
    """Let an import string name a module beside the config, here and in the engine's processes."""
    names = [tables[key].get(field) for key, field in _IMPORTS if isinstance(tables.get(key), dict)]
    if any(isinstance(name, str) and ":" in name for name in names):
        sys.path += map(str, folders)
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)


def _override(tables: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise ConfigError(f"--set {override}: expected KEY=VALUE, such as filter.rule=none")
    *parents, last = key.split(".")
    for parent in parents:
        tables = tables.setdefault(parent, {})
        if not isinstance(tables, dict):
            raise ConfigError(f"--set {key}: {parent} is not a table")
    try:
        tables[last] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        tables[last] = text  # a shell has usually taken the quotes away
