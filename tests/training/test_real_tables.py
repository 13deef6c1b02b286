"""The default network, and `predict`, on tables as they really are."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from secagg import SecAggError
from secagg.config.defaults import with_defaults_of
from secagg.config.schema import Config, Training
from secagg.experiments.runner import run_config
from secagg.runs.checkpoint import STATE, first_config
from secagg.storage.model_file import read_model
from secagg.training.catalogue import resolved
from tests.commands import secagg
from tests.runs.test_resume import Crash
from tests.training.cohort import cohort, config, run

QUICK = ("filter.rule=none", "rounds=1")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort(600).to_csv("cohort.csv", index=False)


def predictions(file, more="", folder="out"):
    Path("p.csv").unlink(missing_ok=True)
    secagg(f"predict {folder} {file} --out p.csv {more}")
    return pd.read_csv("p.csv").drop(columns=["row", "grade", "stay"], errors="ignore")


@pytest.mark.long
def test_a_network_learns_from_whether_a_test_was_ordered():
    frame = cohort(600)
    frame.assign(outcome=frame.marker.isna()).to_csv("cohort.csv", index=False)
    told, blind = config("network", "filter.rule=none"), ("filter.rule=none", "data.indicators=[]")
    assert told.data.indicators == ["marker"]
    assert run(told, Path("told")).rounds[-1].metrics["auroc"] > 0.95
    assert run(config("network", *blind), Path("blind")).rounds[-1].metrics["auroc"] < 0.8


def test_the_defaults_are_the_same_when_filled_in_again_and_leave_ones_own_model_alone():
    settings = config("network", label="stay")
    assert resolved(settings) == settings and settings.training.stride == 3
    cohort(600).dropna().to_csv("cohort.csv", index=False)
    assert resolved(config("network")).data.indicators is config("network").training.stride is None
    cohort(600).to_csv("cohort.csv", index=False)
    own = config("network", "task.name=secagg:Task", label="stay")
    assert own.data.indicators is own.training.stride is None
    with pytest.raises(SecAggError, match='"ward" is not a feature that holds numbers'):
        config("network", 'data.indicators=["Ward"]')


def test_a_stride_slows_only_sites_with_many_steps_and_ever_more():
    training = Training(learning_rate=0.05, stride=3)
    rates = [training.rate_in(round_, 10, steps) for steps in (5, 300) for round_ in (1, 10)]
    assert rates == pytest.approx([0.05, 0.05, 0.01, 0.001])


def test_a_run_that_began_before_those_defaults_goes_on_without_them(monkeypatch):
    def crash(report):
        raise Crash

    new = config("network", "filter.rule=none", "rounds=2", label="stay")
    old = with_defaults_of(new, Config())
    with monkeypatch.context() as patch:
        patch.setattr("secagg.experiments.runner.resolved", lambda config: config)
        alone = run(old, Path("alone"))
        with pytest.raises(Crash):
            run_config(old, Path("cut"), crash)
    assert first_config(Path("cut") / STATE).data.indicators is None
    assert run(new, Path("cut"), resume=True).model_sha256 == alone.model_sha256
    assert run(new, Path("new")).model_sha256 != alone.model_sha256


@pytest.mark.parametrize("kind", ["network", "trees"])
def test_predict_reads_as_the_run_did_and_also_a_file_saved_as_usual(kind):
    frame = cohort(600).round(8)
    saved = {"sep": ";", "decimal": ",", "na_rep": "-99", "header": False, "index": False}
    frame.to_csv("cohort.csv", **saved)
    names = f"data.reading.names={list(frame)}".replace("'", '"')
    reading = (names, 'data.reading.missing=["-99"]', "data.reading.decimal=,")
    run(config(kind, *QUICK, *reading), Path("out"))
    frame.to_csv("usual.csv", index=False)
    frame.drop(columns="outcome").to_csv("unlabelled.csv", **saved)
    wanted = predictions("usual.csv")
    assert predictions("cohort.csv").equals(wanted) and predictions("unlabelled.csv").equals(wanted)
    # What means no value goes wherever the model's file does.
    frame.to_csv("coded.csv", index=False, na_rep="-99")
    shutil.copy("out/model.safetensors", "model")
    assert predictions("coded.csv", folder="model").equals(wanted)
    assert read_model(Path("model"))[1]["missing"] == ["-99"]


@pytest.mark.parametrize("kind", ["network", "trees"])
def test_a_row_with_a_new_category_is_flagged_and_the_rest_are_predicted(kind, caplog):
    run(config(kind, *QUICK), Path("out"))
    wanted, frame = predictions("cohort.csv"), cohort(600)
    frame.loc[7, "ward"] = "annex"
    frame.to_csv("new.csv", index=False)
    found = predictions("new.csv")
    assert found.pop("note").dropna().to_dict() == {7: "unknown category in ward"}
    assert found.loc[7].isna().all() and found.drop(7).equals(wanted.drop(7))
    assert "no prediction for 1 of the rows" in caplog.text
    frame.assign(ward=frame.ward + ".").to_csv("new.csv", index=False)
    with pytest.raises(SecAggError, match="every row has a category that training never saw"):
        predictions("new.csv")


def test_a_site_is_warned_of_a_column_that_it_never_filled(caplog):
    frame = cohort(600).assign(site=np.arange(600) % 3)
    frame.loc[frame.site == 2, ["marker", "smoker"]] = None
    frame.to_csv("cohort.csv", index=False)
    settings = config("network", *QUICK, "data.split=column", "data.by=site")
    warnings = run(settings, Path("out")).rounds[0].warnings
    assert [each.split(" has ")[0] for each in warnings] == [
        "at site-2, the column 'marker'",
        "at site-2, the column 'smoker'",
    ]
    assert "at site-2, the column 'marker' has no value" in Path("out/engine.log").read_text()
