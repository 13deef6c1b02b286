"""The policy that a site keeps on its own disk, and that nothing from the server can change."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from secagg.errors import Declined
from secagg.identity.evidence import EVERYONE, Requirements, allowed_kinds
from secagg.protocol.plan import Plan
from secagg.protocol.schemes.traits import SchemeName
from secagg.protocol.wire import MAX_SITES, Record, is_unset


class Limits(Record):
    """What a site requires of the accepted set. It announces this, so that peers enforce it."""

    min_sites: Annotated[int, Field(ge=0, le=MAX_SITES)] = 0
    max_share: Annotated[float, Field(gt=0, le=1)] = 1.0


class Attestation(Record):
    """How the party gets its own tokens."""

    issuer: str
    kind: Literal["software", "tpm", "vendor"] = "software"
    tcti: str = "device:/dev/tpmrm0"
    certificate: str | None = None  # the TPM's endorsement certificate, if it does not hold one
    command: list[str] = []


class Reading(Record):
    """How a table was saved, where the file itself leaves that open."""

    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    header: Annotated[int, Field(ge=1)] | None = None  # its line
    names: list[str] = Field([], exclude_if=is_unset)  # of the columns, if it has no header
    encoding: str = "utf-8"
    missing: list[str] = []  # more spellings of an empty cell


class Policy(Limits):
    """A party's own conditions for taking part, and where its files are: its policy.toml."""

    format: Literal[1] = 1
    organisations: list[str] | None = None
    schemes: list[SchemeName] | None = None
    judges: list[Literal["sites", "referee", "coordinator"]] | None = None
    require_referee: bool = False
    max_rounds: Annotated[int, Field(gt=0)] | None = None
    max_repeats: Annotated[int, Field(ge=0)] | None = None
    share_scores: bool = True
    share_histograms: bool = False
    max_clear_scalars: Annotated[int, Field(ge=0)] = 100_000
    answer_unsigned: bool = False
    reproducible: bool = False
    mark: str | None = None
    max_epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None
    delta: Annotated[float, Field(ge=1e-30, lt=1)] = 1e-5
    evidence: Requirements = {}
    attestation: Attestation | None = None
    data: str | None = None
    shared_data: str | None = None
    reading: Reading | None = None
    init: str | None = None
    code: list[str] | None = None

    @property
    def limits(self) -> Limits:
        return Limits(min_sites=self.min_sites, max_share=self.max_share)

    @property
    def has_budget(self) -> bool:
        """Whether it sets a limit that the site uses up, and that a rollback would refund."""
        limits = {"max_rounds", "max_repeats", "max_epsilon", "max_clear_scalars"}
        return bool(limits & self.model_fields_set)

    def require_allows(self, plan: Plan, name: str) -> None:
        if self.organisations is not None:
            trusted = {*self.organisations, plan.subject(name).organisation}
            if strangers := [each for each in plan.organisations if each not in trusted]:
                raise Declined(f"its policy does not trust {strangers[0]}, who is in the plan")
        # A misspelt name would otherwise require nothing of the organisation that was meant.
        if unknown := sorted(self.evidence.keys() - {EVERYONE, *plan.organisations}):
            raise Declined(f"its policy wants evidence of {unknown[0]!r}, who is not in the plan")
        if self.schemes is not None and plan.scheme not in self.schemes:
            raise Declined(f"its policy does not allow the scheme {plan.scheme!r}")
        if self.judges is not None and plan.filtered and plan.judge not in self.judges:
            raise Declined(f"its policy does not allow the {plan.judge} as judge")
        if self.max_epsilon and (plan.privacy is None or plan.filtered or plan.traits.key_holder):
            raise Declined(
                "its policy requires differential privacy, under masks and with no filter"
            )
        if plan.opens_histograms and not self.share_histograms:
            raise Declined(
                "the plan opens histograms of all sites' rows, and its policy lacks "
                "share_histograms = true"
            )
        if self.require_referee and not plan.referee:
            raise Declined("its policy requires a referee, and the plan has none")

    def require_evidence_suffices(self, plan: Plan) -> None:
        for organisation in plan.organisations:
            wanted = allowed_kinds(self.evidence, organisation)
            if not set(wanted) & set(given := allowed_kinds(plan.evidence, organisation)):
                raise Declined(
                    f"its policy takes only {' or '.join(wanted)} evidence from {organisation}, "
                    f"and the plan only {' or '.join(given)}"
                )

    def require_another_round(self, begun: int) -> None:
        if self.max_rounds and begun >= self.max_rounds:
            raise Declined(f"its policy allows {self.max_rounds} rounds, and it has begun them all")

    def require_can_be_met(self, plan: Plan, name: str) -> None:
        """Whether its limits hold even with every site there, as far as the plan's weights tell."""
        if self.min_sites > len(plan.sites):
            raise Declined(
                f"its policy needs {self.min_sites} sites, and the plan has {len(plan.sites)}"
            )
        weights = {site: each.weight for site, each in plan.sites.items() if each.weight}
        if (
            len(weights) == len(plan.sites)
            and (share := exposed_share(weights, name, plan.colluders)) > self.max_share
        ):
            raise Declined(
                f"its policy allows it {self.max_share:.0%} of the weight, and it has {share:.0%}"
            )


def exposed_share(weights: Mapping[str, float], site: str, colluders: int) -> float:
    """Return a site's share of the weight, once the heaviest `colluders` are taken away."""
    others = sorted((weight for name, weight in weights.items() if name != site), reverse=True)
    return weights[site] / (weights[site] + sum(others[colluders:]))
