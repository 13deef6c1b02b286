"""Exported trees predict as `secagg predict` does, by the programs in the manual."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost

from secagg import SecAggError
from secagg.storage.model_file import model_bytes
from tests.commands import secagg
from tests.training.cohort import LABELS, after_census, cohort, config
from tests.training.test_trees import grown

MANUAL = Path(__file__).parents[2] / "docs/export.md"
FILES = {"onnx": "model.onnx", "torch": "model.pt2", "xgboost": "model.json"}


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort().to_csv("cohort.csv", index=False)
    cohort().to_csv("new.csv", index=False)


def train(label, *overrides):
    trainer = after_census(config("trees", "rounds=8", "trees.depth=4", *overrides, label=label))
    Path("trees").write_bytes(model_bytes(grown(trainer), trainer.card()))
    secagg("predict trees new.csv")
    return pd.read_csv("new-predictions.csv").filter(regex=r"^p\(|predicted stay").to_numpy()


@pytest.mark.parametrize(
    ("form", "label"),
    [
        *(("xgboost", label) for label in LABELS),
        ("onnx", "outcome"),
        *(pytest.param("onnx", label, marks=pytest.mark.long) for label in LABELS[1:]),
        pytest.param("torch", "grade", marks=pytest.mark.long),
    ],
)
def test_the_manuals_program_predicts_as_secagg_does(form, label):
    wanted, found = train(label), {}
    secagg(f"export trees --format {form} --out {FILES[form]}")
    programs = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    exec(programs[list(FILES).index(form)], found)
    given = np.asarray(found["probabilities"]).reshape(len(wanted), -1)
    np.testing.assert_allclose(given, wanted[:, -given.shape[1] :], rtol=1e-6, atol=2e-6)
    assert len(np.unique(given)) > 50


def test_xgboost_can_explain_the_trees_and_needs_its_own_ending():
    wanted = train("stay")
    with pytest.raises(SecAggError, match=r"NAME\.json"):
        secagg("export trees --format xgboost --out model.xgb")
    secagg("export trees --format xgboost --out model.json")
    booster = xgboost.Booster(model_file="model.json")
    known = json.loads(booster.attr("about.json"))["categories"]
    table = cohort().astype({name: pd.CategoricalDtype(each) for name, each in known.items()})
    rows = xgboost.DMatrix(table[booster.feature_names], enable_categorical=True)
    parts = booster.predict(rows, pred_contribs=True)
    np.testing.assert_allclose(parts.sum(axis=1), wanted[:, 0], rtol=1e-5)
