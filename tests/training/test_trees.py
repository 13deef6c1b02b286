"""Boosted trees from summed histograms: how good they are, what they rest on, and their runs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, metrics

from secagg import SecAggError
from secagg.config.model import Trees
from secagg.data.census import Bins
from secagg.data.quantiles import Quantiles, binned
from secagg.data.table_source import site_rows
from secagg.errors import PeerError
from secagg.reports.auditing import audit
from secagg.runs.proposal import in_plain_words
from secagg.storage.model_file import model_bytes, read_model
from secagg.training.catalogue import load_trainer
from secagg.training.trees.forest import Forest, descend, unpacked
from secagg.training.trees.growth import Growth
from secagg.training.trees.histograms import Sums
from tests.commands import secagg
from tests.runs.test_resume import run_with_crashes
from tests.training.cohort import LABELS, after_census, cohort, config, run, summed

SMALL = ("trees.depth=3", "trees.bins=16")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort().to_csv("cohort.csv", index=False)


def grown(trainer, sites_in=lambda round_: range(3)):
    model = trainer.initial_model()
    for round_ in range(1, trainer.config.rounds + 1):
        model = trainer.train_pooled(model, sites_in(round_), round_)
    return model


def rows_of(trainer, side, sites=range(3)):
    parts = [site_rows(trainer.config, site)[side] for site in sites]
    inputs = np.vstack([trainer.inputs_of(each.table, each.rows) for each in parts])
    return inputs, np.concatenate([each.labels() for each in parts])


@pytest.mark.parametrize("label", LABELS)
def test_trees_on_skewed_sites_are_as_good_as_boosting_on_the_pooled_rows(label):
    trainer = after_census(config("trees", "rounds=30", "data.split=dirichlet", label=label))
    found = trainer.finish_scores(summed(trainer, "scores", grown(trainer)))
    kind = "Classifier" if trainer.classes else "Regressor"
    peer = getattr(ensemble, f"HistGradientBoosting{kind}")(
        max_iter=30, categorical_features=[4, 5]
    )
    peer.fit(*rows_of(trainer, 0))
    inputs, labels = rows_of(trainer, 1)
    if trainer.classes:
        truth = np.eye(trainer.classes)[labels]
        assert found["auroc"] > metrics.roc_auc_score(truth, peer.predict_proba(inputs)) - 0.02
    else:
        assert found["r2"] > peer.score(inputs, labels) - 0.02 > 0.5


def test_no_leaf_rests_on_too_few_rows_even_if_a_site_leaves_while_its_tree_grows():
    trainer = after_census(config("trees", "rounds=9", "trees.min_rows=25"))
    forest = Forest.of(grown(trainer, lambda round_: range(3) if round_ < 7 else [0]))
    for tree in range(9):
        inputs, _ = rows_of(trainer, 0, range(3) if tree < 6 else [0])
        places = binned(inputs.T, trainer.bins, 4)
        (leaves,) = descend(forest.feature[tree], forest.right[tree], places, forest.depth)
        counts = np.bincount(leaves, minlength=2**forest.depth)
        assert counts.tolist() == forest.rows[tree, 0].tolist()
        assert np.count_nonzero(counts) > 1 and counts[counts > 0].min() >= 25


@pytest.mark.parametrize("numbers", [0, 1], ids=["category", "no value"])
def test_a_few_rows_do_not_decide_their_own_side(numbers):
    def sides(pull):
        rows, gradient = np.array([[[3.0, 60, 40]]]), np.array([[[pull, -30, 20]]])
        growth = Growth(Trees(depth=1), 1.0, numbers, 0, 0)
        first = growth.grown(Forest.empty(1, 1, 3), [Sums(gradient, rows, rows)])
        return unpacked(first.right)[0, 0, 0, :3].tolist()

    assert sides(-9.0) == sides(9.0) == [0, 0, 1]


def test_a_split_that_would_set_a_few_rows_apart_gives_way_to_the_next_best():
    rows, gradient = np.array([[[0.0, 3, 60, 40]]]), np.array([[[0.0, 90, -60, -30]]])
    first = Growth(Trees(depth=1), 1.0, 1, 0, 0).grown(
        Forest.empty(1, 1, 4), [Sums(gradient, rows, rows)]
    )
    assert first.rows.tolist() == [[[63, 40]]]


def test_a_census_of_more_rows_than_the_plan_declares_stops_the_run(monkeypatch):
    honest = Quantiles.part

    def tenfold(*given):
        return {name: 10 * counts for name, counts in honest(*given).items()}

    monkeypatch.setattr(Quantiles, "part", tenfold)
    with pytest.raises(SecAggError, match="counted 12,000 rows, and the plan declares 1,200"):
        run(config("trees"), Path("out"))


def test_a_secure_run_gives_the_trees_of_the_pooled_rows_and_all_that_a_network_has():
    settings = config("trees", *SMALL, "rounds=5", "trees.column_share=1")
    summary = run(settings, Path("out"))
    assert [report.excluded for report in summary.rounds] == [{}] * 5
    trainer, model = after_census(settings), read_model(Path("out/model.safetensors"))[0]
    inputs, pooled = rows_of(trainer, 1)[0], grown(trainer)
    assert abs(trainer.predict(model, [inputs]) - trainer.predict(pooled, [inputs])).mean() < 1e-3

    held = np.concatenate([site_rows(settings, site)[1].rows for site in range(3)])
    cohort().iloc[held].to_csv("new.csv", index=False)
    secagg("predict out new.csv")
    given, truth = pd.read_csv("new-predictions.csv"), cohort().outcome[held] == "relapse"
    loss = metrics.log_loss(truth, given["p(relapse)"])
    assert summary.rounds[-1].metrics["loss"] == pytest.approx(loss, abs=1e-4)
    # An operator can work out beforehand what a run takes of max_rounds.
    assert f"whole: {settings.most_sums} rounds" in "".join(audit(Path("out")))
    shares = pd.read_csv("out/importance.csv", index_col=0).share
    assert shares.index[0] in ("age", "ward") and shares.sum() == pytest.approx(1)
    assert "What the trees rest on" in Path("out/report.html").read_text()


@pytest.mark.long
def test_crashes_everywhere_change_no_tree(monkeypatch):
    settings = config("trees", *SMALL, "filter.rule=none", "rounds=2", "evaluation.every=2")
    resumed, crashes = run_with_crashes(settings, Path("cut").absolute(), monkeypatch)
    assert crashes > 10 and resumed == run(settings, Path("alone"))


@pytest.mark.long
@pytest.mark.parametrize(
    "other",
    ["engine=simulation", "engine=local", "aggregation.scheme=ckks", "aggregation.scheme=mk-ckks"],
)
def test_every_engine_and_scheme_grows_the_same_trees(other):
    plain = (*SMALL, "filter.rule=none")
    here, there = config("trees", *plain), config("trees", *plain, other)
    assert run(here, Path("here")).model_sha256 == run(there, Path("there")).model_sha256


@pytest.mark.parametrize(
    "attack", [["attack.name=label-flip"], ["attack.name=scale", "attack.options.factor=10"]]
)
def test_a_hostile_site_is_left_out_from_the_first_round(attack):
    settings = config("trees", *SMALL, "sites=5", "rounds=2", "attack.count=1", *attack)
    assert [list(each.excluded) for each in run(settings, Path("out")).rounds] == [["site-4"]] * 2


def test_a_backdoor_is_planted_and_measured():
    drill = ("attack.count=2", "attack.name=backdoor", "filter.rule=none", "evaluation.every=8")
    last = run(config("trees", "rounds=8", *drill), Path("out")).rounds[-1]
    assert last.metrics["backdoor_success"] > 0.9


@pytest.mark.parametrize("baseline", ["pooled", "alone"])
def test_trees_have_baselines(baseline):
    last = run(config("trees", *SMALL, f"baseline={baseline}"), Path("out")).rounds[-1]
    assert last.metrics["auroc"] > 0.7


def test_a_jury_judges_by_default_and_any_other_judge_is_warned_of():
    Path("few.toml").write_text('sites = 3\nmodel.kind = "trees"\ndata.name = "table"\nrounds = 1')
    assert "warning" not in secagg("run few.toml --engine inprocess --out jury")
    assert 'judge = "sites"' in Path("jury/resolved.toml").read_text()
    shown = secagg("run few.toml --engine inprocess --set aggregation.judge=coordinator --out seen")
    assert "a sketch can show the coordinator a site's own histograms" in shown


def test_the_plan_says_what_is_opened_and_holds_every_setting():
    plan = config("trees", "rounds=10", "evaluation.every=4").plan()
    words = in_plain_words(plan)
    assert "HISTOGRAMS" in words and "share_histograms" in words and "up to 16," in words
    assert plan.experiment["trees"] == Trees().model_dump()


def test_a_site_refuses_trees_or_bins_that_do_not_fit_the_plan():
    trainer = after_census(config("trees", *SMALL, "rounds=2"))
    known, model = trainer.statistics, grown(trainer)
    trainer.accept(model, known)
    longer = trainer.train_pooled(model, [0], 3)
    for forged in (
        longer,
        vars(Forest.empty(4, 1, 17)),
        {**model, "feature": model["feature"] + 6},
        {**model, "growing_feature": model["growing_feature"] - 9},
        {**model, "value": model["value"] * np.nan},
        {**model, "rows": model["rows"][:1]},
        {"value": model["value"]},
    ):
        with pytest.raises(PeerError, match="another model"):
            trainer.accept(forged, known)
    narrow = Bins(cuts=list(map(float, range(40))), shares=[0.0] * 42)
    for bins in ([narrow, *known.bins[1:]], known.bins[1:]):
        with pytest.raises(PeerError, match="bins that do not fit"):
            trainer.accept(model, known.model_copy(update={"bins": bins}))
    trainer.accept(model, known.model_copy(update={"passes": 0}))
    with pytest.raises(PeerError, match="before the census was done"):
        trainer.train(model, 0, 1)


def test_a_sites_sums_do_not_depend_on_the_trees_that_it_saw_before():
    trainer = after_census(config("trees", *SMALL))
    model = grown(trainer)
    other = vars(replace(Forest.of(model), value=-model["value"]))
    fresh = after_census(trainer.config).train(other, 0, 4)[0]
    for name, sums in trainer.train(other, 0, 4)[0].items():
        np.testing.assert_array_equal(sums, fresh[name])


def test_a_damaged_model_predicts_nothing():
    trainer = after_census(config("trees", *SMALL))
    model = grown(trainer)
    Path("m").write_bytes(model_bytes({**model, "feature": model["feature"] + 6}, trainer.card()))
    with pytest.raises(SecAggError, match="damaged card"):
        secagg("predict m cohort.csv")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["privacy.epsilon=8", "filter.rule=none"], "privacy: the sums for trees are exact"),
        (["aggregation.bits=16", "filter.rule=none"], "aggregation.bits: this setting is for a"),
        (["strategy.fraction=0.9"], "strategy: this setting is for a network"),
        (["training.class_weights=balanced"], "class_weights: this setting is for a network"),
        (["model.kind=network", "trees.depth=3"], "no effect unless model.kind"),
        (["model.kind=network", "filter.rule=histograms"], "is for model.kind"),
        (["trees.dept=3"], "did you mean trees.depth"),
    ],
)
def test_a_setting_that_trees_cannot_keep_is_refused(settings, cause):
    with pytest.raises(SecAggError, match=cause):
        config("trees", *settings)


def test_too_many_columns_are_refused_before_any_sum():
    wide = config("trees").model_dump()["data"]
    wide["columns"] = {f"gene {number}": "number" for number in range(6000)}
    with pytest.raises(SecAggError, match=r"6,000 columns.*lower trees.depth"):
        load_trainer(config("trees").changed(data=wide))
