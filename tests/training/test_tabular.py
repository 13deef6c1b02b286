"""From a table to predictions, with every statistic and score summed securely."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from secagg import SecAggError, provision
from secagg.config.loading import find_config, load_config
from secagg.data.census import Statistics
from secagg.data.table_source import site_rows
from secagg.experiments.runner import run_config
from secagg.reports.auditing import audit
from secagg.storage.model_file import read_model
from secagg.training import scores
from secagg.training.catalogue import resolved
from secagg.training.site import limit_probing
from tests.commands import secagg

QUICK = ["engine=inprocess", "aggregation.referee=false", "sites=3", "rounds=2"]


def patients(rows=600):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": [f"=p{row // 3}" for row in range(rows)],
            "hospital": rng.choice(["a", "b", "c"], rows),
            "age": rng.normal(60, 12, rows).round(1),
            "admitted": (1.7e9 + rng.normal(0, 40, rows)).round(2),
            "trace": rng.normal(0, 1e-6, rows),
            "same": 7.3,
            "smoker": rng.choice(["never", "former", "current"], rows),
        }
    )
    risk = (frame.age - 60) / 12 + (frame.smoker == "current") + rng.normal(0, 0.7, rows)
    frame["outcome"], frame["stay"] = (
        np.where(risk > 1.5, "relapse", "none"),
        (20 + 5 * risk).round(2),
    )
    frame.loc[::17, "age"] = frame.loc[::19, "smoker"] = None
    return frame


def config(*overrides, label="outcome"):
    drop = json.dumps(["hospital", "stay" if label == "outcome" else "outcome"])
    table = ["data.path=patients.csv", f"data.label={label}", f"data.drop={drop}", "data.group=id"]
    return resolved(load_config(find_config("tabular"), [*QUICK, *table, *overrides]))


def rows_of(settings, side):
    return np.concatenate([site_rows(settings, site)[side].rows for site in range(settings.sites)])


def predictions(folder, frame):
    frame.to_csv("new.csv", index=False)
    Path("new-predictions.csv").unlink(missing_ok=True)
    secagg(f"predict {folder} new.csv")
    return pd.read_csv("new-predictions.csv")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients().to_csv("patients.csv", index=False)


def test_the_sums_match_pandas_and_scikit_learn_and_predict_ignores_column_order():
    settings = config("training.class_weights=balanced")
    found = run_config(settings, Path("out"), print).rounds[-1].metrics
    card, frame = read_model(Path("out/model.safetensors"))[1]["table"], pd.read_csv("patients.csv")
    numbers = frame.iloc[rows_of(settings, 0)][["admitted", "age", "same", "trace"]]
    np.testing.assert_allclose(card["mean"], numbers.mean(), rtol=1e-7)
    np.testing.assert_allclose(
        card["scale"], numbers.std().mask(lambda s: s.index == "same", 1), rtol=1e-6
    )

    held = frame.iloc[rows_of(settings, 1)]
    given, truth = predictions("out", held), (held.outcome == "relapse").to_numpy()
    said = (given["predicted outcome"] == "relapse").to_numpy()
    assert found["auroc"] == pytest.approx(
        metrics.roc_auc_score(truth, given["p(relapse)"]), abs=0.005
    )
    assert found["loss"] == pytest.approx(metrics.log_loss(truth, given["p(relapse)"]), abs=1e-4)
    assert [found[name] for name in ("accuracy", "sensitivity", "specificity")] == pytest.approx(
        [(said == truth).mean(), said[truth].mean(), 1 - said[~truth].mean()]
    )
    assert found["sensitivity"] > 0.6  # the outcome is rare, and its weight makes up for that
    assert given["id"].str.startswith("'=").all()
    reordered = predictions("out", held[held.columns[::-1]].rename(columns=str.upper))
    assert reordered.iloc[:, -3:].equals(given.iloc[:, -3:])
    assert "(variances)" in "".join(audit(Path("out"), receipts=[Path("out/receipts")]))


def test_a_number_is_predicted_in_its_own_units():
    settings = config(label="stay")
    found = run_config(settings, Path("out"), print).rounds[-1].metrics
    held = pd.read_csv("patients.csv").iloc[rows_of(settings, 1)]
    given = predictions("out", held)["predicted stay"]
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(held.stay, given), rel=1e-4)
    assert 0.4 < found["r2"] == pytest.approx(metrics.r2_score(held.stay, given), rel=1e-4)


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_model():
    plain = ("filter.rule=none", "rounds=1")
    clean = run_config(config(*plain), Path("clean"), print)
    frame = patients().rename(columns=lambda name: f" {name.upper()}")
    text = frame[frame.columns[::-1]].to_csv(index=False, sep=";", decimal=",")
    Path("patients.csv").write_text(f"Export\n\n{text}\n", encoding="utf-8-sig", newline="\r\n")
    assert run_config(config(*plain), Path("saved"), print).model_sha256 == clean.model_sha256
    again = load_config(Path("saved/resolved.toml"))
    assert run_config(again, Path("again"), print).model_sha256 == clean.model_sha256
    assert "torch" in json.loads(Path("again/versions.json").read_text())["packages"]


@pytest.mark.parametrize(
    "split",
    [
        ["data.split=iid"],
        ["data.split=dirichlet"],
        ["data.split=column", "data.by=hospital", 'data.drop=["stay"]'],
    ],
    ids=["iid", "dirichlet", "column"],
)
def test_every_row_is_used_once_and_no_patient_is_on_both_sides(split):
    settings, frame = config(*split), patients()
    training, held = rows_of(settings, 0), rows_of(settings, 1)
    assert sorted([*training, *held]) == list(range(600)) and 60 < len(held) < 180
    assert not set(frame.id[training]) & set(frame.id[held])
    if settings.data.by:
        assert set(frame.hospital[site_rows(settings, 1)[0].rows]) == {"b"}


def test_each_site_can_have_a_file_of_its_own():
    frame = patients()
    for site, smoker in enumerate(["never", "former", "current"]):
        frame[frame.smoker == smoker].to_csv(f"site-{site}.csv", index=False)
    settings = config("data.split=own", "data.path=site-{site}.csv")
    assert settings.data.columns["smoker"] == ["current", "former", "never"]
    assert (
        len(site_rows(settings, 2)[0]) + len(site_rows(settings, 2)[1])
        == (frame.smoker == "current").sum()
    )


@pytest.mark.long
def test_breast_cancer_reaches_94_percent_over_three_seeds():
    def accuracy(seed):
        overrides = ["engine=inprocess", "aggregation.referee=false", "evaluation.every=99"]
        settings = load_config(find_config("tabular"), [*overrides, "rounds=3", f"seed={seed}"])
        return run_config(settings, Path(str(seed)), print).rounds[-1].metrics["accuracy"]

    assert np.mean([accuracy(seed) for seed in range(3)]) >= 0.94


def test_every_site_ends_with_the_model(monkeypatch):
    monkeypatch.setattr(
        shutil,
        "rmtree",
        lambda path, *, _erase=shutil.rmtree, **options: (
            Path(path).name == "secagg-state" or _erase(path, **options)
        ),
    )
    run_config(config("rounds=1"), Path("out"), print)
    kept = [path.read_bytes() for path in Path("out").glob("*/*/sites/*/models/*/*")]
    assert kept == [Path("out/model.safetensors").read_bytes()] * 3
    with pytest.raises(SecAggError, match="already exists"):
        secagg("predict out patients.csv --out patients.csv")
    with pytest.raises(SecAggError, match="age"):
        predictions("out", patients().drop(columns="age"))


@pytest.mark.parametrize(("classes", "spread"), [(2, 0.05), (2, 30), (10, 3)])
def test_auroc_from_histograms_holds_for_timid_and_for_confident_models(classes, spread):
    rng = np.random.default_rng(1)
    labels = rng.integers(classes, size=300)
    logits = spread * (rng.normal(size=(300, classes)) + np.eye(classes)[labels])
    scores.add(part := scores.blank(classes), logits, labels)
    odds = [logits[:, c] - np.logaddexp.reduce(np.delete(logits, c, 1), 1) for c in range(classes)]
    wanted = np.mean([metrics.roc_auc_score(labels == c, odds[c]) for c in range(classes)])
    assert scores.from_total(part)["auroc"] == pytest.approx(wanted, abs=0.005)


def test_the_coordinator_cannot_search_for_a_sites_mean(tmp_path):
    folder = provision(tmp_path / "fed", sites=3) / "sites/site-0"
    for guess in (1.0, 2.0, 1.0, 3.0, 2.0):
        limit_probing(folder, Statistics(mean=[guess]))
    with pytest.raises(SecAggError, match="about 3 other means"):
        limit_probing(folder, Statistics(mean=[4.0]))
