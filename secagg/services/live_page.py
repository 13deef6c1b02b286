"""The coordinator's live page. It only reads, and has no password, so it is best on loopback."""

import ipaddress
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from secagg.config.schema import Config
from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.errors import ConfigError, SecAggError
from secagg.identity.tokens import date
from secagg.reports.comparison import StoredRun
from secagg.reports.live import History
from secagg.reports.pages import render, source_hash
from secagg.runs.results import SUMMARY
from secagg.services.board.hosting import Hosting
from secagg.services.control import Connection, RunStatus
from secagg.services.expiries import expiries, own_certificate
from secagg.services.job_states import job_states
from secagg.services.overview import LatestRun, lasting, open_settled, relay_states, site_states
from secagg.storage.party_folder import PLAN
from secagg.transports.addresses import host_and_port

_FRESH_SECONDS = 0.5  # so that many readers cost the run no more than one does
_ENDED_JOBS = 5


class LivePage:
    """Serves the page at `address`, from the coordinator's folder and the latest run's."""

    def __init__(
        self, folder: Path, address: str, connections: Callable[[], Mapping[str, Connection]]
    ) -> None:
        self._folder, self._connections = folder, connections
        self._names = {"localhost", host_and_port("--page", address)[0].lower()}
        self._own_certificate = own_certificate(folder)
        self._lock = threading.Lock()
        self._page, self._stale_at = b"", 0.0
        self._policy = (
            f"default-src 'none'; style-src {source_hash('report.css')}; "
            f"script-src {source_hash('live.js')}; connect-src 'self'; "
            "base-uri 'none'; form-action 'none'"
        )
        self.app = Starlette(routes=[Route("/", self._answer)])

    def _answer(self, request: Request) -> Response:
        if not self._is_own(request.headers.get("host", "")):
            return PlainTextResponse(
                "Open this page by its IP address, as localhost, or by the name given to --page.",
                HTTPStatus.MISDIRECTED_REQUEST,
            )
        with self._lock:
            if time.monotonic() >= self._stale_at:
                self._page, self._stale_at = self._render(), time.monotonic() + _FRESH_SECONDS
        headers = {
            "content-security-policy": f"{self._policy}; frame-ancestors 'none'",
            "cross-origin-resource-policy": "same-origin",
            "x-content-type-options": "nosniff",
            "cache-control": "no-store",
        }
        return HTMLResponse(self._page, headers=headers)

    def _is_own(self, host: str) -> bool:
        """Any website can point a name of its own at loopback, and then read what is there."""
        with suppress(ConfigError, ValueError):
            has_port = ":" in host.rpartition("]")[2]
            name = host_and_port("Host", host if has_port else f"{host}:80")[0]
            return name.lower() in self._names or bool(ipaddress.ip_address(name))
        return False

    def _render(self) -> bytes:
        now = time.time()
        values: dict[str, object] = dict.fromkeys(("plan", "run", "history", "board", "trouble"))
        values["expiries"] = self._own_certificate
        try:
            if Hosting.find(self._folder):
                values["board"] = _board(self._folder)
            if (self._folder / PLAN).exists():
                values |= self._of_plan()
        except (SecAggError, OSError) as error:  # the page goes on asking, and so recovers
            values["trouble"] = str(error)
        clock = f"{datetime.fromtimestamp(now, UTC):%Y-%m-%d %H:%M:%S} UTC"
        return render(
            "live.html",
            policy=self._policy,
            now=now,
            clock=clock,
            date=date,
            lasting=lasting,
            **values,
        )

    def _of_plan(self) -> dict[str, object]:
        party, store = open_settled(self._folder)
        status, run, history, unread = RunStatus.find(self._folder), None, None, None
        if status:
            try:
                history = _history(status.out)
            except ConfigError as error:
                unread = str(error)
            summary = history.run.summary if history else None
            run = LatestRun.of(self._folder, party, store, status, summary)
        planned = Config.of_plan(party.plan) if party.plan.experiment else None
        return {
            "plan": party.plan,
            "config": history.run.config if history else planned,
            "run": run,
            "history": history,
            "unread": unread,
            "sites": site_states(party, self._connections(), status),
            "relays": relay_states(party, self._connections()),
            "expiries": expiries(self._folder, party, store) + self._own_certificate,
        }


def _board(folder: Path) -> dict[str, object]:
    """It shows no job's code, which counts only if it comes from each organisation."""
    jobs = job_states(folder)
    ended = [each for each in jobs if not each.is_open]
    return {
        "bulletins": BulletinFolder(folder).all(),
        "jobs": [each for each in jobs if each.is_open] + ended[::-1][:_ENDED_JOBS],
    }


def _history(out: Path) -> History | None:
    try:
        written = (out / SUMMARY).stat()
    except FileNotFoundError:  # no round is done yet
        return None
    return _history_at(out, written.st_ino, written.st_mtime_ns)


@lru_cache(maxsize=1)
def _history_at(out: Path, *_version: int) -> History:
    return History.of(StoredRun.read(out, with_links=False))
