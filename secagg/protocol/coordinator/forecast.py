"""The terms that the coordinator proposes for a round: those that the last sums imply."""

import math
from typing import Self

from secagg.crypto.hashing import sha256
from secagg.protocol.early import allows_early
from secagg.protocol.messages import Proposal, Train
from secagg.protocol.party import Party
from secagg.protocol.terms import Announced, RoundSetup, Terms
from secagg.protocol.wire import MAX_ITEMS, Record


class Forecast(Record):
    """Each site's latest announcement in a sum of one kind that was opened."""

    subject: bytes = b""  # the digest of the tensors that were summed
    announced: dict[str, Announced] = {}

    def after(self, setup: RoundSetup) -> Self:
        subject = _subject(setup.train)
        earlier = self.announced if subject == self.subject else {}
        return self.replace(subject=subject, announced=earlier | setup.announced)

    def proposal(self, party: Party, train: Train) -> Proposal | None:
        """Return the terms to propose. Only the weights depend on the scheme."""
        plan = party.plan.for_round(train.tally)
        known = self.subject == _subject(train) and self.announced.keys() >= set(train.cohort)
        # At 16 bits there is no precision to spare.
        if not known or len(train.cohort) < plan.min_sites or plan.bits == 16:
            return None
        announced = {site: self.announced[site] for site in train.cohort}
        setup = RoundSetup(train=train, train_digest=b"", announced=announced)
        terms = Terms(party.plan, party.plan_digest, setup)
        if len(terms.ranges) > MAX_ITEMS:
            return None
        unpaired = {peer for said in terms.announcements.values() for peer in said.unpaired}
        waits = any(said.waits for said in terms.announcements.values())
        early = allows_early(plan) and unpaired.isdisjoint(train.cohort) and not waits
        return Proposal(
            scales=tuple(round(math.log2(r.with_headroom(terms.weights))) for r in terms.ranges),
            metrics=terms.metric_sizes,
            weights=terms.weights if early else {},
        )


def carried_over(proposal: Proposal | None) -> Proposal | None:
    """Return the proposal for a round that is repeated: the same scales, and no early uploads."""
    return proposal and proposal.replace(weights={})


def _subject(train: Train) -> bytes:
    return sha256(repr(train.tensors).encode())
