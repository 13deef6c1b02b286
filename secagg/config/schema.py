"""An experiment's config: its keys, and what of it goes into a plan."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from secagg.config.data import Data
from secagg.config.model import (
    NETWORK,
    STATS,
    STATS_PASSES,
    TREE_PASSES,
    TREES,
    Model,
    Stats,
    Task,
    Trees,
    fitted_to_kind,
)
from secagg.enrolment.code_pins import import_strings
from secagg.enrolment.planning import draft_plan
from secagg.errors import ConfigError
from secagg.filters.catalogue import NO_FILTER
from secagg.filters.histograms import HISTOGRAMS
from secagg.filters.plugins import Options
from secagg.identity.evidence import Requirements
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE, SITES, Filter, JudgeChoice, Kilometres, Plan
from secagg.protocol.privacy import noise_for
from secagg.protocol.schemes.traits import TRAITS, SchemeName, needs_referee
from secagg.protocol.wire import MAX_SITES, is_unset
from secagg.storage.party_folder import POLICY
from secagg.validation import StrictModel, as_config_error

_Positive = Annotated[int, Field(gt=0)]
_PositiveNumber = Annotated[float, Field(gt=0)]
_Factors = Annotated[list[_PositiveNumber], Field(min_length=1)]

_IN_PLAN = {
    "rounds",
    "seed",
    "data",
    "model",
    "trees",
    "stats",
    "task",
    "training",
    "strategy",
    "evaluation",
    "attack",
    "faults",
}
_SAME_IN_A_PLAN = {"scheme", "bits", "colluders", "min_sites", "max_km"}  # keys of [aggregation]
_Share = Annotated[float, Field(ge=0, lt=1)]
_LOWER_IS_BETTER = ("loss", "brier", "mae", "rmse")
_HIGHER_IS_BETTER = ("accuracy", "sensitivity", "specificity", "auroc", "auprc", "r2")
SCAFFOLD = "SCAFFOLD"
# The options that each strategy acts on, with ours for those whose default in Flower does nothing.
_ADAPTIVE = dict.fromkeys(("eta", "tau", "beta_1", "beta_2"))
_STRATEGIES: dict[str, Mapping[str, float | None]] = {
    "FedAvg": {},
    "FedProx": {"proximal_mu": 0.01},
    "FedAvgM": {"server_learning_rate": None, "server_momentum": 0.5},
    "FedAdam": _ADAPTIVE,
    "FedYogi": _ADAPTIVE,
    SCAFFOLD: {"server_learning_rate": None},
}


def _names_a_strategy(name: str) -> str:
    if name not in _STRATEGIES and (".py:" in name or not re.fullmatch(r"[\w.]+:[\w.]+", name)):
        raise ValueError(f'choose from {", ".join(_STRATEGIES)}, or give "module:Class"')
    return name


class Strategy(StrictModel):
    """The config's [strategy]: the coordinator's optimiser, and the share of sites asked."""

    name: Annotated[str, AfterValidator(_names_a_strategy)] = "FedAvg"
    options: dict[str, JsonValue] = {}
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    mean_only: bool | None = Field(None, exclude_if=is_unset)

    @field_validator("options")
    @classmethod
    def _knows_its_options(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if (known := _STRATEGIES.get(name := info.data.get("name", ""))) is None:
            return given  # for the constructor of one's own
        for option, value in given.items():
            if option not in known:
                raise ValueError(f"{name} has no option {option!r}, only {list(known)}")
            if type(value) not in (int, float) or not 0 <= value < 2.0**1023:
                raise ValueError(f"{option} must be a number, 0 or more")
            if value >= 1 and option in ("beta_1", "beta_2", "server_momentum"):
                raise ValueError(f"{option} must be below 1")
            if not value and option in ("eta", "tau", "server_learning_rate"):
                raise ValueError(f"{option} must be above 0")
        return {option: float(value) for option, value in given.items()}

    @property
    def is_own(self) -> bool:
        """Whether it is named by an import string."""
        return self.name not in _STRATEGIES

    @property
    def arguments(self) -> dict[str, Any]:
        usual = _STRATEGIES.get(self.name, {})
        return {k: v for k, v in usual.items() if v is not None} | self.options

    @property
    def proximal_mu(self) -> float:
        """How strongly sites pull towards the round's model. They run no strategy's own code."""
        return 0.0 if self.is_own else float(self.arguments.get("proximal_mu", 0.0))


class Evaluation(StrictModel):
    """The config's [evaluation]: how often the sites score the model, and which model is best."""

    every: _Positive = 1
    best: str | None = Field(None, min_length=1, exclude_if=is_unset)
    goal: Literal["min", "max"] | None = Field(None, exclude_if=is_unset)
    patience: _Positive | None = Field(None, exclude_if=is_unset)
    with_training: bool = Field(False, exclude_if=lambda rides: not rides)

    @model_validator(mode="after")
    def _knows_which_way_is_better(self) -> Self:
        if self.with_training and (self.metric or self.every > 1):
            raise ValueError(
                "with_training gives every round's scores, one round late, and so does not go "
                "with best, patience or every"
            )
        if self.goal and not self.best:
            raise ValueError("goal needs best, the name of a score")
        if self.best and not self.goal and self.best not in (*_LOWER_IS_BETTER, *_HIGHER_IS_BETTER):
            raise ValueError(f'{self.best!r} is not a built-in score: set goal to "min" or "max"')
        return self

    @property
    def metric(self) -> str | None:
        """The score that picks the best model, if the run keeps one."""
        return self.best or ("loss" if self.patience else None)

    @property
    def maximised(self) -> bool:
        return self.goal == "max" if self.goal else self.metric in _HIGHER_IS_BETTER


class Faults(StrictModel):
    """The config's [faults]: the shares of sites that are made to drop out or be late."""

    dropouts: _Share = 0.0
    stragglers: _Share = 0.0


class Training(StrictModel):
    """The config's [training]: what a site does with its data in one round."""

    epochs: _Positive = 1
    steps: _Positive | None = None
    batch_size: _Positive = 32
    learning_rate: _PositiveNumber = 0.05
    class_weights: Literal["balanced"] | list[_PositiveNumber] | None = None
    device: Literal["auto", "cpu"] = "auto"
    schedule: Literal["cosine", "linear"] | _Factors | None = Field(None, exclude_if=is_unset)
    warmup: _Positive | None = Field(None, exclude_if=is_unset)
    stride: Annotated[float, Field(ge=0)] | None = Field(None, exclude_if=is_unset)

    def rate_in(self, round_: int, rounds: int, steps: int = 1) -> float:
        """Return the rate for a site's `steps` in one of a run's `rounds`, which count from 1.

        A site with many rows would drift far from the others, so `stride` slows it down.
        """
        # The coordinator names the round, and must not get a rate that the plan does not have.
        done, warmup = min(max(round_, 1), rounds) - 1, self.warmup or 0
        rate = min(self.learning_rate, (self.stride or math.inf) * (1 - done / rounds) / steps)
        if done < warmup:
            return rate * (done + 1) / (warmup + 1)
        if isinstance(self.schedule, list):
            return rate * self.schedule[min(done - warmup, len(self.schedule) - 1)]
        share = (done - warmup) / (rounds - warmup)
        factors = {None: 1, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}
        return rate * factors[self.schedule]

    def reach(self, round_: int, rounds: int) -> float:
        """Return how far a round's `steps` of SGD go along a gradient of 1."""
        return (self.steps or 0) * self.rate_in(round_, rounds, self.steps or 1)


class Aggregation(StrictModel):
    """The config's [aggregation]: how updates are hidden, and from how many colluders."""

    scheme: SchemeName = "mask"
    bits: Literal[16, 32] = 32
    referee: bool | None = None
    judge: JudgeChoice | None = Field(None, exclude_if=is_unset)
    colluders: Annotated[int, Field(ge=0)] = 1
    min_sites: _Positive | None = None
    max_km: Kilometres | None = Field(None, exclude_if=is_unset)
    timeout: _PositiveNumber = 600.0

    @property
    def has_referee(self) -> bool:
        return bool(self.referee) or needs_referee(self.scheme)

    @property
    def judged_by(self) -> str:
        """The name of a run's judge. A run that a jury judges says so: see `defaults.to_run`."""
        return REFEREE if self.has_referee else self.judge or COORDINATOR


class Attack(StrictModel):
    """The config's [attack]: what the last `count` sites do, as a drill."""

    name: str = "scale"
    count: Annotated[int, Field(ge=0)] = 0
    options: Options = {}

    @property
    def plants_backdoor(self) -> bool:
        """Whether a site does. It goes by name, so a user's `my_attack:quiet_backdoor` counts."""
        return bool(self.count) and self.name.endswith("backdoor")


class Identity(StrictModel):
    """The config's [identity]: the evidence that tokens must rest on."""

    evidence: Requirements = {}
    tampered: Annotated[int, Field(ge=0)] = 0


class Privacy(StrictModel):
    """The config's [privacy]: differential privacy for sites."""

    epsilon: Annotated[float, Field(ge=1e-3, le=1000)] | None = None  # with none, no noise is added
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5
    clip: _PositiveNumber = 1.0
    accept: list[Literal["noise-hides-poison", "verdicts-leak"]] = []


class Config(StrictModel):
    """An experiment: everything that `secagg run` needs, and that a plan is made from."""

    format: Literal[1] = 1
    engine: Literal["simulation", "inprocess", "local"] = "simulation"
    rounds: _Positive = 20
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    sites: Annotated[int, Field(gt=0, le=MAX_SITES)] = 10
    relays: Annotated[int, Field(ge=0, le=MAX_SITES)] = Field(0, exclude_if=lambda count: not count)
    data: Data = Data()
    model: Model = Model()
    trees: Trees | None = Field(None, exclude_if=is_unset)
    stats: Stats | None = Field(None, exclude_if=is_unset)
    task: Task = Task()
    training: Training = Training()
    strategy: Strategy = Strategy()
    evaluation: Evaluation = Evaluation()
    faults: Faults = Faults()
    aggregation: Aggregation = Aggregation()
    filter: Filter = Filter()
    attack: Attack = Attack()
    identity: Identity = Identity()
    privacy: Privacy = Privacy()
    baseline: Literal["fedavg", "median", "trimmed-mean", "krum", "pooled", "alone"] | None = None

    _fitted_to_kind = model_validator(mode="before")(fitted_to_kind)

    @model_validator(mode="after")
    def _suits_its_kind(self) -> Self:
        if (kind := self.model.kind) == NETWORK:
            if self.trees:
                raise ValueError('trees: it has no effect unless model.kind is "trees"')
            if self.filter.rule == HISTOGRAMS:
                raise ValueError(f'filter.rule: {HISTOGRAMS} is for model.kind = "trees"')
            return self
        if self.data.name != "table":
            raise ValueError(f'model.kind: {kind} are made from a table: set data.name = "table"')
        if self.privacy.epsilon:
            raise ValueError(f"privacy: the sums for {kind} are exact, and can have no noise")
        for key, is_set in {
            "task.name": self.task.name,
            "model.init": self.model.init_sha256,
            "training.class_weights": self.training.class_weights,
            "strategy": self.strategy != Strategy(),
            "aggregation.bits": self.aggregation.bits == 16,
            "baseline": self.baseline not in (None, "pooled", "alone"),
        }.items():
            if is_set:
                raise ValueError(f"{key}: this setting is for a network, and not for {kind}")
        return self

    @model_validator(mode="after")
    def _hangs_together(self) -> Self:
        if self.attack.count >= self.sites:
            raise ValueError(f"attack.count: must be less than sites, which is {self.sites}")
        if self.identity.tampered >= self.sites:
            raise ValueError(f"identity.tampered: must be less than sites, which is {self.sites}")
        if self.data.name == "digits" and self.data.path is not None and not self.task.name:
            raise ValueError(
                "data.path: digits reads no file; set data.name to table or fashion-mnist"
            )
        scheme = TRAITS[self.aggregation.scheme]
        if scheme.key_holder and self.aggregation.referee is False:
            raise ValueError(f"aggregation.referee: {scheme.title} needs one, to hold the key")
        return self

    @model_validator(mode="after")
    def _promises_no_more_than_it_gives(self) -> Self:
        if self.privacy.epsilon is None and self.privacy != Privacy():
            raise ValueError("privacy.epsilon: without it, no noise is added")
        if (
            self.privacy.epsilon
            and self.filter.rule != NO_FILTER
            and len(set(self.privacy.accept)) < 2
        ):
            raise ValueError(
                "privacy: noise hides poison from a filter, and its sketches and verdicts fall "
                'outside ε. Set filter.rule = "none", or privacy.accept = '
                '["noise-hides-poison", "verdicts-leak"]'
            )
        if self.privacy.epsilon and self.evaluation.metric and not self.has_test_set:
            raise ValueError("evaluation: under privacy the sites give no scores to go by")
        if self.evaluation.with_training and (
            self.filter.rule != NO_FILTER or self.strategy.fraction < 1
        ):
            raise ValueError(
                "evaluation.with_training: where a filter or strategy.fraction leaves a site out "
                "of a sum, the difference between two rounds' scores would show its labels"
            )
        if self.baseline:
            self._require_plain()
        if self.strategy.name == SCAFFOLD:
            self._require_one_sum_is_enough()
        return self

    def _require_one_sum_is_enough(self) -> None:
        if self.training.steps is None:
            raise ValueError("training.steps: SCAFFOLD needs the same number at every site")
        if self.privacy.epsilon:
            raise ValueError("privacy: clipping and noise would spoil SCAFFOLD's control variates")

    def _require_plain(self) -> None:
        if self.engine != "inprocess":
            raise ValueError('baseline: it is unprotected, and runs only with engine = "inprocess"')
        for table in ("privacy", "faults", "strategy", "identity"):
            if getattr(self, table) != Config.model_fields[table].default:
                raise ValueError(f"baseline: it does not act on [{table}]")
        needed = {"krum": 2 * self.attack.count + 3, "trimmed-mean": 2 * self.attack.count + 1}
        if self.sites < (fewest := needed.get(self.baseline or "", 0)):
            raise ValueError(f"baseline: {self.baseline} needs {fewest} sites for these attackers")

    @classmethod
    def of_plan(cls, plan: Plan) -> Self:
        if plan.experiment is None:
            raise ConfigError("the plan does not say what is trained: use `secagg plan propose`")
        aggregation = plan.model_dump(include=_SAME_IN_A_PLAN) | {"referee": bool(plan.referee)}
        aggregation["judge"] = SITES if plan.jury else None
        settled = {"sites": len(plan.sites), "aggregation": aggregation, "filter": plan.filter}
        settled["relays"] = len(plan.relays)
        if noised := plan.privacy:
            accepted = ["noise-hides-poison", "verdicts-leak"] * plan.filtered
            settled["privacy"] = noised.model_dump(exclude={"noise"}) | {"accept": accepted}
        with as_config_error("the plan's experiment: "):
            config = cls.model_validate({**plan.experiment, **settled})
        # Above all a path, which would let the plan choose what a site reads.
        paths = (config.data.path, config.model.init, config.task.file)
        if any(path is not None for path in paths) or not plan.experiment.keys() <= _IN_PLAN:
            raise ConfigError("the plan's experiment sets what only a party itself may set")
        return config

    @classmethod
    def of_party(cls, party: Party, folder: Path) -> "Config":
        """Return the plan's experiment, on the files that the party's own policy names."""
        config, policy = cls.of_plan(party.plan), party.policy
        # Two keys, so that a plan that looks like a rehearsal can never read a site's own data.
        own = config.data.split == "own"
        path = policy.data if own else policy.shared_data
        if path is None and own and (party.name != COORDINATOR or config.has_test_set):
            raise ConfigError(
                f'the plan uses each party\'s own data: put data = "PATH" in {folder / POLICY}'
            )
        data, model = config.data.model_dump(), config.model.model_dump()
        if path is not None and (config.data.name != "digits" or config.task.name):
            data["path"] = anchored(path, folder)
        if policy.init is not None and config.model.init_sha256:
            model["init"] = anchored(policy.init, folder)
        return config.changed(
            data=data | {"reading": policy.reading or data["reading"]}, model=model
        )

    @property
    def has_test_set(self) -> bool:
        """Whether the coordinator holds a test set, as for the shipped images. Else sites score."""
        own = self.task.name or self.model.init_sha256 or self.training.class_weights
        return self.data.name != "table" and not own

    @property
    def has_default_network(self) -> bool:
        """Whether the network is secagg's own, and so takes defaults that fit the table."""
        return self.model.kind == NETWORK and not (self.task.name or self.model.init_sha256)

    @property
    def sites_score(self) -> bool:
        """Whether the sites score the model on the examples that they hold out."""
        return not (self.has_test_set or self.privacy.epsilon or self.model.kind == STATS)

    def is_tallied(self, round_: int) -> bool:
        """Return whether the sites' scores are summed after that round, in a round of their own."""
        return self.sites_score and (round_ % self._tallied_every == 0 or round_ == self.rounds)

    @property
    def _tallied_every(self) -> int:
        return self.rounds if self.evaluation.with_training else self.evaluation.every

    @property
    def most_sums(self) -> int:
        """How many rounds of the protocol a run takes at most, if none is repeated."""
        scaled = self.data.name == "table" and not self.data.scaling
        network = 2 if scaled else int(self.training.class_weights == "balanced")
        census = {TREES: TREE_PASSES, STATS: STATS_PASSES}.get(self.model.kind, network)
        return census + self.rounds + self.sites_score * -(-self.rounds // self._tallied_every)

    @property
    def subject(self) -> str:
        """What is trained, in a few words, such as "10 sites on digits"."""
        what = self.task.import_string or self.data.name.replace("table", "a table")
        kind = "" if self.model.kind == NETWORK else f" ({self.model.kind})"
        return f"{self.sites} sites on {what}{kind}"

    @property
    def site_imports(self) -> list[str]:
        # An attacker rehearses against the rule.
        rule = [self.filter.rule] * bool(self.attack.count)
        return import_strings(self.task.import_string or "", self.attack.name, *rule)

    @property
    def coordinator_imports(self) -> list[str]:
        return import_strings(self.task.import_string or "", self.filter.rule, self.strategy.name)

    def changed(self, **tables: object) -> "Config":
        with as_config_error():
            return Config.model_validate({**self.model_dump(), **tables})

    def experiment(self) -> dict[str, Any]:
        tables = self.model_dump(include=_IN_PLAN, exclude={"data": {"path"}, "model": {"init"}})
        tables["task"]["name"] = self.task.import_string
        return tables

    def _planned_privacy(self) -> dict[str, float] | None:
        if (epsilon := self.privacy.epsilon) is None:
            return None
        noise = noise_for(epsilon, self.privacy.delta, self.rounds)
        return self.privacy.model_dump(exclude={"accept"}) | {"noise": noise}

    def plan(
        self,
        weights: Sequence[float] | None = None,
        names: Sequence[str] | None = None,
        organisations: Mapping[str, str] | None = None,
        buffers: Sequence[str] = (),
        relays: Sequence[str] = (),
    ) -> Plan:
        plan = draft_plan(
            names or self.sites,
            **self.aggregation.model_dump(include=_SAME_IN_A_PLAN),
            referee=bool(self.aggregation.referee),
            relays=relays or self.relays,
            judge=self.aggregation.judge,
            filter=self.filter.model_dump(),
            weights=weights,
            organisations=organisations,
            privacy=self._planned_privacy(),
            evidence=self.identity.evidence,
            experiment=self.experiment(),
        )
        return plan.with_statistics(buffers)


def anchored(path: str, base: Path) -> str:
    return str((base / os.path.expanduser(path)).absolute())  # noqa: PTH111
