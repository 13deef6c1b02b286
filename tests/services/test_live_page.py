"""The live page, `status` and the metrics, from a coordinator's folder that changes under them."""

import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx
import pytest
import uvicorn
from prometheus_client import CollectorRegistry

from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.enrolment.jobs import jobs_in, plan_code
from secagg.enrolment.organisation import open_organisation
from secagg.enrolment.tls import CERTIFICATE
from secagg.runs.results import Summary
from secagg.services import live_page
from secagg.services.board.contents import Progress
from secagg.services.board.hosting import HOSTING, Hosting, JobRecords
from secagg.services.control import RUN_STATUS, RUNNING, Connection, RunStatus, holding
from secagg.services.live_page import LivePage
from secagg.services.metrics import Metrics
from secagg.services.status import status
from secagg.storage.disk import folder_lock
from secagg.storage.party_folder import PLAN, parse_plan
from tests.commands import SITES, agree, enrol_everyone, secagg
from tests.reports.browser import chromium
from tests.reports.folders import MARKUP, a_round, write_run
from tests.services.hosts import eventually
from tests.services.test_proxy import certify

HUB = Path("hub")
CONNECTIONS = {site: Connection(connected=site != "west", second_at=None) for site in SITES}


@dataclass
class Page:
    port: int
    metrics: CollectorRegistry = field(default_factory=CollectorRegistry)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    def html(self):
        return httpx.get(self.url, timeout=60).raise_for_status().text

    def gauge(self, name, **labels):
        return self.metrics.get_sample_value(f"secagg_{name}", labels)


@contextmanager
def serving(port=0, host="127.0.0.1"):
    with socket.create_server(("127.0.0.1", port)) as listener:
        page = Page(listener.getsockname()[1])
        page.metrics.register(Metrics(HUB, CONNECTIONS.copy))
        app = LivePage(HUB, f"{host}:{page.port}", CONNECTIONS.copy).app
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield page
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(autouse=True)
def enrolled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(live_page, "_FRESH_SECONDS", 0)
    enrol_everyone()


@pytest.fixture
def page():
    with serving() as served:
        yield served


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    rebound = "--host-resolver-rules=MAP rebound.test 127.0.0.1"
    with chromium(tmp_path_factory.mktemp("chromium"), rebound) as started:
        yield started


def publish(out, *rounds, status="running", planned=5):
    write_run(out, *rounds, status=status, sites=3)
    last = Summary.find(out).rounds[-1]
    RunStatus(out=out.absolute(), rounds=planned, last=last).write(HUB / RUN_STATUS)


def test_an_open_page_follows_a_federation_from_no_plan_to_a_stopped_run(browser, page):
    text, _, _ = browser.open(page.url)
    assert "No plan yet" in text
    agree()
    eventually(lambda: "No run yet" in browser.text())
    assert "2 of 3" in browser.text()
    assert re.search(r"west\s+\d+\s+not connected", browser.text())

    rounds = [
        a_round(sites=SITES, accuracy=0.5),
        a_round({"west": f"too long {MARKUP}"}, SITES, **{"accuracy": 0.75, MARKUP: 1}),
    ]
    out = Path(MARKUP)
    with holding(HUB / RUNNING, ""):
        publish(out, *rounds)
        eventually(lambda: "Round 3 of 5" in browser.text())
    assert f"left out: too long {MARKUP}" in browser.text()
    assert "75.0%" in browser.text()
    assert browser.evaluate("document.title") == "running, 2 of 5 · secagg"
    assert browser.evaluate("document.querySelectorAll('#scores svg').length") >= 2

    Summary.find(out).model_copy(update={"status": "failed", "failure": MARKUP}).write(out)
    eventually(lambda: f"It stopped: {MARKUP}" in browser.text())
    assert "Stopped after 2 of 5 rounds" in browser.text()
    assert browser.evaluate("document.images.length") == 0
    assert not browser.logged()
    assert browser.asked() == {page.url}


def test_relays_are_shown_apart_from_the_sites(page, monkeypatch):
    for relay, connected in {"near": True, "far": False, "gone": None}.items():
        secagg(f"relay init {relay} --name {relay} --org east.bulletin.json")
        secagg(f"org enrol east-root {relay}.request.json")
        if connected is not None:
            monkeypatch.setitem(CONNECTIONS, relay, Connection(connected=connected, second_at=None))
    agree()
    text = " ".join(re.sub("<.*?>", "", page.html()).split())
    for words in ("2 of 3", "near is connected", "far is not connected", "gone is revoked"):
        assert words in text
    assert [page.gauge("relay_connected", relay=name) for name in ("near", "far")] == [1, 0]
    assert page.gauge("site_connected", site="near") is None


def test_an_open_page_says_when_the_coordinator_is_gone_and_comes_back_with_it(browser):
    with serving() as page:
        assert "does not answer" not in browser.open(page.url)[0]
    eventually(lambda: "The coordinator does not answer" in browser.text())
    with serving(page.port):
        eventually(lambda: "does not answer" not in browser.text())


def test_markup_that_slipped_in_could_run_no_script(browser, page):
    browser.open(page.url)
    slipped = "<img id=slipped src=/ onerror='window.ran = true'>"
    ran = browser.evaluate(
        f"""new Promise(done => {{
            document.body.insertAdjacentHTML("beforeend", "{slipped}");
            slipped.addEventListener("error", () => done(Boolean(window.ran)));
        }})"""
    )
    assert ran is False
    assert "frame-ancestors 'none'" in httpx.get(page.url).headers["content-security-policy"]


def test_a_website_whose_name_leads_to_loopback_is_shown_nothing(browser, page):
    agree()
    text, _, _ = browser.open(f"http://rebound.test:{page.port}/")
    assert text.startswith("Open this page by its IP address")
    assert "north" in browser.open(f"http://localhost:{page.port}/")[0]


def test_the_page_answers_only_to_names_that_no_stranger_can_own():
    own = ["127.0.0.1:1", "localhost", "LocalHost:8080", "[::1]:9470", "[::1]", "hub.example:1"]
    others = ["", "a.test", "localhost.a.test", "127.0.0.1.a.test:80", "a.test:1@127.0.0.1", "[a]"]
    with serving(host="Hub.example") as page, httpx.Client() as client:
        found = {h: client.get(page.url, headers={"host": h}).status_code for h in own + others}
    assert found == dict.fromkeys(own, 200) | dict.fromkeys(others, 421)


def test_the_page_only_reads_and_serves_no_file(page):
    assert httpx.post(page.url).status_code == 405
    assert httpx.get(f"{page.url}key.json").status_code == 404


def test_a_coordinator_with_no_plan_has_metrics_and_a_status(page):
    assert (page.gauge("plan_readable"), page.gauge("running")) == (0, 0)
    assert "no plan yet" in secagg("status hub")


def test_the_plan_is_replaced_while_the_coordinator_serves(page):
    agree()
    publish(Path("first"), a_round(sites=SITES, accuracy=0.5), status="completed", planned=1)
    first = (HUB / PLAN).read_bytes()
    agree("--set rounds=3", "second.json")
    second = (HUB / PLAN).read_bytes()

    (HUB / PLAN).write_bytes(first)  # as when `accept` has written all but the plan, and died
    assert "is not signed by" in page.html()
    assert page.gauge("plan_readable") == 0

    with ThreadPoolExecutor() as pool, folder_lock(HUB):  # this time it goes on
        readers = (page.html, partial(page.gauge, "plan_readable"), lambda: list(status(HUB)))
        html, readable, lines = asked = [pool.submit(each) for each in readers]
        assert not wait(asked, timeout=0.5).done
        (HUB / PLAN).write_bytes(second)
    assert "Completed after 1 of 1 rounds" in html.result()
    assert readable.result() == 1
    assert "completed, 1 of 1 rounds done" in lines.result()[-2]
    with holding(HUB / RUNNING, ""):  # the next run is loading its data
        assert "Completed after 1 of 1 rounds" in page.html()


def test_results_that_are_damaged_or_gone_leave_the_rest_of_the_page(page):
    agree()
    publish(Path("out"), a_round(sites=SITES, accuracy=0.5))
    Path("out/summary.json").write_text("{")
    assert "summary.json" in page.html()
    assert "bulletin of east" in page.html()
    shutil.rmtree("out")
    assert "bulletin of east" in page.html()


def test_what_is_about_to_expire_is_named_with_its_remedy(page):
    agree()
    assert "Renew now" not in page.html()
    secagg("org renew east-root --days 3.5")
    secagg("accept hub east.bulletin.json")
    words = " ".join(page.html().split())
    assert "the bulletin of east expires in 3 days." in words
    assert "east starts its service, or runs `secagg org renew`" in words
    until = page.gauge("expiry_timestamp_seconds", kind="bulletin", holder="east")
    for name in ("vouched_until_timestamp_seconds", "vouched_until_seconds"):
        assert page.gauge(name, organisation="east") == until
        assert page.gauge(name, organisation="west") - until == pytest.approx(26.5 * 86_400, abs=99)


def post(name, act=lambda organisation: None):
    with open_organisation(Path(f"{name}-root")) as organisation:
        act(organisation)
        BulletinFolder(HUB).keep(organisation.bulletin)


def test_jobs_are_shown_from_their_proposal_to_their_end(browser, page):
    Hosting(address="hub.example:9092", listen="127.0.0.1:0").write(HUB / HOSTING)
    for name in SITES:
        post(name)
    text, _, _ = browser.open(page.url)
    assert "Joined so far: east, north (north, coordinator), west." in text
    secagg("plan propose local *.bulletin.json --set attack.count=0")
    plan = parse_plan(Path(PLAN), Path(PLAN).read_bytes())
    post("east", lambda east: (east.propose(plan, "study"), east.sign(plan)))
    eventually(lambda: "awaiting approval from north, west" in browser.text())
    (job,) = jobs_in(BulletinFolder(HUB).all())
    assert f"study {job.id}" in browser.text()
    assert plan_code(job.text) not in page.html()

    for name in ("north", "west"):
        post(name, lambda organisation: organisation.sign(plan))
    assert ">queued<" in page.html()
    for state in ("running", "done", "stopped"):
        JobRecords.note(HUB, job.key, Progress(state=state, note=MARKUP))
        assert f">{state}: &lt;img" in page.html()
        assert (page.gauge("jobs", state=state), page.gauge("jobs", state="queued")) == (1, 0)
    post("west", lambda west: west.cancel(job.text))
    eventually(lambda: "cancelled by west" in browser.text())
    assert not browser.logged()


def test_a_renewed_certificate_counts_only_once_it_is_served():
    agree()
    certify("own", "hub.example")  # for 8 days
    settings = Hosting(address="hub.example:9092", listen="127.0.0.1:0", certificate="own.pem")
    settings.write(HUB / HOSTING)

    def days_left(page):
        until = page.gauge("expiry_timestamp_seconds", kind="certificate", holder=settings.address)
        return round((until - time.time()) / 86_400)

    with serving() as page:
        shutil.copy(HUB / CERTIFICATE, "own.pem")
        assert days_left(page) == 8
        assert re.search(r"certificate of hub.example:9092[^/]*/[^/]*/[^/]*>7 days", page.html())
    with serving() as page:
        assert days_left(page) > 365
