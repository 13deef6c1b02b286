"""Verifying a run's folder offline, and saying what it shows."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from secagg.audit.receipts import RECEIPTS, ReceiptCheck
from secagg.audit.records import AUDIT_LOG, ClosingRecord, Line, numbered_lines
from secagg.audit.verifier import VerifiedRound, Verifier
from secagg.crypto.signing import fingerprint
from secagg.enrolment.public_files import Bulletin
from secagg.errors import ConfigError, VerificationError, printable
from secagg.protocol.distance import farthest_km
from secagg.protocol.plan import COORDINATOR
from secagg.storage.model_file import MODEL, holds, sha256
from secagg.validation import reading_file


def audit(folder: Path, trust: Sequence[str] = (), receipts: Sequence[Path] = ()) -> Iterator[str]:
    """Yield each finding as it is made, and raise unless the log is sound and finished."""
    if folder.name == AUDIT_LOG and folder.is_file():
        folder = folder.parent
    roots, revoked = _pins(trust)
    trusted = roots or None
    kept = [file for path in receipts for file in _receipt_files(path)]
    verifier, check, members = None, None, None
    with reading_file(folder / AUDIT_LOG), (folder / AUDIT_LOG).open("rb") as log:
        for number, text in numbered_lines(log):
            try:
                line = Line.split(text)
                if verifier is None:
                    verifier = Verifier(line, trusted)
                    check = ReceiptCheck(verifier)
                    yield from _opening(verifier, trusted)
                elif verified := verifier.take(line):
                    if verifier.members is not members:
                        members = verifier.members
                        yield from _roster(verifier, revoked)
                    yield from _round(verified)
                    yield from _distances(verifier)
                    if kept and check:
                        check.add(verified.record)
            except VerificationError as error:
                raise VerificationError(
                    f"record {number} of {folder / AUDIT_LOG}: {error}{_extent(verifier)}"
                ) from None
    if verifier is None or check is None:
        raise VerificationError(f"{folder / AUDIT_LOG} is empty")
    for path in kept:
        yield _compared(check, path)
    if verifier.closing is None:
        raise VerificationError(
            f"{folder / AUDIT_LOG} has no closing record after record {number}: the run is "
            f"unfinished, or the log was cut off{_extent(verifier)}"
        )
    _require_model(folder / MODEL, verifier.closing, number)
    yield _ending(verifier, verifier.closing)


def _pins(trust: Sequence[str]) -> tuple[set[str], set[str]]:
    """Return the roots' fingerprints, and those of the keys that their bulletins revoke."""
    roots, revoked = set(), set[str]()
    for given in trust:
        if re.fullmatch("[0-9a-fA-F]{64}", given):
            roots.add(given.lower())
        elif Path(given).is_file():
            bulletin = Bulletin.read_signed(Path(given))
            roots.add(bulletin.fingerprint)
            revoked |= bulletin.revocation_list.keys
        else:
            raise ConfigError(
                f"--trust {given}: expected a root's whole fingerprint, or its bulletin"
            )
    return roots, revoked


def _receipt_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [path / RECEIPTS] if (path / RECEIPTS).exists() else sorted(path.glob("*.jsonl"))
    if not found:
        raise ConfigError(f"--receipts {path}: it holds no receipts")
    return found


def _extent(verifier: Verifier | None) -> str:
    return f"; it holds through round {verifier.rounds}" if verifier and verifier.rounds else ""


def _opening(verifier: Verifier, trusted: Collection[str] | None) -> Iterator[str]:
    yield f"plan {verifier.plan.federation}, run {verifier.run.hex()}"
    yield "signed by these roots" + (
        ", all pinned:" if trusted else ", which only the log vouches for; pin them with --trust:"
    )
    for name, root in verifier.plan.roots.items():
        yield f"  {root}  {name}"


def _roster(verifier: Verifier, revoked: Collection[str]) -> Iterator[str]:
    yield "roster:"
    for name, identity in verifier.members.items():
        evidence, role = identity.evidence, ", a relay" * (name in verifier.plan.relays)
        yield f"  {name}{role}: {evidence.kind} evidence, {printable(evidence.measurement)}"
    for name in (COORDINATOR, *verifier.members):
        if (key := verifier.key_of(name)) and fingerprint(key.raw) in revoked:
            yield f"  WARNING: this key of {name} has since been revoked"


def _round(verified: VerifiedRound) -> Iterator[str]:
    record = verified.record
    title = f"round {record.round} ({printable(record.label)}), on model {record.model[:12]}"
    if record.failure:
        yield f"{title}: void, the coordinator says: {printable(record.failure)}"
        if verified.allowed:
            yield f"  the sum of {', '.join(verified.allowed)} may have been opened all the same"
    else:
        total = sum(verified.weights.values())
        shares = (f"{site} {weight / total:.0%}" for site, weight in verified.weights.items())
        yield f"{title}: {', '.join(shares)}"
    for site, reason in verified.rejected.items():
        yield f"  excluded {site}: {printable(reason)}"
    for site, reason in record.excluded.items():
        if site not in verified.rejected and site not in verified.weights:
            yield f"  excluded {printable(site)}, the coordinator says: {printable(reason)}"
    listed = {*verified.weights, *verified.rejected, *record.excluded}
    if not record.failure and (silent := [site for site in verified.asked if site not in listed]):
        yield f"  left out, with no reason given: {', '.join(silent)}"
    if record.liars:
        yield f"  the evidence against {', '.join(record.liars)} has the hash {record.evidence}"


def _distances(verifier: Verifier) -> Iterator[str]:
    trips = verifier.round_trips
    if bounds := [
        f"{site} {farthest_km(trips[site]):,} km" for site in verifier.plan.ordered(trips)
    ]:
        yield f"  farthest that each key can be, the coordinator says: {', '.join(bounds)}"


def _compared(check: ReceiptCheck, path: Path) -> str:
    try:
        with reading_file(path), path.open("rb") as file:
            agreeing, others, unreadable = check.compare(file)
    except VerificationError as error:
        raise VerificationError(f"{path} contradicts the log: {error}") from None
    if not agreeing:
        raise VerificationError(f"{path} holds no receipt of this run")
    notes = [f"{others} are not of this run"] * bool(others)
    notes += [f"{unreadable} lines cannot be read"] * bool(unreadable)
    return "; ".join([f"{path}: {agreeing} receipts agree with the log", *notes])


def _require_model(path: Path, closing: ClosingRecord, number: int) -> None:
    with reading_file(path):
        data = path.read_bytes()
    if sha256(data) != closing.sha256 or not holds(data, bytes.fromhex(closing.model)):
        raise VerificationError(f"{path} is not the model that record {number} closes the log with")


def _ending(verifier: Verifier, closing: ClosingRecord) -> str:
    """Say what the log proves. Only the sites' words show that no sum was cut off its end."""
    plan = verifier.plan
    witnesses = plan.ordered(closing.acknowledgements)
    missing = [site for site in plan.sites if site not in witnesses]
    # A site signs any ending from its own last round on, so the rest must be too few for a sum.
    vouched = len(missing) + plan.colluders < plan.min_sites
    lines = [
        f"{'the log is whole' if vouched else 'the coordinator says that this is all'}: "
        f"{verifier.rounds} rounds, ending with model {closing.model[:12]}, "
        f"which is {MODEL} (SHA-256 {closing.sha256})",
        "it proves whose sum each round was allowed to open, not that a model was made of it",
        f"{len(witnesses)} of {len(plan.sites)} sites signed for that ending",
    ]
    if missing:
        lines.append(
            f"WARNING: there is no closing word from {', '.join(missing)}, who may have had other "
            "rounds or another model: check their receipts with --receipts"
        )
    return "\n".join(lines)
