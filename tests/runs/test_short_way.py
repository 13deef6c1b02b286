"""Whole runs take the short way, and their logs, scores and models do not depend on it."""

import json
from collections import Counter

import pytest

from secagg.audit.records import AUDIT_LOG
from secagg.config.loading import find_config, load_config
from secagg.errors import ConfigError, VerificationError
from secagg.reports.auditing import audit
from secagg.training.torch_trainer import TorchTrainer
from secagg.transports.flower.transport import GridTransport
from tests.runs.test_resume import Crash, config, run

TABLE = ["engine=inprocess", "sites=4", "rounds=3", "filter.rule=none", "attack.count=0"]


@pytest.fixture
def trips(monkeypatch):
    seen, exchange = Counter(), GridTransport.exchange

    def counted(self, requests):
        seen[self.message_type, next(iter(requests.values())).step] += 1
        return exchange(self, requests)

    monkeypatch.setattr(GridTransport, "exchange", counted)
    return seen


def rounds(out):
    return json.loads((out / "summary.json").read_text())["rounds"]


def test_after_the_first_round_no_upload_takes_a_trip_and_the_log_proves_the_terms(
    tmp_path, trips, monkeypatch
):
    run(config("rounds=3", "attack.count=0"), tmp_path)
    assert [trips["train", step] for step in ("train", "upload", "unmask")] == [3, 1, 0]
    assert "the log is whole" in list(audit(tmp_path))[-1]
    assert b"pads" not in (tmp_path / AUDIT_LOG).read_bytes()
    monkeypatch.setattr("secagg.protocol.terms.Terms.proposal_suits", False)
    with pytest.raises(VerificationError, match="let the early uploads stand, but"):
        list(audit(tmp_path))


def test_scores_that_ride_are_those_of_a_tally_even_after_a_crash(tmp_path, trips, monkeypatch):
    run(load_config(find_config("tabular"), TABLE), tmp_path / "tallied")
    tallies = trips.pop(("query.secagg_tally", "train"))
    riding = load_config(find_config("tabular"), [*TABLE, "evaluation.with_training=true"])
    train = TorchTrainer.train

    def crashing(trainer, model, site, round_):
        if (site, round_) == (2, 3):
            raise Crash
        return train(trainer, model, site, round_)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(TorchTrainer, "train", crashing)
        run(riding, tmp_path / "riding")
    run(riding, tmp_path / "riding", resume=True)
    assert trips["query.secagg_tally", "train"] == tallies - 2
    for tallied, rode in zip(
        rounds(tmp_path / "tallied"), rounds(tmp_path / "riding"), strict=True
    ):
        assert rode["metrics"] == pytest.approx(tallied["metrics"], abs=1e-3)
        assert rode["metrics"]["scored_sites"] == 4
    assert "the log is whole" in list(audit(tmp_path / "riding"))[-1]


def test_scores_that_come_late_cannot_choose_the_best_model():
    with pytest.raises(ConfigError, match="does not go with best, patience or every"):
        config("evaluation.with_training=true", "evaluation.patience=2")


@pytest.mark.parametrize("settings", [(), ("filter.rule=none", "strategy.fraction=0.8")])
def test_scores_do_not_ride_in_sums_that_leave_sites_out(settings):
    with pytest.raises(ConfigError, match="would show its labels"):
        config("evaluation.with_training=true", *settings)
