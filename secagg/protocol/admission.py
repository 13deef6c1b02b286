"""Which sets of sites may be opened. Sites check one; the coordinator looks for the largest."""

import statistics
from collections.abc import Collection, Sequence

from secagg.protocol import graph
from secagg.protocol.policy import exposed_share
from secagg.protocol.terms import Terms


def objection(terms: Terms, accepted: Collection[str]) -> tuple[str, str] | None:
    """Return a member whom a sum over `accepted` would not protect, and why, if there is one."""
    members = terms.plan.ordered(set(accepted))
    colluders = terms.plan.colluders
    if found := _loosely_joined(terms, members):
        return found
    strictest = max(members, key=lambda site: terms.announcements[site].limits.min_sites)
    if (fewest := terms.announcements[strictest].limits.min_sites) > len(members):
        return strictest, f"its policy needs {fewest} sites, and there are {len(members)}"
    weights = {site: terms.weights[site] for site in members}
    for site in members:
        # Its rows would count as fractions, which tell them from the others' whole ones.
        if terms.plan.opens_histograms and weights[site] != terms.announcements[site].weight:
            return site, (
                f"its weight is capped at {weights[site]:g}, which would show its rows in a "
                "histogram: its organisation must declare a weight of at least its rows"
            )
        limit = terms.announcements[site].limits.max_share
        if limit < 1 and (share := exposed_share(weights, site, colluders)) > limit:
            return site, f"its policy allows it {limit:.0%} of the weight, and it has {share:.0%}"
    return None


def _loosely_joined(terms: Terms, members: Sequence[str]) -> tuple[str, str] | None:
    """The set must stay connected without any `colluders` of it, or a part's sum would show."""
    colluders, inside = terms.plan.colluders, set(members)
    edges = {site: [each for each in terms.neighbours(site) if each in inside] for site in members}
    if terms.ring:
        apart = graph.stranded(edges, colluders)
        return (apart[0], "shares a mask with too few of the others") if apart else None
    needed = (len(members) + colluders) // 2  # with this many neighbours each, it does
    loneliest = min(members, key=lambda site: len(edges[site]))
    if (found := len(edges[loneliest])) < needed:
        return loneliest, f"shares a secret with {found} sites, and needs {needed}"
    return None


def prune(terms: Terms, candidates: Collection[str]) -> dict[str, str]:
    """Return the sites to leave out, and why, so that one site's limits cost only that site."""
    left_out: dict[str, str] = {}
    remaining = set(candidates)
    while len(remaining) >= terms.plan.min_sites and (found := objection(terms, remaining)):
        site, left_out[site] = found
        remaining.remove(site)
    return left_out


def odd_settings(terms: Terms) -> dict[str, str]:
    given = {site: said.settings for site, said in terms.announcements.items()}
    usual = statistics.mode(given.values())
    return {
        site: "its run config is not the other sites'" for site in given if given[site] != usual
    }
