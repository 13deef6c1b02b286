"""What a run leaves on disk: the audit log, and at a site its receipts and the last model."""

import filecmp
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from secagg.audit import receipts
from secagg.audit.records import AUDIT_LOG
from secagg.audit.writer import AuditLog
from secagg.errors import ConfigError, PeerError
from secagg.protocol.messages import Leave
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.session import run_started
from secagg.protocol.wire import Packet, Signed
from secagg.storage.disk import append, copy_public, make_private_folder
from secagg.storage.model_file import MODEL, holds, write_model
from secagg.storage.party_folder import PLAN, SIGNATURES, ByName, read_file

MODELS = "models"

_DAMAGED = f"{AUDIT_LOG}.damaged"


def require_no_audit_log(out: Path) -> None:
    if taken := [name for name in (AUDIT_LOG, MODEL) if (out / name).exists()]:
        raise ConfigError(f"audit: {out} already holds {taken[0]}: choose another folder")
    make_private_folder(out)


def read_audit_log(party: Party, path: Path, *spares: Path) -> AuditLog:
    """Return the log at `path`. A new record goes there first, and then to each spare."""

    def append_to_all(data: bytes, at: int) -> int:
        for each in (path, *spares):
            if (each.stat().st_size if each.exists() else 0) < at:
                raise ConfigError(f"{each} was cut or deleted during the run: resume it")
        for each in (path, *spares):
            append(each, data, at)
        return at + len(data)

    log = AuditLog(party, append_to_all)
    if path.exists():
        with path.open("rb") as file:
            log.read(file)
    return log


def mend_audit_log(party: Party, path: Path, spare: Path, tell: Callable[[str], None]) -> None:
    """Make a log and its spare the same, from whichever is whole and reaches further.

    Sites have signed the log's head, so a lost record can be neither left out nor written anew.
    """
    if path.exists() and spare.exists() and filecmp.cmp(path, spare, shallow=False):
        return
    own, spared = _whole_bytes(party, path), _whole_bytes(party, spare)
    if spared > max(own, 0):
        kept = ""
        if path.exists():
            copy_public(path, path.with_name(_DAMAGED))
            kept = f", and what it held is in {_DAMAGED}"
        copy_public(spare, path)
        tell(f"{path} was damaged: it is restored from its spare copy{kept}")
    elif own > 0:
        copy_public(path, spare)


def _whole_bytes(party: Party, path: Path) -> int:
    try:
        return read_audit_log(party, path).length
    except ConfigError:
        return -1


def open_audit_log(log: AuditLog, coordinator: Path, run: bytes) -> None:
    log.open(run, read_file(coordinator / PLAN), ByName.read(coordinator / SIGNATURES).entries)


def keep_receipt(site: Path, packet: Packet) -> None:
    """Store a request that the site has verified. Call this before its answer leaves."""
    if packet.step in receipts.STEPS:
        append(site / receipts.RECEIPTS, receipts.Receipt.line(packet))


def keep_model(site: Path, packet: Packet) -> Path:
    """Store the model that came with a verified `leave` request, and return its folder."""
    leave, data = Leave.unpack(Signed.unpack(packet.message).body), packet.bulk
    if not holds(data, leave.model):
        raise PeerError(COORDINATOR, "sent a last model other than the one that ends its log")
    write_model(folder := model_folder(site, leave.run), data)
    return folder


def model_folder(site: Path, run: bytes) -> Path:
    """Return where a site keeps the model of this run."""
    return site / MODELS / f"{datetime.fromtimestamp(run_started(run), UTC):%Y%m%d-%H%M%S}"
