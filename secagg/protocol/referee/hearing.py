"""How the referee reaches a verdict: it verifies what each site signed, and unseals the rest."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from secagg.crypto.checksum import CHECKSUM_BYTES, PRIME
from secagg.crypto.sealing import SealingKey
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.judging import Decision, Submission, decide
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.referee.arbitration import Case
from secagg.protocol.referee.opening import Expected
from secagg.protocol.revocations import Revocations
from secagg.protocol.session import Session
from secagg.protocol.terms import Opening, Terms
from secagg.tensors import sketch

_Parts = dict[tuple[str, str], bytes]  # by what it is, and whose


@dataclass(frozen=True)
class Heard:
    decision: Decision
    expected: Expected | None  # under CKKS, what the accepted sum must check to
    case: Case | None  # under masks, what blame would need


def hear(
    party: Party,
    session: Session,
    hearing: say.Hearing,
    key: bytes,
    memory: Mapping[str, float],
    revocations: Revocations,
) -> Heard:
    train = session.verify_coordinator(party, say.Train, hearing.train, hearing.scope)
    session.require_cohort(party, train, revocations)
    opening = Opening(train=train, train_digest=hearing.train.digest, announced={}, key=key)
    opening = session.settle(party, opening, hearing.announcements)
    terms = Terms(party.plan, party.plan_digest, opening)
    candidates = hearing.reports.keys() if terms.plan.filtered else hearing.uploads.keys()
    if not candidates <= hearing.uploads.keys() <= set(terms.cohort):
        raise PeerError(COORDINATOR, "asked for a verdict on a site with no upload in this cohort")
    plain, faulty = _unseal(
        session, terms, _sealed_parts(party, session, hearing, terms, set(candidates))
    )
    sound = candidates - faulty.keys()
    sketches = {
        site: sketch.from_bytes(plain["sketch", site]) for site in sound if terms.plan.filtered
    }
    given = Submission(hearing.uploads, sound, sketches, hearing.trend, faulty)
    decision = decide(terms, hearing.scope, given, memory)
    accepted, expected, case = decision.verdict.accepted, None, None
    if decision.can_open and terms.plan.encrypted:
        rows = [np.frombuffer(plain["checksums", site], "<u8").tolist() for site in accepted]
        checksums = np.array([sum(column) % PRIME for column in zip(*rows, strict=True)], "<u8")
        expected = Expected(context=terms.context, size=terms.size, checksums=checksums.tobytes())
    elif decision.can_open and terms.plan.filtered:
        transcript = derivations.transcript(terms.context, decision.verdict.digest)
        reported = {site: plain["sketch", site] for site in accepted}
        case = Case(opening=opening, transcript=transcript, sketches=reported)
    return Heard(decision, expected, case)


def _unseal(session: Session, terms: Terms, sealed: _Parts) -> tuple[_Parts, dict[str, str]]:
    key = SealingKey(session.sealing_key)
    sizes = {"sketch": sketch.BYTES, "checksums": CHECKSUM_BYTES * terms.ciphertexts}
    plain, faulty = {}, {}
    for (what, site), data in sealed.items():
        with suppress(VerificationError):
            plain[what, site] = key.unseal(
                data, derivations.referee_binding(what, terms.context, site)
            )
        if len(plain.get((what, site), b"")) != sizes[what]:
            faulty[site] = f"the referee could not unseal its {what}"
    return plain, faulty


def _sealed_parts(
    party: Party, session: Session, hearing: say.Hearing, terms: Terms, sites: set[str]
) -> _Parts:
    parts, draws = {}, set()
    for site in sites:
        if terms.plan.filtered:
            report = session.verify_peer(
                party, say.SketchReport, hearing.reports[site], site, hearing.scope
            )
            _require_context(terms, report.context, site)
            draws.add(report.draw)
            parts["sketch", site] = report.sketch
        if terms.plan.encrypted:
            if site not in hearing.statements:
                raise PeerError(COORDINATOR, f"left out the statement on {site}'s upload")
            upload = session.verify_peer(
                party, say.Upload, hearing.statements[site], site, hearing.scope
            )
            _require_context(terms, upload.context, site)
            parts["checksums", site] = upload.checksums
    if len(draws) > 1:
        raise PeerError(COORDINATOR, "had sites sketch under different maps")
    return parts


def _require_context(terms: Terms, context: bytes, site: str) -> None:
    if context != terms.context:
        raise PeerError(COORDINATOR, f"showed {site} another model, key or scales")
