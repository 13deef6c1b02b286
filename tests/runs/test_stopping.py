"""Early stopping, and the best model beside the last."""

import pytest
from pydantic import ValidationError

from secagg.config.schema import Config
from secagg.errors import ConfigError, Declined
from secagg.experiments.runner import run_config
from secagg.runs.results import RoundReport
from secagg.runs.stopping import best_round, is_over
from secagg.storage.model_file import file_sha256
from secagg.training.site import SiteTraining
from tests.commands import secagg
from tests.training.tasks import Rows, config_for

# The rate leaps in round 3, and the model gets worse.
DIVERGING = {"batch_size": 8, "learning_rate": 0.1, "schedule": [1, 1, 300]}


@pytest.mark.parametrize("baseline", [None, "fedavg"])
def test_a_run_stops_when_it_no_longer_improves_and_keeps_its_best_model(tmp_path, baseline):
    settings = {"training": DIVERGING, "evaluation": {"patience": 1}, "baseline": baseline}
    config = config_for(Rows, rounds=9, **settings)

    def interrupt(report):
        if report.round == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_config(config, tmp_path, interrupt)
    summary = run_config(config, tmp_path, print, resume=True)
    assert (summary.status, len(summary.rounds), summary.best_round) == ("completed", 3, 2)
    assert file_sha256(tmp_path / "best.safetensors") == summary.rounds[1].model_sha256
    assert file_sha256(tmp_path / "model.safetensors") == summary.rounds[2].model_sha256
    assert "stopped early, after round 3" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("task", "best", "shown"), [("Counted", "said yes", "accuracy"), ("Dicts", "loss", "loss")]
)
def test_the_terminal_shows_the_scores_that_a_task_has(tmp_path, task, best, shown):
    (path := tmp_path / "c.toml").write_text(
        f'sites = 3\nrounds = 1\ntask.name = "tests.training.tasks:{task}"\n'
        f'evaluation = {{ best = "{best}", goal = "min" }}'
    )
    printed = secagg(f"run {path} --engine inprocess --out {tmp_path}/out")
    assert f"round 1/1  {best} " in printed and f" {shown} " in printed
    assert f"best {best} " in printed and "best.safetensors" in printed


def rounds_with(*scores):
    """None is a round with no scores, and a negative score is that of a void round."""
    return [
        RoundReport(
            round=number,
            status="void" if score and score < 0 else "completed",
            accepted=[],
            excluded={},
            metrics={} if score is None else {"auroc": abs(score)},
            model_sha256=None,
        )
        for number, score in enumerate(scores, 1)
    ]


def test_only_scored_rounds_that_moved_the_model_use_up_patience():
    config = Config(evaluation={"best": "auroc", "patience": 2})
    waiting = (0.6, 0.8, None, -0.8, -0.8, 0.8)
    assert best_round(config, rounds_with(*waiting)) == 2
    assert not is_over(config, rounds_with(*waiting))
    assert not is_over(config, rounds_with(*waiting, 0.9))
    assert is_over(config, rounds_with(*waiting, 0.7))
    assert (
        best_round(Config(evaluation={"best": "auroc", "goal": "min"}), rounds_with(*waiting)) == 1
    )


def scored_by(*rounds):
    """Each round is its score, and a letter for each site that gave it."""
    reports = rounds_with(*(score for score, _ in rounds))
    return [
        report.model_copy(update={"scored_by": list(sites)})
        for report, (_, sites) in zip(reports, rounds, strict=True)
    ]


def test_only_rounds_that_the_same_sites_scored_are_compared():
    config = Config(evaluation={"best": "auroc", "patience": 2})
    lucky = scored_by((0.6, "abcd"), (0.9, "abc"), (0.7, "abcd"), (0.8, "abcd"))
    assert [best_round(config, lucky[:count]) for count in (2, 3, 4)] == [1, 3, 4]
    assert not is_over(config, lucky)
    late = scored_by((0.9, "abc"), (0.6, "abcd"))
    assert best_round(config, late) == 2
    gone = scored_by((0.9, "abcd"), *[(score, "abc") for score in (0.5, 0.6, 0.7, 0.6, 0.6)])
    assert [best_round(config, gone[:count]) for count in (3, 4, 6)] == [1, 4, 4]
    assert [is_over(config, gone[:count]) for count in (3, 5, 6)] == [False, False, True]


def test_a_round_that_other_sites_scored_says_so(tmp_path, monkeypatch):
    tally, shown = SiteTraining.tally, []

    def away_in_round_2(training, site, *request):
        if (site, len(shown)) == (3, 1):
            raise Declined("it is away")
        return tally(training, site, *request)

    monkeypatch.setattr(SiteTraining, "tally", away_in_round_2)
    config = config_for(Rows, sites=4, rounds=2, evaluation={"best": "loss"})
    summary = run_config(config, tmp_path, shown.append)
    assert summary.best_round == 1
    assert file_sha256(tmp_path / "best.safetensors") == shown[0].model_sha256
    assert "other sites than round 1" in shown[1].warnings[0]


def test_a_score_that_the_run_will_not_have_stops_it_before_it_starts(tmp_path):
    with pytest.raises(ConfigError, match="has no 'rmse': its scores are loss, accuracy"):
        run_config(config_for(Rows, evaluation={"best": "rmse"}), tmp_path, pytest.fail)
    with pytest.raises(ConfigError, match="has no 'auroc': its scores are accuracy, loss"):
        run_config(Config(engine="inprocess", evaluation={"best": "auroc"}), tmp_path, pytest.fail)
    with pytest.raises(ValidationError, match="set goal"):
        config_for(Rows, evaluation={"best": "dice"})
    with pytest.raises(ValidationError, match="the sites give no scores"):
        config_for(Rows, evaluation={"patience": 1}, privacy={"epsilon": 1})
