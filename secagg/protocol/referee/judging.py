"""How the referee reaches a verdict: it verifies what each site signed, and unseals the rest."""

from collections.abc import Collection

from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.judges.verdict import Submission, decide
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.referee.state import RefereeRound, Sealed, Unsealed
from secagg.protocol.revocations import Revocations
from secagg.protocol.schemes.interface import RefereePart
from secagg.protocol.terms import RoundSetup, Terms
from secagg.tensors import sketch


def judge(round_: RefereeRound, scheme: RefereePart, request: say.VerdictRequest) -> say.Verdict:
    """Return the verdict, and note in the round's state what it allows."""
    party, session, state = round_.party, round_.session, round_.state
    train = session.verify_coordinator(party, say.Train, request.train, request.scope)
    session.require_cohort(party, train, Revocations(party, round_.store))
    setup = RoundSetup(train=train, train_digest=request.train.digest, announced={}, key=state.key)
    setup = session.settle(party, setup, request.announcements)
    terms = Terms(party.plan, party.plan_digest, setup)
    candidates = request.reports.keys() if terms.plan.filtered else request.uploads.keys()
    if not candidates <= request.uploads.keys() <= set(terms.cohort):
        raise PeerError(COORDINATOR, "asked for a verdict on a site with no upload in this cohort")

    sealed = _sealed_sketches(round_, request) if terms.plan.filtered else []
    sealed += [part for site in candidates for part in scheme.sealed_by(site, request, terms)]
    plain, faulty = _unseal(round_, terms, sealed)
    sound = candidates - faulty.keys()
    sketches = {
        site: sketch.from_bytes(plain["sketch", site]) for site in sound if terms.plan.filtered
    }
    given = Submission(request.uploads, sound, sketches, request.trend, faulty)
    decision = decide(terms, request.scope, REFEREE, given, state.memory)
    round_.change(memory=decision.memory)
    if decision.can_open:
        scheme.allow(setup, terms, decision.verdict, plain)
    else:
        round_.change(secret_key=b"")
    return decision.verdict


def _sealed_sketches(round_: RefereeRound, request: say.VerdictRequest) -> list[Sealed]:
    reports = [
        round_.verify_peer(say.SketchReport, signed, site)
        for site, signed in request.reports.items()
    ]
    if len({report.draw for report in reports}) > 1:
        raise PeerError(COORDINATOR, "had sites sketch under different maps")
    return [Sealed("sketch", r.sender, r.context, r.sketch, sketch.BYTES) for r in reports]


def _unseal(
    round_: RefereeRound, terms: Terms, sealed: Collection[Sealed]
) -> tuple[Unsealed, dict[str, str]]:
    """Return what opened, and the reason to set aside each site with something that did not."""
    if misled := [part.site for part in sealed if part.context != terms.context]:
        raise PeerError(COORDINATOR, f"showed {misled[0]} another model, key or scales")
    plain, faulty = {}, {}
    for part in sealed:
        data = round_.unseal(part.what, terms.context, part.site, part.data)
        if data is not None and len(data) == part.size:
            plain[part.what, part.site] = data
        else:
            faulty[part.site] = f"the referee could not unseal its {part.what}"
    return plain, faulty
