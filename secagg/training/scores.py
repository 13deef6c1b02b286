"""A model's scores over all sites' held-out rows, from sums that hide each site's part."""

import numpy as np

from secagg.data.census import Statistics
from secagg.tensors.layout import Array, Tensors

SCORES = "scores"

_BINS = 4096  # shared among the classes
_FEWEST_BINS = 256
_FINEST = 0.25  # bins are even up to these log-odds, and widen beyond
_FURTHEST = 100.0  # the log-odds of the last bin


def blank(classes: int, *, backdoor: bool = False) -> dict[str, Array]:
    """Return the sums for no examples at all. A regression has 0 `classes`."""
    if backdoor:  # rows that were given the trigger, and those on which it worked
        return blank(classes) | {"backdoor": np.zeros(2)}
    if not classes:
        return {name: np.zeros(()) for name in ("rows", "loss", "error", "squares", "y", "y²")}
    curves = 1 if classes == 2 else classes
    return {
        "rows": np.zeros(()),
        "loss": np.zeros(()),
        "outcomes": np.zeros((classes, 3)),  # for each class: true, predicted, and both
        "histograms": np.zeros((curves, 2, max(_BINS // curves, _FEWEST_BINS))),
    }


def add(part: dict[str, Array], outputs: Array, targets: Array, mean_loss: float) -> None:
    """Add one batch to the sums in `part`. `outputs` holds logits, or the predicted numbers."""
    part["rows"] += len(targets)
    part["loss"] += mean_loss * len(targets)
    if "outcomes" not in part:
        errors = outputs - targets
        terms = {"error": abs(errors), "squares": errors**2, "y": targets, "y²": targets**2}
        for name, values in terms.items():
            part[name] += values.reshape(len(targets), -1).mean(axis=1).sum()
        return
    classes, predicted = len(part["outcomes"]), outputs.argmax(axis=1)
    for column, labels in enumerate((targets, predicted, targets[targets == predicted])):
        part["outcomes"][:, column] += np.bincount(labels, minlength=classes)
    curves, _, bins = part["histograms"].shape
    for curve, label in enumerate(range(classes - curves, classes)):
        others = np.logaddexp.reduce(np.delete(outputs, label, axis=1), axis=1)
        place = np.arcsinh((outputs[:, label] - others) / _FINEST) / np.arcsinh(_FURTHEST / _FINEST)
        where = np.nan_to_num((place + 1) * bins / 2).clip(0, bins - 1).astype(int)
        np.add.at(part["histograms"][curve], ((targets == label).astype(int), where), 1)


def from_total(total: Tensors, statistics: Statistics | None = None) -> dict[str, float]:
    """Return the scores from all sites' sums. A score with no rows behind it is NaN."""
    # A label that is a number was standardised, and its scale comes last.
    unit = statistics.scale[-1] if statistics and statistics.scale else 1.0
    with np.errstate(divide="ignore", invalid="ignore"):
        rows = np.rint(total["rows"])
        scores = {"loss": total["loss"] / rows}
        scores |= (
            _of_classes(total, rows) if "outcomes" in total else _of_numbers(total, rows, unit)
        )
        if "backdoor" in total:
            tried, worked = np.rint(total["backdoor"])
            scores["backdoor_success"] = worked / tried
    return {name: float(value) for name, value in scores.items()}


def _of_numbers(total: Tensors, rows: Array, unit: float) -> dict[str, Array]:
    return {
        "mae": unit * total["error"] / rows,
        "rmse": unit * np.sqrt(total["squares"] / rows),
        "r2": 1 - total["squares"] / (total["y²"] - total["y"] ** 2 / rows),
    }


def _of_classes(total: Tensors, rows: Array) -> dict[str, Array]:
    """Return a classifier's scores. Of two classes the second is positive; of more, each is."""
    true, predicted, hits = np.rint(total["outcomes"]).T
    negatives, positives = np.rint(total["histograms"]).transpose(1, 0, 2)
    below = negatives.cumsum(axis=1) - negatives / 2  # a tie within a bin counts half
    counted = slice(len(true) - len(positives), None)
    return {
        "accuracy": hits.sum() / rows,
        "sensitivity": _mean((hits / true)[counted]),
        "specificity": _mean((1 - (predicted - hits) / (rows - true))[counted]),
        "auroc": _mean(
            (positives * below).sum(axis=1) / positives.sum(axis=1) / negatives.sum(axis=1)
        ),
    }


def _mean(values: Array) -> Array:
    known = values[np.isfinite(values)]
    return np.asarray(known.sum() / np.float64(len(known)))
