"""Joint statistics are those of the pooled rows, and show no small count."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from secagg import SecAggError
from secagg.training.stats.description import SHARES
from secagg.training.stats.suppression import hidden_in, merged
from tests.commands import secagg
from tests.training.cohort import after_census, cohort, config

CONFIG = """
sites = 4
rounds = 50
attack.count = 1
[data]
name = "table"
path = "site-{site}.csv"
split = "own"
label = "%s"
drop = ["grade", "%s"]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def describe(frame, label="outcome", more=""):
    for site, rows in enumerate(np.split(np.arange(len(frame)), [40, 400, 700])):
        frame.iloc[rows].to_csv(f"site-{site}.csv", index=False)
    Path("study.toml").write_text(CONFIG % (label, "stay" if label == "outcome" else "outcome"))
    shown = secagg(f"stats study.toml --out out {more}")
    figures, counts = (
        pd.read_csv(f"out/{name}.csv", dtype={"class": str}).fillna({"class": ""})
        for name in ("statistics", "counts")
    )
    return figures.set_index(["column", "class"]), counts, shown


@pytest.mark.parametrize("label", ["outcome", "stay"])
def test_every_figure_is_that_of_the_pooled_rows(label):
    frame = cohort()
    figures, counts, shown = describe(frame, label, "--set stats.min_count=1")
    assert "warning" not in shown
    groups = {"": frame, **(dict(list(frame.groupby(label))) if label == "outcome" else {})}
    assert len(figures) == 6 * len(groups) + 1
    for (column, group), found in figures.iterrows():
        values = groups[group][column]
        assert found["count"] == values.count()
        assert found.missing == pytest.approx(values.isna().mean())
        cells = counts[(counts.column == column) & (counts["class"] == group)]
        if pd.api.types.is_numeric_dtype(values):
            wanted = [values.mean(), values.std()]
            assert [found["mean"], found.deviation] == pytest.approx(wanted, rel=1e-12, abs=0)
            for share in SHARES:
                low, high = values.quantile([share - 0.01, share + 0.01])
                assert low <= found[f"{share:.0%}"] <= high
            edges = [-np.inf, *cells["below"][:-1], np.inf]
            assert cells["count"].tolist() == np.histogram(values.dropna(), edges)[0].tolist()
        else:
            assert cells.set_index("category")["count"].to_dict() == values.value_counts().to_dict()


def test_a_rare_class_cannot_be_worked_out_from_the_others():
    frame = cohort().assign(outcome=lambda frame: frame.grade.replace("c", "b"))
    frame.loc[[3, 500], "outcome"], frame.loc[[3, 500], "marker"] = "rare", None
    frame.loc[:4, "ward"] = "annex"
    figures, counts, _ = describe(frame)
    assert not counts["count"].between(1, 9).any()
    shown = figures.dropna(how="all").index.get_level_values("class")
    assert set(shown) == {"", "b"}  # and not the smaller of the two large classes
    wards = counts[(counts.column == "ward") & (counts["class"] == "")]
    assert wards["count"].isna().sum() == 2


def test_a_site_with_a_wrong_unit_is_told_and_the_result_says_nothing_of_it():
    frame = cohort()
    frame.loc[:39, "age"] *= 12
    frame.loc[40:399, "marker"] = None
    *_, shown = describe(frame)
    assert [line.split(" is ")[0].strip() for line in shown.splitlines() if "warning" in line] == [
        "warning: at site-1, the column 'marker' has no value in any row that",
        "warning: at site-0, the column 'age'",
    ]
    far = pd.read_csv("out/sites/site-0/comparison.csv").dropna(subset="warning")
    assert (far.column.tolist(), far.distance.tolist()) == (["age"], [pytest.approx(1, abs=0.06)])
    assert b"site-" not in Path("out/model.safetensors").read_bytes()


def test_a_site_gets_the_same_files_from_its_copy_in_which_text_stays_text():
    hostile = "=1+1<script>alert(1)</script>"
    describe(cohort().rename(columns={"age": hostile}).replace("east", hostile))
    Path("copy").mkdir()
    Path("copy/model.safetensors").write_bytes(Path("out/model.safetensors").read_bytes())
    secagg("stats copy")
    for name in ("statistics.csv", "counts.csv", "statistics.html"):
        text = Path("copy", name).read_text("utf-8-sig")
        assert text == Path("out", name).read_text("utf-8-sig")
        assert f"'{hostile}" in text if name.endswith("csv") else "<script" not in text
    with pytest.raises(SecAggError, match="holds statistics"):
        secagg("predict out site-0.csv")


def test_whatever_centre_the_coordinator_names_a_site_answers():
    cohort().to_csv("cohort.csv", index=False)
    trainer = after_census(config("stats"))
    far = [[1.7e308] * len(own) for own in trainer.statistics.quantiles]
    trainer.accept(
        trainer.initial_model(), trainer.statistics.model_copy(update={"quantiles": far})
    )
    (sums,) = trainer.train(trainer.initial_model(), 0, 1)[0].values()
    assert abs(sums).max() < 2**16


@pytest.mark.parametrize("forged", [-5.0, 2.0**62, 1e100])
def test_sums_that_no_table_has_do_not_crash_the_coordinator(forged):
    cohort().to_csv("cohort.csv", index=False)
    trainer = after_census(config("stats"))
    total = {name: each + forged for name, each in trainer.origin({}).items()}
    assert trainer.advanced({}, total)["description"].size


@given(arrays(int, st.tuples(st.integers(1, 4), st.integers(1, 6)), elements=st.integers(0, 25)))
def test_no_row_or_column_gives_a_hidden_count_back(cells):
    table = np.vstack([cells.sum(axis=0), cells])
    table = np.hstack([table.sum(axis=1, keepdims=True), table])
    hidden = hidden_in(table, 10)
    assert not ((table > 0) & (table < 10) & ~hidden).any()
    assert hidden.any() == ((table > 0) & (table < 10)).any()
    for counts, mask in [*zip(table, hidden, strict=True), *zip(table.T, hidden.T, strict=True)]:
        assert mask.sum() != 1 and (mask[0] or not 0 < counts[mask].sum() < 10)


@given(arrays(int, st.integers(1, 12), elements=st.integers(0, 14)).filter(lambda c: c.sum() >= 10))
def test_joined_bins_keep_every_row_and_none_is_small(counts):
    runs = merged(counts, 10)
    sizes = [counts[run].sum() for run in runs]
    assert sum(sizes) == counts.sum() and not any(0 < size < 10 for size in sizes)
    assert [run.stop for run in runs[:-1]] == [run.start for run in runs[1:]]
