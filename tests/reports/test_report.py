"""Figures, comparisons and reports, from folders that are written here without any training."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from secagg.cli.comparing import compare, show_comparison
from secagg.errors import ConfigError
from secagg.reports.comparison import Spread, StoredRun, read_groups
from secagg.reports.figures import StepCost, step_costs
from secagg.reports.guarantees import guarantees
from secagg.reports.pages import write_comparison_report, write_run_report
from tests.reports.browser import chromium
from tests.reports.folders import MARKUP, SITES, a_round, write_run

RISKS = ["noise-hides-poison", "verdicts-leak"]


@pytest.fixture
def attacked(tmp_path):
    return write_run(
        tmp_path / "attacked",
        a_round({"site-3": f"too long {MARKUP}"}, accuracy=0.5),
        a_round({"site-0": "points away", "site-1": "late: no reply within 5 s"}, accuracy=0.7),
        a_round({"site-3": "in quarantine until round 9"}, sites=SITES[1:], accuracy=0.9),
        a_round({"site-3": "vanished"}, failure="too few sites"),
        attack={"count": 1},
    )


@pytest.fixture
def sweep(tmp_path):
    folder, runs = tmp_path / "sweep", []
    for name, keys, scores in (
        ("[b]masks", {}, (0.8, 0.9)),
        ("plain", {"baseline": "krum"}, [0.1]),
    ):
        for seed, score in enumerate(scores):
            place = f"{len(runs)}/seed-{seed}"
            write_run(folder / place, a_round(accuracy=score), seed=seed, **keys)
            runs.append({"variant": name, "seed": seed, "folder": place, "failure": None})
    runs.append({"variant": "broken", "seed": 0, "folder": "broken/seed-0", "failure": MARKUP})
    (folder / "sweep.json").write_text(json.dumps({"format": 1, "runs": runs}))
    return folder


def test_figures_count_rejections_and_not_absences(attacked):
    run = StoredRun.read(attacked)
    assert (run.sites, run.attackers) == (list(SITES), {"site-3"})
    verdicts = [run.verdict(run.summary.rounds[1], site) for site in SITES]
    assert verdicts == ["excluded", "absent", "accepted", "accepted"]
    assert run.figures == {
        "accuracy": 0.9,
        "attackers_caught": 2 / 3,
        "honest_wronged": 1 / 7,
        "seconds_per_round": 2.5,
        "bytes_per_round": 450,
    }
    assert step_costs(run) == [StepCost("judge", 0.5, 150), StepCost("tallies", 1.0, 300)]


def test_figures_without_meaning_are_left_out(tmp_path):
    assert "attackers_caught" not in StoredRun.read(write_run(tmp_path / "calm", a_round())).figures
    median = write_run(tmp_path / "median", a_round(), baseline="median", attack={"count": 1})
    assert not {"attackers_caught", "honest_wronged"} & StoredRun.read(median).figures.keys()


def test_a_deployment_has_its_own_names_and_is_no_simulation(tmp_path, attacked):
    names = ["york", "bath", "hull", "ely"]
    folder = write_run(tmp_path / "real", a_round(sites=names), attack={"count": 1})
    assert StoredRun.read(folder).attackers == {"york"}
    assert "one person held" not in write_run_report(folder).read_text("utf-8")
    assert "one person held" in write_run_report(attacked).read_text("utf-8")


@pytest.mark.parametrize("name", ["resolved.toml", "summary.json", "links.jsonl"])
def test_a_damaged_file_is_named(attacked, name):
    (attacked / name).write_bytes(b"\xff{\n")
    with pytest.raises(ConfigError, match=f"{name} is damaged"):
        StoredRun.read(attacked)


def test_a_folder_without_a_run_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"has no resolved\.toml"):
        StoredRun.read(tmp_path)
    with pytest.raises(ConfigError, match="no such folder"):
        StoredRun.read(tmp_path / "missing")


@pytest.mark.parametrize(
    ("keys", "held", "not_held"),
    [
        ({}, "was masked", "coordinator saw a sketch"),
        ({"aggregation": {"judge": "sites"}}, "was masked", "lengths and angles"),
        ({"aggregation": {"scheme": "ckks"}}, "was encrypted", "referee held the key"),
        ({"aggregation": {"referee": True}}, "were screened", "referee saw a sketch"),
        ({"filter": {"rule": "none"}}, "was masked", "not screened"),
        ({"filter": {"enforce": False}}, "was masked", "only watched"),
        ({"privacy": {"epsilon": 8.0, "accept": RISKS}}, "Noise", "outside ε"),
    ],
)
def test_guarantees_follow_the_config(tmp_path, keys, held, not_held):
    found = guarantees(StoredRun.read(write_run(tmp_path / "run", a_round(), **keys)))
    assert any(each.held and held in each.title for each in found)
    assert any(not each.held and not_held in each.title for each in found)


def test_a_baseline_is_promised_nothing(tmp_path):
    folder = write_run(tmp_path / "run", a_round(), baseline="fedavg")
    assert not any(each.held for each in guarantees(StoredRun.read(folder)))
    assert "Unprotected" in write_run_report(folder).read_text("utf-8")


@pytest.mark.parametrize(
    "rounds", [[], [a_round()], [a_round(rmse=0.0, r2=-1e300)], [a_round(accuracy=1.0)] * 101]
)
def test_a_run_with_little_to_draw_has_a_report(tmp_path, rounds):
    folder = write_run(tmp_path / "run", *rounds, status="interrupted")
    assert "interrupted after" in write_run_report(folder).read_text("utf-8")
    page = write_comparison_report([folder], tmp_path / "out.html").read_text("utf-8")
    assert "0 of 1 completed" in page


def test_seeds_are_one_group_and_unfinished_runs_stay_out_of_its_mean(tmp_path):
    one = write_run(tmp_path / "one", a_round(accuracy=0.5))
    two = write_run(tmp_path / "two", a_round(accuracy=1.0), seed=1, engine="local")
    cut = write_run(tmp_path / "cut", a_round(accuracy=0.0), seed=2, status="running")
    (group,) = read_groups([one, two, cut, one])
    assert (group.name, group.figure("accuracy")) == ("one", Spread(0.75, 0.5, 1.0))
    assert group.troubles == ["seed 2 unfinished after 1 of 1 rounds"]


def test_the_terminal_shows_a_sweep_as_text(sweep, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    show_comparison([sweep])
    printed = capsys.readouterr().out
    for words in ("[b]masks", "85.0%", "80.0 to 90.0%", "unprotected", f"failed: {MARKUP}"):
        assert words in printed
    assert "different tasks" not in printed


def test_runs_of_different_tasks_are_said_to_be(tmp_path, attacked, capsys):
    other = write_run(tmp_path / "other", a_round(rmse=3.0), sites=5, model={"hidden": [8]})
    compare([attacked, other], tmp_path / "out.html")
    for text in (capsys.readouterr().out, (tmp_path / "out.html").read_text("utf-8")):
        assert "differ in model.hidden, sites" in " ".join(text.split())


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started


def test_reports_open_with_no_error_and_no_request(browser, attacked, sweep, tmp_path):
    comparison = write_comparison_report([sweep, attacked], tmp_path / "comparison.html")
    for page in (write_run_report(attacked), comparison):
        text, logged, asked = browser.open(page.as_uri())
        assert MARKUP in text
        assert not logged
        assert not asked


def test_an_image_that_slipped_in_would_be_noticed_and_blocked(browser, attacked):
    page, served = write_run_report(attacked), []

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            served.append(self.rfile.readline())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/image.png"
        html = page.read_text("utf-8").replace("<main>", f'<main><img src="{url}">')
        page.write_text(html, "utf-8")
        _, logged, asked = browser.open(page.as_uri())
        server.shutdown()
    assert logged
    assert asked == {url}
    assert not any(served)
