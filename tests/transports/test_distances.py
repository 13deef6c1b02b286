"""A plan's limit on distance: whom a round leaves out, and what the audit log then shows."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from flwr.serverapp.strategy import FedAvg

from secagg import SecureStrategy
from secagg.audit.records import Line
from secagg.config.loading import find_config, load_config
from secagg.config.schema import Config
from secagg.crypto.signing import fingerprint
from secagg.enrolment.planning import plan_text
from secagg.enrolment.provisioning import write_federation
from secagg.errors import ConfigError
from secagg.experiments.runner import run_config
from secagg.protocol.messages import Train
from secagg.runs.loop import run_rounds
from secagg.runs.proposal import in_plain_words
from secagg.storage.party_folder import open_party
from secagg.transports import distances
from secagg.transports.distances import DistanceLimit, RoundTrip
from tests.audit.test_verify import edited, finished_run

LIMIT = "aggregation.max_km=1000"
KEYS = {"site-0": b"a key"}


def plan_with(*settings):
    return load_config(find_config("local"), list(settings)).plan()


def timed(microseconds, key=KEYS["site-0"]):
    return {"site-0": RoundTrip(key=fingerprint(key), microseconds=microseconds)}


@pytest.fixture(autouse=True)
def naps(monkeypatch):
    """The waits that were asked for. They take no time."""
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(distances, "time", clock)
    return taken


@pytest.mark.parametrize(
    ("found", "is_out"),
    [
        (timed(6671), False),  # light goes 1,000 km and back in 6,671.3 microseconds
        (timed(6672), True),
        ({}, True),
        (timed(100, b"another key in its name"), True),
    ],
)
def test_a_site_must_be_shown_to_be_within_the_limit(found, is_out):
    assert ("site-0" in DistanceLimit(plan_with(LIMIT), lambda: found).beyond(KEYS)) == is_out


def test_with_no_limit_an_unmeasured_site_takes_part_at_once(naps):
    assert DistanceLimit(plan_with(), dict).beyond(KEYS) == {}
    assert not naps


def test_a_round_waits_for_a_site_that_was_busy(naps):
    limit = DistanceLimit(plan_with(LIMIT), lambda: timed(30_000 if sum(naps) < 4 else 2000))
    assert limit.beyond(KEYS) == {}
    assert limit.microseconds == {"site-0": 2000}


def test_a_far_site_holds_up_only_the_first_round(naps):
    limit = DistanceLimit(plan_with(LIMIT), lambda: timed(40_000))
    first, waited = limit.beyond(KEYS), len(naps)
    assert limit.beyond(KEYS) == first != {}
    assert len(naps) == waited


def test_the_limit_is_in_the_signed_plan_and_its_plain_words():
    plan = plan_with(LIMIT)
    assert Config.of_plan(plan).aggregation.max_km == 1000
    assert "within 1,000 km" in in_plain_words(plan)
    assert b"max_km" not in plan_text(plan_with())


def test_whatever_cannot_measure_refuses_a_limit(tmp_path):
    config = load_config(find_config("quickstart"), [LIMIT])
    with pytest.raises(ConfigError, match="max_km"):
        run_config(config, tmp_path / "out", print)
    assert not (tmp_path / "out").exists()
    write_federation(tmp_path / "all", config.plan())
    with pytest.raises(ConfigError, match="max_km"):
        SecureStrategy(FedAvg(), tmp_path / "all")._begin(grid=None)


def test_the_audit_log_has_each_rounds_distances_and_holds_the_run_to_them(tmp_path, monkeypatch):
    def measuring(job, grid):
        def round_trips():
            trips = {}
            for folder in job.federation.glob("sites/*"):
                key = fingerprint(open_party(folder)[0].key.public.raw)
                is_far = folder.name == "site-0" and not reports
                trips[folder.name] = RoundTrip(key=key, microseconds=40_000 if is_far else 2000)
            return trips

        run_rounds(replace(job, round_trips=round_trips, watch=lambda *r: reports.append(r)), grid)

    reports = []
    monkeypatch.setattr("secagg_server.app.run_rounds", measuring)
    monkeypatch.setattr("secagg.experiments.runner._runnable", lambda config: config)
    run = finished_run(tmp_path, LIMIT, "attack.count=0")
    (first, links), (second, _) = reports
    assert list(first.excluded) == ["site-0"] and "site-0" in second.accepted
    assert links.round_trip_microseconds["site-0"] == 40_000
    shown = run.verify()
    assert shown.index("says: site-0 5,996 km, site-1 300 km") < shown.index("says: site-0 300 km")

    records = run.records()
    at = [each.kind for each in records].index("distances")
    before, round_ = records[:at], records[at + 1]
    before.append(edited(records[at], microseconds={"site-1": 40_000}))
    run.rewrite(before)
    train = run.resigned(Train, round_.train, log=Line.split(run.lines()[-1].strip()).digest)
    run.rewrite([*before, edited(round_, train=train)])
    run.refused("it asks site-1, who is not shown to be within max_km")
