"""The policy that a site keeps on its own disk, and that nothing from the server can change."""

from typing import Annotated, Literal

from pydantic import Field

from secagg.errors import Declined
from secagg.protocol.plan import Plan
from secagg.protocol.wire import MAX_SITES, Record


class Limits(Record):
    """On the accepted set. The site announces them, since its peers must enforce them too."""

    min_sites: Annotated[int, Field(ge=0, le=MAX_SITES)] = 0
    max_share: Annotated[float, Field(gt=0, le=1)] = 1.0


class Policy(Limits):
    format: Literal[1] = 1
    organisations: list[str] | None = None
    schemes: list[Literal["mask", "ckks"]] | None = None
    require_referee: bool = False
    max_rounds: Annotated[int, Field(gt=0)] | None = None
    share_scores: bool = True

    @property
    def limits(self) -> Limits:
        return Limits(min_sites=self.min_sites, max_share=self.max_share)

    def require_allows(self, plan: Plan, name: str) -> None:
        if self.organisations is not None:
            trusted = {*self.organisations, plan.subject(name).organisation}
            if strangers := [each for each in plan.organisations if each not in trusted]:
                raise Declined(f"its policy does not trust {strangers[0]}, who is in the plan")
        if self.schemes is not None and plan.scheme not in self.schemes:
            raise Declined(f"its policy does not allow the scheme {plan.scheme!r}")
        if self.require_referee and not plan.referee:
            raise Declined("its policy requires a referee, and the plan has none")
