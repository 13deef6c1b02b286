"""A site's own Prometheus metrics: its counters, and what its folder says at each scrape."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, disable_created_metrics, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from secagg.protocol.party import Party
from secagg.protocol.privacy import epsilon_of
from secagg.protocol.site.machine import Site, latest_progress
from secagg.protocol.store import Store
from secagg.services.events import log_event
from secagg.services.expiries import expiries
from secagg.services.metrics import expiry_gauge, gauge, plan_gauges
from secagg.transports.addresses import binding


def serve_metrics(folder: Path, registry: CollectorRegistry, address: str) -> None:
    """Serve the site's metrics from a thread, for as long as the process lasts."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry.register(SiteGauges(folder))
    with binding("--metrics", address) as (host, port):
        server, _ = start_http_server(port, host, registry)
    url = f"http://{address.rpartition(':')[0]}:{server.server_port}/metrics"
    log_event("metrics", f"metrics at {url}", url=url)


@dataclass(eq=False)
class SiteGauges(Collector):
    """Collects the gauges that outlast a restart, from the site's folder."""

    folder: Path

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield from plan_gauges(self.folder, self._of_plan)

    def _of_plan(self, party: Party, store: Store) -> Iterator[GaugeMetricFamily]:
        policy, progress = party.policy, latest_progress(store)
        yield expiry_gauge(expiries(self.folder, party, store))
        kept_out, begun = bool(Site(party, store).notice()), progress.begun if progress else 0
        cost = sum(progress.spent.values()) if progress else 0
        spent = epsilon_of(cost, policy.delta) if cost else 0  # the accountant is slow to import
        for name, meaning, value in (
            ("kept_out", "1 while it is in quarantine, suspended or expelled.", kept_out),
            ("rounds_begun", "The rounds and tallies that this folder has begun.", begun),
            ("rounds_allowed", "The policy's max_rounds.", policy.max_rounds),
            ("epsilon_spent", "Its spending over all plans with noise, at its own delta.", spent),
            ("epsilon_allowed", "The policy's max_epsilon.", policy.max_epsilon),
        ):
            if value is not None:
                yield gauge(f"own_{name}", meaning, {(): value})
