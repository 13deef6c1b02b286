"""What a run leaves on disk: the audit log, and at a site its receipts and the last model."""

from datetime import UTC, datetime
from functools import partial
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
from secagg.storage.disk import append, make_private_folder
from secagg.storage.model_file import MODEL, holds, write_model
from secagg.storage.party_folder import PLAN, SIGNATURES, ByName, read_file

MODELS = "models"


def require_no_audit_log(out: Path) -> None:
    if taken := [name for name in (AUDIT_LOG, MODEL) if (out / name).exists()]:
        raise ConfigError(f"audit: {out} already holds {taken[0]}: choose another folder")
    make_private_folder(out)


def read_audit_log(out: Path, party: Party) -> AuditLog:
    log = AuditLog(party, partial(append, out / AUDIT_LOG))
    if (out / AUDIT_LOG).exists():
        with (out / AUDIT_LOG).open("rb") as file:
            log.read(file)
    return log


def open_audit_log(log: AuditLog, coordinator: Path, run: bytes) -> None:
    log.open(run, read_file(coordinator / PLAN), ByName.read(coordinator / SIGNATURES).entries)


def keep_receipt(site: Path, packet: Packet) -> None:
    """Store a request that the site has verified. Call this before its answer leaves."""
    if packet.step in receipts.STEPS:
        append(site / receipts.RECEIPTS, receipts.Receipt.line(packet))


def keep_model(site: Path, packet: Packet) -> Path:
    """Store the model that came with a verified `leave` request, and return its folder."""
    leave, data = Leave.unpack(Signed.unpack(packet.message).body), bytes(packet.bulk)
    if not holds(data, leave.model):
        raise PeerError(COORDINATOR, "sent a last model other than the one that ends its log")
    write_model(folder := model_folder(site, leave.run), data)
    return folder


def model_folder(site: Path, run: bytes) -> Path:
    """Return where a site keeps the model of this run."""
    return site / MODELS / f"{datetime.fromtimestamp(run_started(run), UTC):%Y%m%d-%H%M%S}"
