"""Which sites are asked to train, and which of those go on to upload."""

from collections.abc import Collection

from secagg.protocol import messages as say
from secagg.protocol.admission import odd_settings, prune
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.coordinator.ledger import Ledger, Reputation
from secagg.protocol.judges.catalogue import JUDGES
from secagg.protocol.judges.verdict import outsized
from secagg.protocol.party import Party
from secagg.protocol.reasons import Cause, Reason
from secagg.protocol.steps import Step
from secagg.protocol.terms import Announced


def kept_out(
    party: Party, directory: Directory, reputation: Reputation, round_: int, wanted: Collection[str]
) -> dict[str, Reason]:
    """Return the wanted sites that are not asked to train in this round, with the reasons."""
    reasons = {}
    for site in wanted:
        if (penalties := reputation.penalties.get(site)) and penalties.is_out(round_):
            reasons[site] = Reason(penalties.notice, Cause.KEPT_OUT)
        elif not directory.sites[site].member.lasts(party.clock()):
            reasons[site] = Reason("its token is about to expire", Cause.ABSENT)
    available = set(wanted) - reasons.keys()
    benched = available - reputation.search.choose(available, party.plan.min_sites)
    searching = Reason("left out, to find the site that spoiled a round", Cause.KEPT_OUT)
    return reasons | dict.fromkeys(benched, searching)


def settle_cohort(ledger: Ledger) -> None:
    """Fix the round's terms, on the announcements of the sites that may go on to upload."""
    plan = ledger.party.plan
    announced = {
        site: Announced(announcement=said, digest=ledger.signed(Step.TRAIN, site).digest)
        for site, said in ledger.replies(say.Announcement).items()
    }
    # Leaving a site out moves the medians and shares, so look again until nobody else goes.
    while True:
        ledger.require_minimum(announced, "can take part")
        ledger.change(setup=ledger.state.setup.replace(announced=announced))
        terms = ledger.terms
        too_large = outsized(terms) if plan.filtered else {}
        if not (left_out := odd_settings(terms) | too_large or prune(terms, announced)):
            break
        ledger.strike(too_large)
        ledger.exclude(left_out, Cause.REJECTED)
        announced = {site: entry for site, entry in announced.items() if site not in left_out}
    for site, weight in terms.weights.items():
        if weight != (claimed := terms.announcements[site].weight):
            ledger.warn(
                f"{site} claimed a weight of {claimed:g} and counts as {weight:g}; "
                "only a weight that the plan declares counts in full"
            )
    if plan.filtered:
        ledger.warn(*JUDGES[plan.judge].warnings(terms.layout.float_size))
