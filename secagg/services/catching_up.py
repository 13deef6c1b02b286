"""How a site fetches and verifies the model of a run that ended while it was away."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx

from secagg.audit.records import Line
from secagg.audit.verifier import Verifier
from secagg.enrolment import tls
from secagg.enrolment.invitation import coordinator_context
from secagg.enrolment.succession import FOLLOWED, why_closed
from secagg.errors import SecAggError, VerificationError, logger
from secagg.protocol.messages import Leave
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.revocations import Revocations
from secagg.protocol.session import require_begun
from secagg.protocol.site.machine import Site
from secagg.protocol.steps import Step
from secagg.protocol.store import Store
from secagg.protocol.wire import Packet
from secagg.services.endings import ENDINGS_ROUTE, Ending, Missed
from secagg.services.events import log_event
from secagg.services.flower_runtime.node_auth import signed_headers
from secagg.storage.audit_files import keep_model, keep_receipt, model_folder
from secagg.storage.model_file import MODEL
from secagg.storage.party_folder import open_party

_PAUSE_SECONDS = 10.0
_PATIENCE_SECONDS = 30.0
_MOST_TEXT_BYTES = 2**26
_MOST_MODEL_BYTES = 2**35


@contextmanager
def catching_up(folder: Path, coordinator: str) -> Iterator[None]:
    """Ask the coordinator for missed endings, now and every few seconds until the block ends."""
    stop, refused = threading.Event(), set[str]()

    def keep_asking() -> None:
        while not stop.is_set():
            # The site's node tells of a coordinator that is away, and of a folder that is damaged.
            with suppress(httpx.HTTPError, SecAggError, OSError):
                catch_up(folder, coordinator, refused)
            stop.wait(_PAUSE_SECONDS)

    threading.Thread(target=keep_asking, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def catch_up(folder: Path, coordinator: str, refused: set[str]) -> None:
    """Fetch each model that the site lacks. A run that fails is added to `refused`, and skipped."""
    with httpx.Client(verify=coordinator_context(folder), timeout=_PATIENCE_SECONDS) as client:
        fetch = partial(_fetch, client, folder, f"https://{coordinator}{ENDINGS_ROUTE}")
        for run in Missed.parse(Path("the list of endings"), fetch("")).runs:
            if run in refused:
                continue
            party, store = open_party(folder)
            try:
                require_begun(bytes.fromhex(run), party.clock())
                if (model_folder(folder, bytes.fromhex(run)) / MODEL).exists():
                    continue
                ending = Ending.parse(Path("its ending"), fetch(f"/{run}"))
                leave = _verified(folder, party, store, ending, run)
                file = fetch(f"/{run}/model", _MOST_MODEL_BYTES)
                packet = Packet(Step.LEAVE, 0, ending.leave, file)
                Site(party, store).leave_late(leave, packet)
                keep_receipt(folder, packet)
                kept = keep_model(folder, packet)
            except SecAggError as error:
                refused.add(run)
                logger.error(
                    "secagg: a missed run's model was not kept: %s; a restart asks again", error
                )
            else:
                log_event("model", f"a run ended while this site was away: its model is in {kept}")


def _verified(folder: Path, party: Party, store: Store, ending: Ending, run: str) -> Leave:
    """Return the `leave` of a coordinator whom this site's own root has agreed to."""
    log = Verifier(Line.split(ending.opening), None)
    own, roots = party.plan.subject(party.name), {n: r.raw for n, r in log.gate.roots.items()}
    if roots.get(own.organisation) != party.roots[own.organisation].raw or not log.plan.names(own):
        raise VerificationError(f"{own.organisation} has signed no such plan for {party.name}")
    if (closed := why_closed(folder, log.gate.plan_digest)) not in (None, FOLLOWED):
        raise VerificationError(f"its plan {closed}")
    if log.run.hex() != run:
        raise VerificationError("its ending is another run's")
    if (key := log.key_of(COORDINATOR)) and log.plan.coordinator in party.roots:
        Revocations(party, store).newest(log.plan.coordinator).require_not_revoked(key.raw)
    return log.statement(Leave, ending.leave, COORDINATOR, 0)[0]


def _fetch(
    client: httpx.Client, folder: Path, url: str, path: str, most: int = _MOST_TEXT_BYTES
) -> bytes:
    headers, data = signed_headers(tls.read_key(folder / tls.NODE_KEY)), bytearray()
    with client.stream("GET", url + path, headers=headers) as answer:
        for piece in answer.raise_for_status().iter_raw():
            data += piece
            if len(data) > most:
                raise VerificationError(f"it is larger than {most >> 20} MiB")
    return bytes(data)
