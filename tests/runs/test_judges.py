"""Which judge a plan or a run gets and keeps, and what a jury does to a whole run."""

import itertools
import json
import math
import os

import pytest

from secagg import provision
from secagg.config.loading import find_config, load_config
from secagg.enrolment.planning import draft_plan
from secagg.errors import ConfigError, Stalled
from secagg.protocol.judges.jury.juror import Juror
from secagg.reports.auditing import audit
from secagg.reports.comparison import StoredRun
from secagg.reports.guarantees import guarantees
from secagg.runs.checkpoint import STATE
from secagg.runs.proposal import in_plain_words
from tests.runs.test_resume import Crash, config, run
from tests.transports import apps
from tests.transports.test_strategy import secure_run


def plan_of(sites, filter="auto", colluders=1, scheme="mask", **more):
    return draft_plan(
        sites, scheme=scheme, filter=filter, colluders=colluders, min_sites=None, **more
    )


@pytest.mark.parametrize(
    ("sites", "arguments", "judge"),
    [
        (5, {}, "sites"),
        (4, {}, "coordinator"),
        (3, {"judge": "sites"}, "sites"),
        (5, {"judge": "coordinator"}, "coordinator"),
        (5, {"referee": True}, "referee"),
        (5, {"scheme": "ckks"}, "referee"),
        (5, {"filter": "none"}, "coordinator"),
        (5, {"organisations": {"site-0": "site-1"}}, "coordinator"),
        (7, {"colluders": 2}, "coordinator"),
        (8, {"colluders": 2}, "sites"),
    ],
)
def test_the_jury_is_the_default_wherever_it_outvotes_a_liar(sites, arguments, judge):
    assert plan_of(sites, **arguments).judge == judge


@pytest.mark.parametrize("name", ["quickstart", "tabular", "starter"])
def test_a_shipped_config_has_a_jury_unless_an_override_brings_a_referee(name):
    assert load_config(find_config(name)).plan().judge == "sites"
    for override in ("aggregation.referee=true", "aggregation.scheme=ckks"):
        assert load_config(find_config(name), [override]).plan().judge == "referee"


def test_a_config_that_asks_for_too_small_a_jury_names_its_key():
    with pytest.raises(ConfigError, match=r"aggregation\.judge: a jury needs sites of 5"):
        config("aggregation.judge=sites", "aggregation.colluders=2")


def test_provisioning_again_keeps_the_judge(tmp_path):
    before = (provision(tmp_path, 5, judge="coordinator") / "plan.json").read_bytes()
    assert b"jury" not in before  # so it is the very plan that an earlier release wrote
    assert (provision(tmp_path, 5) / "plan.json").read_bytes() == before
    with pytest.raises(ConfigError, match="a different 'judge'"):
        provision(tmp_path, 5, judge="sites")


@pytest.mark.parametrize(
    ("sites", "judge", "words"),
    [
        (4, None, "can READ an update of up to about 500 parameters"),
        (4, "sites", "one hostile juror may be able to stall the run or skew a round"),
        (5, None, "Any 2 jurors together can READ"),
        (10, None, "which the coordinator can bring about, 2 can"),
        (10, None, "outvotes up to 2 that lie"),
        (50, None, "of 33 organisations"),
    ],
)
def test_the_plain_words_say_what_the_judge_costs(sites, judge, words):
    assert words in " ".join(in_plain_words(plan_of(sites, judge=judge)).split())


def cut_off(settings, out, reply, monkeypatch, resume=False):
    """Run until the coordinator has stored that reply."""
    replace = os.replace

    def cutting(source, target):
        replace(source, target)
        if str(target).endswith(f"run/round/{reply}"):
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(os, "replace", cutting)
        run(settings, out, resume)


def test_a_run_with_a_jury_resumes_within_each_step_and_its_log_verifies(tmp_path, monkeypatch):
    settings = config("sites=5", "rounds=1")
    for number, reply in enumerate(("sketch/site-1", "jury/site-2", "unmask/site-0")):
        cut_off(settings, tmp_path, reply, monkeypatch, resume=number > 0)
    (report,) = run(settings, tmp_path, resume=True).rounds
    assert (report.status, list(report.excluded), report.warnings) == ("completed", ["site-4"], [])
    assert "the log is whole: 1 round" in list(audit(tmp_path))[-1]
    titles = [each.title for each in guarantees(StoredRun.read(tmp_path))]
    assert "The coordinator learned the updates' lengths and angles" in titles


def test_a_run_begun_under_the_older_default_resumes_with_its_judge(tmp_path, monkeypatch):
    older = config("sites=5", "rounds=1", "aggregation.judge=coordinator")
    cut_off(older, tmp_path, "sketch/site-1", monkeypatch)
    stored = tmp_path / STATE / "config.json"
    with pytest.raises(ConfigError, match="this run began with"):
        run(config("sites=5", "rounds=1", "aggregation.judge=sites"), tmp_path, resume=True)
    tables = json.loads(stored.read_text())
    del tables["aggregation"]["judge"]
    stored.write_text(json.dumps(tables))
    (report,) = run(config("sites=5", "rounds=1"), tmp_path, resume=True).rounds
    assert "a sketch shows the coordinator" in report.warnings[0]


def lie_as_juror(patch, times=math.inf):
    honest, told = Juror._blinded, itertools.count()

    def lying(juror, *arguments):
        answer = honest(juror, *arguments)
        return answer[::-1] if juror.party.name == "site-1" and next(told) < times else answer

    patch.setattr(Juror, "_blinded", lying)


def test_of_four_jurors_one_that_always_lies_stops_the_run_and_uses_up_no_round(
    tmp_path, monkeypatch
):
    settings = config("aggregation.judge=sites", "rounds=1")
    with monkeypatch.context() as patch:
        lie_as_juror(patch)
        with pytest.raises(Stalled, match=r"do not agree.* No round was used up: .* 5 organis"):
            run(settings, tmp_path)
    (report,) = run(settings, tmp_path, resume=True).rounds
    assert report.status == "completed"
    assert "the log is whole" in list(audit(tmp_path))[-1]


def test_a_lying_juror_uses_up_no_round_of_a_flower_strategy(tmp_path, monkeypatch):
    folder = provision(tmp_path, apps.SITES, judge="sites")
    lie_as_juror(monkeypatch, times=4)
    with pytest.raises(Stalled, match=r"do not agree.* To go on, .* 5 organisations"):
        secure_run(folder)
    assert 1 in secure_run(folder).train_metrics_clientapp
