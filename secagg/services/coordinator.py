"""The coordinator's service: a SuperLink behind its gate, the live page and the metrics."""

import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from prometheus_client import CollectorRegistry, make_asgi_app

from secagg.errors import ConfigError
from secagg.protocol.plan import COORDINATOR
from secagg.services.board.hosting import Hosting, serving_context
from secagg.services.board.routes import BoardRoutes
from secagg.services.control import CONTROL, LOOPBACK, SERVING, Connection, Control, holding
from secagg.services.flower_runtime.superlink import SuperLink
from secagg.services.gate import Admission, Gate
from secagg.services.job_runner import running_jobs
from secagg.services.listeners import address_of, listener, serve
from secagg.services.live_page import LivePage
from secagg.services.metrics import Metrics
from secagg.storage.disk import make_private_folder
from secagg.storage.party_folder import STATE, open_role, role_folder

_USUAL_PAGE = f"{LOOPBACK}:9470"


def serve_coordinator(
    folder: Path,
    listen: str,
    metrics: str,
    page: str | None,
    ready: Callable[[str, str, str], None],
) -> None:
    """Serves until stopped. `ready` is given the addresses, with the ports that were taken."""
    own = role_folder(folder, COORDINATOR)
    if not (hosted := Hosting.find(own)):  # which has no plan before its first job, and may idle
        open_role(own, COORDINATOR)
    make_private_folder(own / STATE)
    encryption = serving_context(own)
    with ExitStack() as stack:
        stack.enter_context(holding(own / SERVING, f"a coordinator already runs in {own}"))
        (own / CONTROL).unlink(missing_ok=True)
        wanted = [("--listen", listen), ("--metrics", metrics), ("loopback", f"{LOOPBACK}:0")]
        public, scraped, private = (stack.enter_context(listener(*each)) for each in wanted)
        shown = stack.enter_context(_page_listener(page))
        page = address_of(page or _USUAL_PAGE, shown)
        admission = Admission(own)
        link = SuperLink(admission.connecting)
        board = BoardRoutes(own).app if hosted else None
        gate = Gate(own, link, admission, secrets.token_urlsafe(), board)

        def connections() -> dict[str, Connection]:
            return admission.connections(link.connected())

        registry = CollectorRegistry()
        registry.register(Metrics(own, connections))
        Control(port=private.getsockname()[1], secret=gate.secret, page=page).write(own / CONTROL)
        stack.enter_context(running_jobs(own, connections))
        ready(address_of(listen, public), address_of(metrics, scraped), page)

        serve(
            {
                public: (gate.public, encryption),
                private: (gate.private, None),
                scraped: (make_asgi_app(registry), None),
                shown: (LivePage(own, page, connections).app, None),
            }
        )


def _page_listener(page: str | None) -> socket.socket:
    try:
        return listener("--page", page or _USUAL_PAGE)
    except ConfigError:
        if page:
            raise
        # A page that nobody asked for must not keep a second coordinator from starting.
        return listener("--page", f"{LOOPBACK}:0")
