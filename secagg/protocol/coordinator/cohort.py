"""Who is asked to train in a round, who goes on to upload, and whether that takes a trip."""

from collections.abc import Collection

from secagg.protocol import messages as say
from secagg.protocol.admission import objection, odd_settings, prune
from secagg.protocol.coarseness import coarseners
from secagg.protocol.coordinator.directory import Directory
from secagg.protocol.coordinator.ledger import Ledger, Reputation
from secagg.protocol.early import obstacle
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
            reasons[site] = penalties.notice
        elif not directory.sites[site].member.lasts(party.clock()):
            reasons[site] = Reason("its token is about to expire", Cause.ABSENT)
    return reasons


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
        left_out = odd_settings(terms) | too_large or prune(terms, announced)
        if not (left_out := left_out or coarseners(terms, announced)):
            break
        ledger.strike(too_large)
        ledger.exclude(left_out, Cause.REJECTED)
        announced = {site: entry for site, entry in announced.items() if site not in left_out}
    for site, weight in terms.weights.items():
        if weight != (claimed := terms.announcements[site].weight):
            why = "as the plan declares" if plan.sites[site].weight else "the cap on a claim"
            remedy = (
                f"have its organisation run `secagg org enrol ROOT {site}.request.json "
                f"--weight {claimed:.15g}`, then propose a new plan"
                if plan.experiment
                else "pass the sites' weights as `weights=` to `provision`, with a new folder"
            )
            ledger.warn(
                f"{site} claimed a weight of {claimed:g} and counts as {weight:g}, {why}; "
                f"if the claim is true, {remedy}"
            )
    if plan.filtered:
        ledger.warn(*JUDGES[plan.judge].warnings(terms))


def choose_way(ledger: Ledger) -> None:
    """Let the early uploads stand if the whole cohort made one and the terms allow it."""
    early, cohort = set(ledger.answered(Step.UPLOAD)), ledger.terms.cohort
    stand = not obstacle(ledger.terms)
    if stand and (late := [site for site in cohort if site not in early]):
        ledger.warn(f"all sites upload a second time, since {', '.join(late)} did not do so early")
        stand = False
    # Early masks are among all who were asked, so absent sites can leave gaps in their ring.
    stand = stand and not objection(ledger.if_early().terms, cohort)
    ledger.forget(Step.UPLOAD, early - set(cohort) if stand else ledger.state.setup.train.cohort)
    ledger.change(setup=ledger.state.setup.replace(early=stand))
