"""The coordinator's Prometheus metrics, read afresh for each scrape."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from secagg.protocol.revocations import Revocations
from secagg.services.control import RUNNING, Connection, RunStatus, is_held
from secagg.storage.party_folder import open_party


@dataclass(eq=False)
class Metrics(Collector):
    """Collects the coordinator's gauges from its folder."""

    folder: Path
    connections: Callable[[], Mapping[str, Connection]]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        party, store = open_party(self.folder)
        lists, sites = Revocations(party, store), self.connections()
        yield _gauge(
            "vouched_until_seconds",
            "When an organisation's newest revocation list expires, in Unix time.",
            {(name,): lists.newest(name).expires for name in party.plan.organisations},
            "organisation",
        )
        yield _gauge(
            "site_connected",
            "1 while the site's node is connected.",
            {(site,): each.connected for site, each in sites.items()},
            "site",
        )
        yield _gauge(
            "site_second_connection_seconds",
            "When the site's key was last in use on two connections, in Unix time.",
            {(site,): each.second_at for site, each in sites.items() if each.second_at},
            "site",
        )
        running = is_held(self.folder / RUNNING)
        yield _gauge("running", "1 while a run is under way.", {(): running})
        if status := RunStatus.find(self.folder):
            yield from _of_run(status, list(party.plan.sites))


def _of_run(status: RunStatus, sites: list[str]) -> Iterator[GaugeMetricFamily]:
    last, links = status.last, status.links
    yield _gauge("rounds_planned", "The rounds of the latest run.", {(): status.rounds})
    yield _gauge("rounds_done", "How many of them are done.", {(): last.round if last else 0})
    if last:
        yield _gauge("round_void", "1 if the latest round was void.", {(): last.status == "void"})
        scores = {(name,): value for name, value in last.metrics.items()}
        yield _gauge("model_score", "The model's metrics after the latest round.", scores, "name")
        accepted = {(site,): site in last.accepted for site in sites}
        yield _gauge("site_accepted", "1 if the latest round's sum holds it.", accepted, "site")
    if links:
        flagged = {(site,): site in links.flags for site in sites}
        yield _gauge("site_link_flagged", "1 after a lasting jump on its link.", flagged, "site")
        for name, field, meaning in (
            ("site_reply_seconds", "seconds", "How long its reply took"),
            ("site_request_bytes", "request_bytes", "The size of the request"),
            ("site_reply_bytes", "reply_bytes", "The size of its reply"),
        ):
            values = {(trip.site, trip.step): getattr(trip, field) for trip in links.trips}
            yield _gauge(name, f"{meaning}, in the latest round.", values, "site", "step")


def _gauge(name: str, meaning: str, values: Mapping[Any, float], *labels: str) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"secagg_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, float(value))
    return family
