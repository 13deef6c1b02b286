"""The coordinator's service: a SuperLink behind its gate, the live page and the metrics."""

import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from prometheus_client import CollectorRegistry, make_asgi_app

from secagg.enrolment import tls
from secagg.errors import ConfigError
from secagg.protocol.plan import COORDINATOR
from secagg.services.board.hosting import Hosting, serving_context
from secagg.services.board.routes import BoardRoutes
from secagg.services.control import CONTROL, LOOPBACK, SERVING, Connection, Control, holding
from secagg.services.flower_runtime.superlink import SuperLink
from secagg.services.gate import Admission, Gate
from secagg.services.job_runner import running_jobs
from secagg.services.listeners import serve
from secagg.services.live_page import LivePage
from secagg.services.metrics import Metrics
from secagg.storage.disk import make_private_folder
from secagg.storage.party_folder import STATE, open_role, role_folder
from secagg.transports.addresses import binding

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
        public, scraped, private = (stack.enter_context(_listener(*each)) for each in wanted)
        shown = stack.enter_context(_page_listener(page))
        page = _address(page or _USUAL_PAGE, shown)
        admission = Admission(own)
        link = SuperLink(own / tls.CERTIFICATE, own / tls.KEY, admission.connecting)
        board = BoardRoutes(own).app if hosted else None
        gate = Gate(own, link, admission, secrets.token_urlsafe(), board)

        def connections() -> dict[str, Connection]:
            return admission.connections(link.connected())

        registry = CollectorRegistry()
        registry.register(Metrics(own, connections))
        Control(port=private.getsockname()[1], secret=gate.secret, page=page).write(own / CONTROL)
        stack.enter_context(running_jobs(own, connections))
        ready(_address(listen, public), _address(metrics, scraped), page)

        serve(
            {
                public: (gate.public, encryption),
                private: (gate.private, None),
                scraped: (make_asgi_app(registry), None),
                shown: (LivePage(own, page, connections).app, None),
            }
        )


def _listener(option: str, address: str) -> socket.socket:
    with binding(option, address) as (host, port):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _page_listener(page: str | None) -> socket.socket:
    try:
        return _listener("--page", page or _USUAL_PAGE)
    except ConfigError:
        if page:
            raise
        # A page that nobody asked for must not keep a second coordinator from starting.
        return _listener("--page", f"{LOOPBACK}:0")


def _address(wanted: str, listener: socket.socket) -> str:
    return f"{wanted.rpartition(':')[0]}:{listener.getsockname()[1]}"
