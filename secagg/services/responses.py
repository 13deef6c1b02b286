"""A site's side of the bound on distance: it answers the coordinator's challenges, in bursts."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging import WARNING
from pathlib import Path

import httpx

from secagg.enrolment import tls
from secagg.enrolment.invitation import coordinator_context
from secagg.protocol.distance import (
    CHALLENGE_BYTES,
    SHORTEST_PAUSE,
    TRIES,
    WINDOW_SECONDS,
    pause_seconds,
    respond,
)
from secagg.protocol.party import Party
from secagg.services.challenges import CHALLENGE_HEADER, DISTANCE_ROUTE, LEAST_HEADER
from secagg.services.events import log_event
from secagg.services.flower_runtime.node_auth import signed_headers
from secagg.storage.party_folder import open_party
from secagg.transports.distances import why_beyond

_PATIENCE_SECONDS = 10.0
# A busy moment at either end makes a near site miss the limit, so it tries again soon, for a while.
_MISSES, _RETRY_SECONDS = 15, 1.0


@contextmanager
def responding(folder: Path, coordinator: str) -> Iterator[threading.Lock]:
    """Answer a burst every few seconds. Gives a lock to hold while the site works on a request."""
    stop, working = threading.Event(), threading.Lock()

    def keep_responding() -> None:
        pause, misses = 0.0, 0
        while not stop.wait(pause):
            # Training delays this thread, so a burst waits for its end, unless that is far off.
            if working.acquire(timeout=WINDOW_SECONDS / 3):
                working.release()
            pause = SHORTEST_PAUSE
            # The site's node tells of a coordinator that is away, and of a folder that is damaged.
            with suppress(Exception):  # httpx raises many kinds for an answer that it cannot parse
                party, _ = open_party(folder)
                why = why_beyond(party.plan, answer_burst(folder, party, coordinator))
                pause = pause_seconds(party.plan)
                if not why:
                    if misses >= _MISSES:
                        log_event("distance", "this site is within the plan's limit again")
                    misses = 0
                elif not working.locked() and (misses := misses + 1) == _MISSES:
                    log_event("distance", f"this site is {why}", WARNING)
                elif misses < _MISSES:
                    pause = _RETRY_SECONDS

    threading.Thread(target=keep_responding, daemon=True).start()
    try:
        yield working
    finally:
        stop.set()


def answer_burst(folder: Path, party: Party, coordinator: str) -> int | None:
    """Return the site's least round trip in microseconds, as the coordinator has it afterwards."""
    url = f"https://{coordinator}{DISTANCE_ROUTE}"
    node = signed_headers(tls.read_key(folder / tls.NODE_KEY))
    context = coordinator_context(folder)
    with httpx.Client(verify=context, timeout=_PATIENCE_SECONDS, headers=node) as client:
        told = _post(client, url, party.token.encode())
        for _ in range(TRIES):
            challenge = told.get(CHALLENGE_HEADER, "")
            if not re.fullmatch("[0-9a-f]{2}" * CHALLENGE_BYTES, challenge):
                return None
            told = _post(client, f"{url}/{challenge}", respond(party, bytes.fromhex(challenge)))
    least = told.get(LEAST_HEADER, "")
    return int(least) if re.fullmatch("[0-9]{1,12}", least) else None


def _post(client: httpx.Client, url: str, body: bytes) -> httpx.Headers:
    client.cookies.clear()  # httpx keeps some that it then cannot send
    with client.stream("POST", url, content=body) as answer:
        # Reading to the end keeps the connection. There should be nothing, so nothing more is read.
        next(answer.raise_for_status().iter_raw(), None)
        return answer.headers
