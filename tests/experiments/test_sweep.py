"""Sweeps, baselines and private runs, as a researcher starts them."""

import csv
import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from secagg import SecAggError
from secagg.config.loading import find_config, load_config
from secagg.experiments.runner import run_config
from secagg.training.torch_trainer import TorchTrainer
from tests.commands import secagg

BASE = 'engine = "inprocess"\nsites = 3\nrounds = 1\nfilter.rule = "none"\ntraining.steps = 1\n'


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


def sweep(text, options=""):
    Path("sweep.toml").write_text(f"{BASE}[sweep]\n{text}")
    return secagg(f"run sweep.toml --out out {options}")


def run(name, *overrides):
    config = load_config(find_config(name), ["engine=inprocess", *overrides])
    return run_config(config, Path("out"), lambda report: None)


@pytest.mark.long
def test_compare_shows_the_unfiltered_runs_failing_and_the_filtered_ones_learning():
    smaller = "--set sweep.seeds=[0] --set rounds=2 --set sites=5 --set attack.count=1"
    shown = secagg(f"run {find_config('compare')} --out out {smaller}")
    rows = table("out/results.csv")
    assert [row["protected"] for row in rows] == ["False", "True", "True", "True"]
    assert [float(row["accuracy"]) > 0.7 for row in rows] == [False, False, True, True]
    assert [float(row["attackers_caught"]) for row in rows] == [0, 0, 1, 1]
    assert (
        "unprotected" in shown.lower() and "CKKS and filter" in Path("out/report.html").read_text()
    )
    sites = table("out/masks-and-filter/seed-0/rounds.csv")
    assert [(row["verdict"], row["attacker"]) for row in sites[3:5]] == [
        ("accepted", "False"),
        ("excluded", "True"),
    ]
    assert len(sites) == 10 and 9 < float(sites[4]["length"]) < 12
    events = EventAccumulator("out/masks-and-filter/seed-0/tensorboard").Reload()
    assert events.Scalars("accuracy")[-1].value == pytest.approx(float(rows[2]["accuracy"]))


def test_a_sweep_is_the_product_of_its_values_and_goes_on_past_a_failure(monkeypatch):
    text = 'seeds = [1, 2]\nvalues.model.hidden = [[], [8]]\nvariants."=cmd()".baseline = "fedavg"'
    evaluate, trained = TorchTrainer.evaluate, []

    def failing(self, model):
        trained.append((self.config.model.hidden, self.config.seed))
        return 1 / 0 if len(trained) == 2 else evaluate(self, model)

    monkeypatch.setattr(TorchTrainer, "evaluate", failing)
    with pytest.raises(SecAggError, match="1 of 4 runs failed"):
        sweep(text)
    rows = table("out/results.csv")
    assert [row["status"] for row in rows] == ["completed", "failed", "completed", "completed"]
    assert rows[0]["variant"] == "'=cmd(), model.hidden=[]"
    with pytest.raises(SecAggError, match="add --resume"):
        sweep(text)
    with pytest.raises(SecAggError, match="rounds: this run began with 1"):
        sweep(text, "--resume --set rounds=2")
    sweep(text, "--resume")
    assert trained[4:] == [([], 2)]
    assert {row["status"] for row in table("out/results.csv")} == {"completed"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('values."filter.rule" = ["none", "nothing"]', "filter.rule=nothing.*nothing named"),
        ("values.sites = [3, 2]", "sites=2"),
        ("variants.a = {}\nvariants.b.attack.name = 'x'", "'b'.*nothing named 'x'"),
        (
            "variants.a = {}\nvariants.b.data = { name = 'table', path = 'no.csv', label = 'y' }",
            "no.csv",
        ),
        ("values.rounds = 3", "give a list"),
        ("values.seed = [1, 2]", "sweep.seeds"),
        ("seeds = [1, 1]", "listed twice"),
        ('variants."A b" = {}\nvariants."a/b" = {}', "too alike"),
        ("variant = 1", "variant: unknown key"),
    ],
)
def test_a_sweep_is_checked_whole_before_its_first_run(text, cause):
    with pytest.raises(SecAggError, match=cause):
        sweep(text)
    assert not Path("out").exists()


@pytest.mark.parametrize("baseline", ["median", "trimmed-mean", "krum", "pooled", "alone"])
def test_a_baseline_that_resists_the_attacker_learns(baseline):
    last = run("quickstart", f"baseline={baseline}", "sites=5", "rounds=2").rounds[-1]
    assert last.metrics["accuracy"] > 0.6
    assert len(last.excluded) == (4 if baseline == "krum" else 0)
    assert Path("out/model.safetensors").exists() == (baseline != "alone")


def test_a_baseline_trains_on_a_table():
    last = run("tabular", "baseline=pooled", "rounds=1").rounds[-1]
    assert last.metrics["auroc"] > 0.95


def test_private_still_learns_and_spends_just_its_budget():
    summary = run(
        "private", "sites=12", "aggregation.min_sites=12", "rounds=2", "privacy.epsilon=20"
    )
    assert (
        summary.rounds[-1].metrics["accuracy"] > 0.4
        and "train_loss" not in summary.rounds[-1].metrics
    )
    assert summary.rounds[0].epsilon < summary.rounds[1].epsilon == pytest.approx(20)


def test_a_private_table_needs_its_scaling_declared_and_gives_no_scores():
    Path("t.csv").write_text("x,y\n" + "".join(f"{row},{'ab'[row % 2]}\n" for row in range(40)))
    settings = ["data.path=t.csv", "data.label=y", "privacy.epsilon=1", "filter.rule=none"]
    settings += ["aggregation.referee=false", "rounds=1", "sites=3"]
    with pytest.raises(SecAggError, match=r"sums for data\.scaling would have no noise"):
        run("tabular", *settings)
    assert run("tabular", *settings, "data.scaling.X=[20, 10]").rounds[0].metrics == {}
    assert json.loads(Path("out/summary.json").read_text())["status"] == "completed"


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["privacy.epsilon=1"], "noise hides poison"),
        (["privacy.epsilon=1", 'privacy.accept=["verdicts-leak", "verdicts-leak"]'], "outside ε"),
        (["privacy.clip=2"], "without it, no noise is added"),
        (["baseline=fedavg", "engine=local"], "runs only with"),
        (
            ["baseline=fedavg", "privacy.epsilon=1", "filter.rule=none"],
            r"does not act on \[privacy\]",
        ),
        (["baseline=krum", "sites=5", "attack.count=2"], "krum needs 7 sites"),
    ],
)
def test_a_config_that_would_promise_too_much_is_refused(overrides, cause):
    with pytest.raises(SecAggError, match=cause):
        run("quickstart", *overrides)


@pytest.mark.parametrize("name", ["report.html", "rounds.csv"])
def test_a_file_of_the_users_own_is_not_written_over(name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    with pytest.raises(SecAggError, match=f"already holds {name}"):
        run("quickstart")
    assert Path("out", name).read_text() == "mine"
