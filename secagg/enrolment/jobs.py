"""Jobs: the plans that bulletins propose, and who has approved or cancelled each."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from secagg.enrolment.public_files import Bulletin, Proposal
from secagg.errors import ConfigError
from secagg.protocol.plan import Plan, plan_digest

_CODE_BYTES = 20  # whoever makes two plans to show to different sites needs a collision: 2^80 tries


def plan_code(text: bytes) -> str:
    """Return the code that people compare. A plan names every root, so it covers those too."""
    letters = base64.b32encode(plan_digest(text)[:_CODE_BYTES]).decode().lower()
    return "-".join(re.findall("....", letters))


def is_code_of(text: bytes, typed: str) -> bool:
    """Return whether `typed` is the plan's whole code, in either case and however it is spaced."""
    return re.sub(r"[\s-]", "", typed.lower()) == plan_code(text).replace("-", "")


def unconfirmed(own: Bulletin, plan: Plan) -> dict[str, str]:
    """Return the plan's roots that an organisation has yet to confirm, each with a warning.

    It has confirmed the root that has that name in the last plan by which it still stands.
    """
    known = {own.name: own.fingerprint}
    for signed in own.signed_plans:
        known |= _parsed(signed.plan).roots
    return {
        name: f"{name} has CHANGED its root." if name in known else f"{name} is new to you."
        for name, root in plan.roots.items()
        if known.get(name) != root
    }


def named_by(plan: Plan, bulletins: Mapping[str, Bulletin]) -> dict[str, Bulletin]:
    """Return the bulletins that come from the plan's own roots."""
    return {
        name: bulletin
        for name, bulletin in bulletins.items()
        if bulletin.fingerprint == plan.roots.get(name)
    }


@dataclass(frozen=True)
class Job:
    """A proposed plan, and what the organisations that it names have said of it."""

    name: str
    text: bytes
    plan: Plan
    proposer: str
    made: int
    awaited: list[str]  # the organisations that have yet to approve
    cancelled_by: list[str]

    @classmethod
    def unlisted(cls, text: bytes) -> "Job":
        """Return the job of a plan that was signed, and whose proposal is not at hand."""
        return cls("job", text, _parsed(text), proposer="", made=0, awaited=[], cancelled_by=[])

    @property
    def id(self) -> str:
        return self.plan.federation[:8]

    @property
    def key(self) -> str:
        """Unlike the id, which the proposer chooses, this is never the same for two plans."""
        return plan_digest(self.text).hex()

    @property
    def is_approved(self) -> bool:
        return not self.awaited and not self.cancelled_by


def jobs_in(bulletins: Mapping[str, Bulletin]) -> list[Job]:
    """Return the jobs in the order in which they were proposed."""
    proposed = [(each, name) for name, own in bulletins.items() for each in own.proposals]
    jobs: dict[bytes, Job] = {}
    for proposal, proposer in sorted(proposed, key=lambda pair: (pair[0].made, pair[1])):
        with suppress(ValueError, ConfigError):  # one bad proposal must not hide the others
            jobs.setdefault(proposal.plan, _job(proposal, proposer, bulletins))
    return list(jobs.values())


_parsed = lru_cache(maxsize=256)(Plan.model_validate_json)  # services look at the jobs often


def _job(proposal: Proposal, proposer: str, bulletins: Mapping[str, Bulletin]) -> Job:
    text = proposal.plan
    plan = _parsed(text)
    parties = named_by(plan, bulletins)
    if proposer not in parties or sorted(plan.roots) != plan.organisations:
        raise ConfigError("only an organisation that has a part in a plan can propose it")
    signers = [name for name, each in parties.items() if each.signed(text)]
    return Job(
        name=proposal.name,
        text=text,
        plan=plan,
        proposer=proposer,
        made=proposal.made,
        awaited=[name for name in plan.organisations if name not in signers],
        cancelled_by=[name for name, each in parties.items() if each.has_cancelled(text)],
    )
