"""The plan that every organisation signed."""

import glob
import math
from collections.abc import Container, Iterable
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from secagg.crypto.hashing import digest
from secagg.filters.catalogue import NO_FILTER
from secagg.filters.plugins import Options
from secagg.identity.evidence import EVERYONE, Requirements
from secagg.identity.revocation import Fingerprint
from secagg.identity.tokens import Subject
from secagg.protocol.schemes.traits import TRAITS, SchemeName, Traits
from secagg.protocol.wire import MAX_SITES, BySite, Name, Record, is_unset
from secagg.tensors.running_statistics import COUNTERS, MEANS, VARIANCES, matches

COORDINATOR = "coordinator"
REFEREE = "referee"
RELAY = "relay"  # a role, and not a name
SITES = "sites"  # as the name of a judge: the jury
PLAN_LABEL = "plan"
WEIGHT_KEY = "num-examples"
MIN_WEIGHT = 2.0**-64
MAX_WEIGHT = 2.0**64
_LONGEST = 1000
_MOST_AT_16_BITS = 128
_MOST_JURORS = 33

JudgeChoice = Literal["sites", "coordinator"]
_Rounds = Annotated[int, Field(ge=1, le=_LONGEST)]
Kilometres = Annotated[int, Field(ge=1, le=1_000_000)]
Weight = Annotated[float, Field(ge=MIN_WEIGHT, le=MAX_WEIGHT)]


class PlannedSite(Record):
    """A site in the plan: its organisation, and its weight if that is declared."""

    organisation: Name
    weight: Weight | None = None


class Quarantine(Record):
    """When a site that keeps being rejected is kept out, and for how long, all in rounds."""

    strikes: Annotated[int, Field(ge=0, le=_LONGEST)] = 3  # 0 turns quarantine off
    window: _Rounds = 5
    rounds: _Rounds = 5
    probation: Annotated[int, Field(ge=0, le=_LONGEST)] = 5

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if self.strikes > self.window:
            raise ValueError(f"{self.strikes} strikes cannot fall within a window of {self.window}")
        return self


class Filter(Record):
    """The rule that judges updates, and what follows from its rejections."""

    rule: str = "auto"
    options: Options = {}
    enforce: bool = True
    quarantine: Quarantine = Quarantine()
    # Patterns of tensors' names, beyond PyTorch's own for batch norm.
    variances: list[str] = Field([], exclude_if=is_unset)
    statistics: list[str] = Field([], exclude_if=is_unset)


class Privacy(Record):
    """The budget for differential privacy, and the clipping and noise that meet it."""

    epsilon: Annotated[float, Field(gt=0, le=1000)]
    delta: Annotated[float, Field(ge=1e-30, lt=1)]
    clip: Annotated[float, Field(ge=2.0**-40, le=2.0**40)]
    noise: Annotated[float, Field(ge=2.0**-20, le=2.0**40)]  # over the most that a site can add


class Plan(Record):
    """What every organisation signs: who takes part, how updates are hidden and how judged.

    Each party has its own verified copy, so nothing that the coordinator sends can change it.
    """

    format: Literal[1, 2] = 1  # under a filter, 2 has sites reveal more: see `grouped`
    federation: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    coordinator: Name  # its organisation
    referee: Name | None = None  # likewise
    sites: BySite[PlannedSite]
    relays: BySite[Name] = Field({}, exclude_if=lambda relays: not relays)  # their organisations
    jury: Literal[True] | None = Field(None, exclude_if=is_unset)  # whether the sites judge
    scheme: SchemeName = "mask"
    tagged: Literal[True] | None = Field(None, exclude_if=is_unset)  # so a key holder cannot cheat
    bits: Literal[16, 32] = 32
    filter: Filter = Filter()
    colluders: Annotated[int, Field(ge=0, le=MAX_SITES)] = 1
    min_sites: int
    trust_weights: bool = False  # whatever weight a site announces counts as declared
    weight_key: str = WEIGHT_KEY  # the one training metric that leaves a site in the clear
    max_scalars: Annotated[int, Field(ge=0)] = 64
    max_km: Kilometres | None = Field(None, exclude_if=is_unset)  # from the coordinator to a site
    privacy: Privacy | None = None
    evidence: Requirements = {}
    roots: dict[Name, Fingerprint] = {}  # by organisation; signing the plan vouches for them
    experiment: dict[str, JsonValue] | None = None  # what is trained, in a config's keys

    @model_validator(mode="after")
    def _can_hide_a_site(self) -> Self:
        fewest = self.colluders + 2
        if len(self.sites) < fewest:
            raise ValueError(
                f"sites: {len(self.sites)} cannot hide an update when colluders is "
                f"{self.colluders}; it takes at least {fewest}"
            )
        if not fewest <= self.min_sites <= len(self.sites):
            raise ValueError(
                f"min_sites: must be from {fewest} (colluders + 2) to {len(self.sites)} (all sites)"
            )
        if self.sites.keys() & {COORDINATOR, REFEREE}:
            raise ValueError(f"sites: the names {COORDINATOR!r} and {REFEREE!r} are reserved")
        if self.traits.key_holder and not self.referee:
            raise ValueError(f"referee: {self.traits.title} needs one, to hold the key")
        if self.tagged and not self.traits.key_holder:
            raise ValueError(f"tagged: under {self.traits.title} nobody holds a key")
        if self.referee in (self.coordinator, *(site.organisation for site in self.sites.values())):
            raise ValueError("referee: its organisation may run neither a site nor the coordinator")
        if self.bits == 16 and (self.filtered or self.privacy):
            raise ValueError(
                "bits: 16 cannot go with a filter or noise, which needs the headroom: use the rule "
                '"none" and no privacy, or 32 bits'
            )
        if self.bits == 16 and len(self.sites) > _MOST_AT_16_BITS:
            raise ValueError(
                f"bits: 16 leaves too few for each site unless there are at most {_MOST_AT_16_BITS}"
            )
        if self.privacy and len({site.weight is None for site in self.sites.values()}) > 1:
            raise ValueError("privacy: declare the weight of every site, or of none")
        if unknown := sorted(self.evidence.keys() - {EVERYONE, *self.organisations}):
            raise ValueError(f"evidence: there is no organisation {unknown[0]!r}")
        return self

    @model_validator(mode="after")
    def _can_seat_its_jury(self) -> Self:
        if self.jury and self.referee:
            raise ValueError("judge: a plan with a referee is judged by the referee")
        if self.jury and self.seats < self.fewest_jurors:
            raise ValueError(
                f"judge: a jury needs sites of {self.fewest_jurors} organisations when colluders "
                f"is {self.colluders}, and there are {self.seats}: choose another judge"
            )
        return self

    @model_validator(mode="after")
    def _can_use_its_relays(self) -> Self:
        if self.relays and self.scheme != "mask":
            raise ValueError(f'relays: they need the scheme "mask", and not "{self.scheme}"')
        if self.referee in self.relays.values():
            raise ValueError("relays: the referee's organisation may run none")
        if taken := sorted(self.relays.keys() & {COORDINATOR, REFEREE, *self.sites}):
            raise ValueError(f"relays: the name {taken[0]!r} is reserved, or is a site's")
        # The roster holds both, and messages are bounded by its size.
        most = min(len(self.sites), MAX_SITES - len(self.sites))
        if self.relays and len(self.relays) > most:
            raise ValueError(f"relays: {len(self.sites)} sites can have at most {most}")
        return self

    @property
    def audience(self) -> str:
        return f"urn:secagg:federation:{self.federation}"

    @property
    def filtered(self) -> bool:
        return self.filter.rule != NO_FILTER

    @property
    def grouped(self) -> bool:
        """Whether statistics have a sketch of their own, and sites announce each tensor's size.

        Those who signed a plan in format 1 agreed to neither. Under privacy no size is announced.
        """
        return self.format > 1 and self.filtered and not self.privacy

    @property
    def variances(self) -> tuple[str, ...]:
        """The patterns of the names of tensors that hold variances."""
        return (VARIANCES, *self.filter.variances)

    @property
    def statistics(self) -> tuple[str, ...]:
        """The patterns of the names of the other running statistics."""
        return (MEANS, *self.filter.statistics)

    @property
    def restrained(self) -> bool:
        """Whether the model is kept finite, and its variances positive."""
        return self.filtered or self.privacy is not None

    def counts_forwards(self, name: str) -> bool:
        """Return whether the tensor is a counter that may never move backwards."""
        return self.format > 1 and self.filtered and matches(name, [COUNTERS])

    def takes_no_step(self, name: str) -> bool:
        """Return whether the tensor is a statistic or a counter, which a strategy only averages."""
        patterns = (*self.variances, *self.statistics, COUNTERS)
        return self.format > 1 and self.filtered and matches(name, patterns)

    @property
    def opens_histograms(self) -> bool:
        """Whether its sums count a table's rows in narrow bins, as trees and statistics do."""
        model = (self.experiment or {}).get("model")
        return isinstance(model, dict) and model.get("kind", "network") != "network"

    @property
    def most_weight(self) -> float:
        """What all sites together can count for. Only a filter holds them to declared weights."""
        declared = sum(site.weight or math.inf for site in self.sites.values())
        return declared if self.filtered and not self.trust_weights else math.inf

    @property
    def traits(self) -> Traits:
        return TRAITS[self.scheme]

    @property
    def judge(self) -> str:
        """The name of the judge, which decides whose updates are accepted."""
        if self.referee:
            return REFEREE
        return SITES if self.jury and self.filtered else COORDINATOR

    @property
    def seats(self) -> int:
        """How many organisations run a site. Each can have one seat on a jury."""
        return len({site.organisation for site in self.sites.values()})

    @property
    def fewest_jurors(self) -> int:
        """The smallest jury that can multiply shares."""
        return 2 * self.jury_degree(0) + 1

    @property
    def steady_jurors(self) -> int:
        """The smallest jury that outvotes any one hostile juror, or does without an absent one."""
        return 3 * self.jury_degree(0) + 2

    @property
    def most_jurors(self) -> int:
        return max(_MOST_JURORS, self.steady_jurors)

    def outvoted(self, jurors: int) -> int:
        """Return how many liars such a jury outvotes, if all of it answers."""
        degree = self.jury_degree(jurors)
        return max(0, min(degree, jurors - 3 * degree - 1))

    def jury_degree(self, jurors: int) -> int:
        """Return the most members of such a jury whose shares together say nothing of a sketch."""
        return max(1, self.colluders, (jurors - 1) // 4)

    @property
    def members(self) -> tuple[str, ...]:
        """Everyone who can be on the roster."""
        return (*self.sites, *[REFEREE] * bool(self.referee), *self.relays)

    @property
    def organisations(self) -> list[str]:
        return sorted({self.subject(name).organisation for name in (COORDINATOR, *self.members)})

    def partners(self, name: str, roster: Container[str]) -> set[str]:
        """Those with whom `name` needs a pair secret."""
        paired = name in self.sites and self.traits.pair_secrets
        return set(self.ordered(roster)) - {name} if paired else set()

    def subject(self, name: str) -> Subject:
        if name == COORDINATOR:
            return Subject(self.coordinator, "coordinator", name)
        if name == REFEREE and self.referee:
            return Subject(self.referee, "referee", name)
        if name in self.relays:
            return Subject(self.relays[name], "relay", name)
        return Subject(self.sites[name].organisation, "site", name)

    def for_round(self, tally: bool) -> Self:
        """Return the plan as it holds for one round. A tally has no filter, and 32 bits."""
        return self.replace(filter=self.filter.replace(rule=NO_FILTER), bits=32) if tally else self

    def with_statistics(self, names: Iterable[str]) -> Self:
        """Return a draft in which the tensors of these exact names are running statistics too."""
        more = [glob.escape(name) for name in names if not self.takes_no_step(name)]
        named = self.filter.replace(statistics=[*self.filter.statistics, *more])
        return self.replace(filter=named) if self.grouped else self

    def organisation_of(self, name: str) -> str | None:
        return self.subject(name).organisation if name in (COORDINATOR, *self.members) else None

    def names(self, subject: Subject) -> bool:
        return bool(self.organisation_of(subject.name)) and self.subject(subject.name) == subject

    def ordered(self, names: Container[str]) -> tuple[str, ...]:
        return tuple(name for name in self.sites if name in names)

    def quorum(self, cohort: int) -> int:
        # Two quorums share an honest site, and an honest site confirms only one verdict.
        return (cohort + self.colluders) // 2 + 1


def plan_digest(text: bytes) -> bytes:
    return digest(PLAN_LABEL, text)
