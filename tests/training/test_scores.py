"""The scores that come from histograms agree with those from the rows themselves."""

import numpy as np
import pytest
from sklearn import metrics

from secagg.reports.charts import calibration_chart
from secagg.training import scores


def total_of(logits, labels):
    scores.add(part := scores.blank(logits.shape[1]), logits, labels)
    return part


@pytest.mark.parametrize(("classes", "spread"), [(2, 0.3), (2, 8), (10, 3)])
def test_auprc_and_the_brier_score_match_scikit_learn(classes, spread):
    rng = np.random.default_rng(0)
    labels = np.minimum(rng.geometric(0.9 if classes == 2 else 0.2, 2000), classes) - 1
    truth = np.eye(classes)[labels]
    logits = spread * (rng.normal(size=truth.shape) + 1.5 * truth)
    risks = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    found, counted = scores.from_total(total_of(logits, labels)), slice(int(classes == 2), None)
    wanted = metrics.average_precision_score(truth[:, counted], risks[:, counted])
    assert found["auprc"] == pytest.approx(wanted, abs=0.005)
    squares = np.square(risks - truth)[:, counted].sum(axis=1)
    assert found["brier"] == pytest.approx(squares.mean(), abs=0.0005)


@pytest.mark.parametrize("overstated", [0, 2])
def test_calibration_shows_whether_a_rare_outcomes_risk_is_overstated(overstated):
    rng = np.random.default_rng(0)
    odds = rng.normal(-3.5, 1, 50_000)
    labels = (rng.random(len(odds)) < 1 / (1 + np.exp(-odds))).astype(int)
    points = scores.calibration(total_of(np.c_[0 * odds, odds + overstated], labels))
    assert sum(each.count for each in points) == len(odds) and len(points) >= 10
    assert sum(each.count * each.observed for each in points) == pytest.approx(labels.sum(), abs=3)
    for each in [each for each in points if each.count > 4000]:
        true = 1 / (1 + (1 / each.predicted - 1) * np.exp(overstated))
        assert each.observed == pytest.approx(true, abs=0.012)
    chart = calibration_chart(points, 400)
    below = [chart.up[0].at - y < 0.8 * (x - chart.left) - 3 for x, y in chart.curves[1].dots[:10]]
    assert any(below) == bool(overstated)


@pytest.mark.parametrize(("rows", "sizes"), [(9, []), (19, [19]), (35, [10, 10, 15])])
def test_no_point_of_the_plot_is_just_a_few_patients(rows, sizes):
    logits = np.c_[np.zeros(rows), np.linspace(-3, 3, rows)]
    points = scores.calibration(total_of(logits, np.arange(rows) % 2))
    assert [each.count for each in points] == sizes


def test_a_hostile_sites_negative_counts_still_give_a_plot():
    total = total_of(np.c_[np.zeros(40), np.linspace(-3, 3, 40)], np.arange(40) % 2)
    total["histograms"][0, 0] -= 5
    assert [each.observed for each in scores.calibration(total)] == [1, 1]
