"""Which sites are asked to train, and which of those go on to upload."""

from collections.abc import Collection

from secagg.protocol import messages as say
from secagg.protocol.admission import odd_settings, prune
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.coordinator.ledger import Ledger, Reputation
from secagg.protocol.judging import outsized
from secagg.protocol.party import Party
from secagg.protocol.steps import Step
from secagg.protocol.terms import Announced
from secagg.tensors import sketch

_FEW_PARAMETERS = 4 * sketch.SIZE


def kept_out(
    party: Party, directory: Directory, reputation: Reputation, round_: int, wanted: Collection[str]
) -> dict[str, str]:
    reasons = {}
    for site in wanted:
        if (standing := reputation.standings.get(site)) and standing.is_out(round_):
            reasons[site] = standing.notice
        elif not directory.sites[site].member.lasts(party.clock()):
            reasons[site] = "its token is about to expire"
    available = set(wanted) - reasons.keys()
    benched = available - reputation.search.choose(available, party.plan.min_sites)
    return reasons | dict.fromkeys(benched, "left out, to find the site that spoiled a round")


def settle_cohort(ledger: Ledger) -> tuple[str, ...]:
    plan = ledger.party.plan
    announced = {
        site: Announced(announcement=said, digest=ledger.signed(Step.TRAIN, site).digest)
        for site, said in ledger.replies(say.Announcement).items()
    }
    # Leaving a site out moves the medians and shares, so look again until nobody else goes.
    while True:
        ledger.require_minimum(announced, "can take part")
        ledger.change(opening=ledger.state.opening.replace(announced=announced))
        terms = ledger.terms
        too_large = outsized(terms) if plan.filtered else {}
        if not (left_out := odd_settings(terms) | too_large or prune(terms, announced)):
            break
        ledger.strike(too_large)
        ledger.exclude(left_out)
        announced = {site: entry for site, entry in announced.items() if site not in left_out}
    for site, weight in terms.weights.items():
        if weight != (claimed := terms.announcements[site].weight):
            ledger.warn(
                f"{site} claimed a weight of {claimed:g} and counts as {weight:g}; "
                "only a weight that the plan declares counts in full"
            )
    if plan.filtered and not plan.referee and terms.layout.float_size <= _FEW_PARAMETERS:
        ledger.warn(
            f"with only {terms.layout.float_size} parameters, a sketch shows the coordinator much "
            "or all of a site's update: use a referee"
        )
    return terms.cohort
