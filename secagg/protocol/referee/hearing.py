"""How the referee reaches a verdict: it verifies what each site signed, and unseals the rest."""

from collections.abc import Mapping

import numpy as np

from secagg.crypto.checksum import CHECKSUM_BYTES, PRIME
from secagg.crypto.sealing import SealingKey
from secagg.errors import PeerError, VerificationError
from secagg.protocol import derivations
from secagg.protocol import messages as say
from secagg.protocol.judging import decide
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.referee.opening import Expected
from secagg.protocol.session import Session
from secagg.protocol.terms import Opening, Terms
from secagg.tensors import sketch


def hear(
    party: Party, session: Session, hearing: say.Hearing, key: bytes, memory: Mapping[str, float]
) -> tuple[say.Verdict, dict[str, float], Expected | None]:
    """The verdict, the filter's new memory, and under CKKS what the accepted sum must check to."""
    train = session.verify_coordinator(party, say.Train, hearing.train, hearing.scope)
    session.require_cohort(party, train)
    opening = Opening(train=train, train_digest=hearing.train.digest, announced={}, key=key)
    terms = Terms(
        party.plan, party.plan_digest, session.settle(party, opening, hearing.announcements)
    )
    candidates = hearing.reports.keys() if terms.plan.filtered else hearing.uploads.keys()
    if not candidates <= hearing.uploads.keys() <= set(terms.cohort):
        raise PeerError(COORDINATOR, "asked for a verdict on a site with no upload in this cohort")
    sealed = _sealed_parts(party, session, hearing, terms, set(candidates))
    sealing_key = SealingKey(session.sealing_key)
    sizes = {"sketch": sketch.BYTES, "checksums": CHECKSUM_BYTES * terms.ciphertexts}
    plain: dict[str, dict[str, bytes]] = {what: {} for what in sizes}
    faulty = {}
    for (what, site), data in sealed.items():
        try:
            plain[what][site] = sealing_key.unseal(
                data, derivations.referee_binding(what, terms.context, site)
            )
            if len(plain[what][site]) != sizes[what]:
                raise VerificationError("it has the wrong size")
        except VerificationError:
            faulty[site] = f"the referee could not unseal its {what}"
    sound = candidates - faulty.keys()
    sketches = {
        site: sketch.from_bytes(data) for site, data in plain["sketch"].items() if site in sound
    }
    decision = decide(terms, sound, sketches, memory)
    verdict = decision.verdict(hearing.scope, party.name, terms, hearing.uploads, faulty)
    if not (terms.plan.encrypted and decision.can_open):
        return verdict, decision.memory, None
    columns = zip(
        *(np.frombuffer(plain["checksums"][site], "<u8").tolist() for site in decision.accepted),
        strict=True,
    )
    checksums = np.array([sum(column) % PRIME for column in columns], "<u8").tobytes()
    return (
        verdict,
        decision.memory,
        Expected(context=terms.context, size=terms.size, checksums=checksums),
    )


def _sealed_parts(
    party: Party, session: Session, hearing: say.Hearing, terms: Terms, sites: set[str]
) -> dict[tuple[str, str], bytes]:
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
