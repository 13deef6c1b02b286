"""The coordinator's queue. Each attempt is a real `submit`, which here finds no coordinator."""

import time
from pathlib import Path

import pytest

from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.enrolment.home import Home
from secagg.enrolment.jobs import jobs_in
from secagg.enrolment.organisation import open_organisation
from secagg.enrolment.trust import held_plan
from secagg.services import job_runner
from secagg.services.board.hosting import HOSTING, HostedBoard, Hosting, JobRecords
from secagg.services.control import Connection
from secagg.storage.party_folder import parse_plan
from tests.commands import SITES, secagg
from tests.services.hosts import eventually

HUB = Path("north/coordinator")


@pytest.fixture(autouse=True)
def board(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job_runner, "_GLANCE_SECONDS", 0.05)
    Home(Path("north")).enrol("coordinator", "north")
    Hosting(address="127.0.0.1:1", listen="127.0.0.1:1").write(HUB / HOSTING)
    for name in SITES:
        Home(Path(name)).enrol("site", name)
        change(name, lambda _: None)


def change(name, act):
    with open_organisation(Path(name, "root")) as organisation:
        act(organisation)
        HostedBoard(HUB).post(organisation.bulletin)


def proposed(rounds, signers=SITES):
    secagg(f"job propose local --dir north --set attack.count=0 --set rounds={rounds}")
    (job,) = (
        job for job in jobs_in(BulletinFolder(HUB).all()) if job.plan.experiment["rounds"] == rounds
    )
    for name in signers:
        change(name, lambda organisation: organisation.sign(job.plan))
    return job


def running(*connected):
    seen = {
        name: Connection(connected=name in connected, second_at=None)
        for name in {*SITES, *connected}
    }
    return job_runner.running_jobs(HUB, lambda: seen)


def progress_of(job):
    found = JobRecords.find(HUB).get(job.key)
    return f"{found.state}: {found.note}" if found else ""


def test_the_first_approved_job_waits_for_its_sites_until_it_is_cancelled():
    unapproved, first, second = proposed(1, ["north", "east"]), proposed(2), proposed(3)
    with running("north"):
        eventually(lambda: progress_of(first) == "running: waiting for east, west")
        assert parse_plan(HUB, held_plan(HUB)) == first.plan
        assert progress_of(second) == ""
        kept = (path := HUB / "bulletins/north.bulletin.json").read_bytes()
        path.write_text("damaged")
        time.sleep(0.3)
        assert progress_of(first).startswith("running")
        path.write_bytes(kept)
        change("west", lambda west: west.cancel(first.text))
        eventually(lambda: "waiting for" in progress_of(second))
    assert (progress_of(unapproved), progress_of(first)) == ("", "cancelled: ")
    assert held_plan(HUB) == second.text


def test_a_relay_does_not_count_towards_the_sites_that_a_job_needs():
    Home(Path("east")).enrol("relay", "east")
    change("east", lambda _: None)
    job = proposed(2)
    assert job.plan.relays == {"east-relay": "east"}
    with running("north", "east", "east-relay"):
        eventually(lambda: progress_of(job))
        eventually(lambda: progress_of(job) != "running: starting")
        assert progress_of(job) == "running: waiting for west"


@pytest.mark.long
def test_a_job_that_keeps_failing_is_stopped_with_its_cause(monkeypatch):
    monkeypatch.setattr(job_runner, "ATTEMPTS", 2)
    monkeypatch.setattr(job_runner, "FIRST_PAUSE_SECONDS", 0.5)
    job, following = proposed(2), proposed(3)
    with running(*SITES):
        eventually(lambda: "it will try again: no coordinator is running" in progress_of(job))
        eventually(lambda: progress_of(job).startswith("stopped: no coordinator is running"))
    assert "restart `secagg host`" in secagg("job list --dir north")
    assert progress_of(following) == ""
    with running():
        eventually(lambda: "waiting for" in progress_of(job))
