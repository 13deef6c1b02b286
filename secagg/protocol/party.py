"""What a party brings to a run from its own disk: its key, its token, the plan, whom it trusts."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from secagg.crypto.signing import SigningKey, VerifyingKey
from secagg.errors import VerificationError
from secagg.identity.evidence import require_kind
from secagg.identity.revocation import RevocationList
from secagg.identity.tokens import Identity, verify_token
from secagg.protocol.messages import Introduction, Train
from secagg.protocol.plan import Plan
from secagg.protocol.policy import Policy
from secagg.protocol.wire import Scope, Signed

_Introduction = TypeVar("_Introduction", bound=Introduction)


@dataclass(frozen=True)
class Gatekeeper:
    """Verifies tokens against a plan's roots, for a party or for an auditor."""

    plan: Plan
    plan_digest: bytes
    roots: Mapping[str, VerifyingKey]
    policy: Policy | None = None

    def verify_token(self, token: str, name: str, now: float) -> Identity:
        subject = self.plan.subject(name)
        root = self.roots[subject.organisation]
        identity = verify_token(token, root, subject, self.plan.audience, now)
        evidence, organisation = identity.evidence, subject.organisation
        require_kind(evidence, self.plan.evidence, organisation, "the plan")
        if self.policy:
            require_kind(evidence, self.policy.evidence, organisation, "the policy")
        return identity

    def identify(
        self, kind: type[_Introduction], signed: Signed, name: str, scope: Scope, now: float
    ) -> tuple[_Introduction, Identity]:
        """Verify that `name` made an introduction with the key that its token names."""
        sites = len(self.plan.sites)
        identity = self.verify_token(kind.peek(signed, sites).token, name, now)
        introduction = kind.verify(signed, identity.key, name, scope, sites)
        if introduction.plan != self.plan_digest:
            raise VerificationError("it follows another plan")
        return introduction, identity


@dataclass(frozen=True)
class Party:
    """A site, the coordinator or the referee, with the credentials from its own folder."""

    name: str
    key: SigningKey
    token: str = field(repr=False)
    plan: Plan
    plan_digest: bytes
    roots: Mapping[str, VerifyingKey]
    revocations: Mapping[str, RevocationList]
    policy: Policy = field(default_factory=Policy)
    clock: Callable[[], float] = time.time

    @property
    def site_count(self) -> int:
        return len(self.plan.sites)

    def in_round(self, train: Train) -> "Party":
        return replace(self, plan=self.plan.for_round(train.tally))

    @property
    def gate(self) -> Gatekeeper:
        return Gatekeeper(self.plan, self.plan_digest, self.roots, self.policy)
