"""When a site may upload before the others have announced, and when such uploads may be opened.

A site that has uploaded cannot protect itself by refusing, since the others can recover its seeds.
So every party checks the terms for every site, before anything follows from those uploads.
"""

from secagg.protocol.plan import Plan
from secagg.protocol.terms import Terms


def allows_early(plan: Plan) -> bool:
    """Under privacy, a round that too few sites answer would use up the others' budgets."""
    return plan.traits.pair_secrets and not plan.privacy


def may_upload(terms: Terms, site: str) -> bool:
    """Return whether the proposed terms hold one site's update. `terms` has it alone."""
    said, proposal = terms.announcements[site], terms.proposal
    weight, own = proposal.weights[site], {name: each.size for name, each in said.metrics.items()}
    # Under a filter a weight may be capped.
    weighs = weight == said.weight or (terms.plan.filtered and weight < said.weight)
    if said.waits or said.unpaired or not weighs or not proposal.metrics.items() <= own.items():
        return False
    if len(scales := proposal.factors) != len(terms.ranges):
        return False
    pairs = zip(terms.ranges, scales, strict=True)
    return all(each.holds(terms.weights, scale) for each, scale in pairs)


def obstacle(terms: Terms) -> str | None:
    """Return why the early uploads cannot stand, given the terms that the announcements make."""
    if not (terms.proposal.weights and allows_early(terms.plan)):
        return "it invited none"
    if not terms.weights.items() <= terms.proposal.weights.items():
        return "the announcements give other weights"
    if not terms.proposal_suits:
        return "the announcements need other scales or metrics"
    return None
