"""The coordinator's Prometheus metrics, read afresh for each scrape."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from secagg.errors import SecAggError
from secagg.protocol.distance import farthest_km
from secagg.protocol.party import Party
from secagg.protocol.store import Store
from secagg.services.control import RUNNING, Connection, RunStatus, is_held
from secagg.services.expiries import Expiry, expiries, own_certificate
from secagg.services.job_states import STATES, job_states
from secagg.services.overview import open_settled


class Metrics(Collector):
    """Collects the coordinator's gauges from its folder."""

    def __init__(self, folder: Path, connections: Callable[[], Mapping[str, Connection]]) -> None:
        self.folder, self.connections = folder, connections
        self._own_certificate = own_certificate(folder)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield gauge("running", "1 while a run is under way.", {(): is_held(self.folder / RUNNING)})
        with suppress(SecAggError, OSError):  # the page and the log name a damaged file
            found = [each.state for each in job_states(self.folder)]
            counts = {(state,): found.count(state) for state in STATES}
            yield gauge("jobs", "The jobs on the board.", counts, "state")
        yield from plan_gauges(self.folder, self._of_plan)

    def _of_plan(self, party: Party, store: Store) -> Iterator[GaugeMetricFamily]:
        nodes, ending = self.connections(), expiries(self.folder, party, store)
        sites = {name: each for name, each in nodes.items() if name in party.plan.sites}
        yield expiry_gauge(ending + self._own_certificate)
        yield from _times(
            "vouched_until",
            "When an organisation's newest revocation list expires",
            {(each.holder,): each.at for each in ending if each.kind == "bulletin"},
            "organisation",
        )
        yield gauge(
            "site_connected",
            "1 while the site's node is connected.",
            {(site,): each.connected for site, each in sites.items()},
            "site",
        )
        relays = {(name,): c.connected for name, c in nodes.items() if name in party.plan.relays}
        yield gauge("relay_connected", "1 while the relay's node is connected.", relays, "relay")
        yield from _times(
            "site_second_connection",
            "When the site's key was last in use on two connections",
            {(site,): each.second_at for site, each in sites.items() if each.second_at},
            "site",
        )
        least = {(site,): c.round_trip.microseconds for site, c in sites.items() if c.round_trip}
        seconds = {site: each / 1e6 for site, each in least.items()}
        yield gauge("site_round_trip_seconds", "Its key's least, of late.", seconds, "site")
        metres = {site: 1000 * farthest_km(each) for site, each in least.items()}
        yield gauge("site_farthest_meters", "How far away its key can be.", metres, "site")
        if status := RunStatus.find(self.folder):
            yield from _of_run(status, list(party.plan.sites))


def plan_gauges(
    folder: Path, collect: Callable[[Party, Store], Iterator[GaugeMetricFamily]]
) -> list[GaugeMetricFamily]:
    """Return what `collect` finds in a party's folder, after a gauge that says if it could."""
    found = []
    with suppress(SecAggError, OSError):  # it may have no plan yet
        found = list(collect(*open_settled(folder)))
    meaning = "1 if the folder has a plan and can be read. If not, `secagg status` says why."
    return [gauge("plan_readable", meaning, {(): bool(found)}), *found]


def _of_run(status: RunStatus, sites: list[str]) -> Iterator[GaugeMetricFamily]:
    last, links = status.last, status.links
    yield gauge("rounds_planned", "The rounds of the latest run.", {(): status.rounds})
    yield gauge("rounds_done", "How many of them are done.", {(): last.round if last else 0})
    if last:
        yield gauge("round_void", "1 if the latest round was void.", {(): last.status == "void"})
        scores = {(name,): value for name, value in last.metrics.items()}
        yield gauge("model_score", "The model's metrics after the latest round.", scores, "name")
        accepted = {(site,): site in last.accepted for site in sites}
        yield gauge("site_accepted", "1 if the latest round's sum holds it.", accepted, "site")
    if links:
        flagged = {(site,): site in links.flags for site in sites}
        yield gauge("site_link_flagged", "1 after a lasting jump on its link.", flagged, "site")
        for name, field, meaning in (
            ("site_reply_seconds", "seconds", "How long its reply took"),
            ("site_request_bytes", "request_bytes", "The size of the request"),
            ("site_reply_bytes", "reply_bytes", "The size of its reply"),
        ):
            values = {(trip.site, trip.step): getattr(trip, field) for trip in links.trips}
            yield gauge(name, f"{meaning}, in the latest round.", values, "site", "step")


def expiry_gauge(ending: list[Expiry]) -> GaugeMetricFamily:
    values = {(each.kind, each.holder): each.at for each in ending}
    meaning = "When a token, a bulletin or a certificate expires, in Unix time."
    return gauge("expiry_timestamp_seconds", meaning, values, "kind", "holder")


def _times(
    name: str, meaning: str, values: Mapping[Any, float], label: str
) -> Iterator[GaugeMetricFamily]:
    """Yield a gauge under Prometheus's name for a time, and under that of the first release."""
    for unit in ("timestamp_seconds", "seconds"):
        yield gauge(f"{name}_{unit}", f"{meaning}, in Unix time.", values, label)


def gauge(name: str, meaning: str, values: Mapping[Any, float], *labels: str) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"secagg_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, float(value))
    return family
