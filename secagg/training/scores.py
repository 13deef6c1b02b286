"""A model's scores over all sites' held-out rows, from sums that hide each site's part."""

import numpy as np
from pydantic import BaseModel, Field

from secagg.data.census import Statistics
from secagg.tensors.layout import Array, Tensors

SCORES = "scores"

_BINS = 4096  # shared among the classes
_FEWEST_BINS = 256
_FINEST = 0.25  # bins are even up to these log-odds, and widen beyond
_FURTHEST = 100.0  # the log-odds of the last bin
_WIDTH = np.arcsinh(_FURTHEST / _FINEST)
_GROUPS = 10  # in a calibration plot, roughly
_SMALLEST_GROUP = 10  # so that no point of it is one patient
_OF_NUMBERS = ("error", "squares", "y", "y²")


class CalibrationPoint(BaseModel):
    """A group of predictions: their mean probability, and the share of them that came true."""

    predicted: float = Field(ge=0, le=1)
    observed: float = Field(ge=0, le=1)
    count: int


def blank(classes: int, *, backdoor: bool = False) -> dict[str, Array]:
    """Return the sums for no examples at all. A regression has 0 `classes`."""
    if backdoor:  # rows that were given the trigger, and those on which it worked
        return blank(classes) | {"backdoor": np.zeros(2)}
    if not classes:
        return {name: np.zeros(()) for name in ("rows", "loss", *_OF_NUMBERS)}
    curves = 1 if classes == 2 else classes
    return {
        "rows": np.zeros(()),
        "loss": np.zeros(()),
        "outcomes": np.zeros((classes, 3)),  # for each class: true, predicted, and both
        "histograms": np.zeros((curves, 2, max(_BINS // curves, _FEWEST_BINS))),
    }


def add(part: dict[str, Array], outputs: Array, targets: Array) -> None:
    """Add rows of logits and their labels, or predicted and true numbers, to the sums in `part`.

    The caller adds to `rows` and `loss`, which every task has.
    """
    if "outcomes" not in part:
        errors = outputs - targets
        terms = {"error": abs(errors), "squares": errors**2, "y": targets, "y²": targets**2}
        for name, values in terms.items():
            part[name] += values.reshape(len(targets), -1).mean(axis=1).sum()
        return
    classes = len(part["outcomes"])
    labelled = (targets >= 0) & (targets < classes)  # other labels mark padding, or unknown pixels
    outputs, targets = outputs[labelled], targets[labelled]
    predicted = outputs.argmax(axis=1)
    for column, labels in enumerate((targets, predicted, targets[targets == predicted])):
        part["outcomes"][:, column] += np.bincount(labels, minlength=classes)
    curves, _, bins = part["histograms"].shape
    for curve, (label, odds) in enumerate(list(enumerate(_log_odds(outputs).T))[-curves:]):
        place = np.arcsinh(odds / _FINEST) / _WIDTH
        where = np.nan_to_num((place + 1) * bins / 2).clip(0, bins - 1).astype(int)
        counts = np.bincount((targets == label) * bins + where, minlength=2 * bins)
        part["histograms"][curve] += counts.reshape(2, bins)


def _log_odds(logits: Array) -> Array:
    """Return each class's log-odds against the rest, which a softmax would round to infinity."""
    with np.errstate(all="ignore"):
        shifted = logits - logits.max(axis=1, keepdims=True)
        top = np.arange(logits.shape[1]) == logits.argmax(axis=1, keepdims=True)
        lower = np.where(top, 0, np.exp(shifted))
        return np.asarray(shifted - np.log(lower.sum(axis=1, keepdims=True) - lower + ~top))


def from_total(total: Tensors, statistics: Statistics | None = None) -> dict[str, float]:
    """Return the scores from all sites' sums. A score with no rows behind it is NaN.

    Scores that do not fit the task, whose sums every site left at zero, are left out.
    """
    # A label that is a number was standardised, and its scale comes last.
    unit = statistics.scale[-1] if statistics and statistics.scale else 1.0
    with np.errstate(divide="ignore", invalid="ignore"):
        rows = np.rint(total["rows"])
        scores = {"loss": total["loss"] / rows}
        if "outcomes" in total:
            scores |= _of_classes(total) if total["outcomes"].any() else {}
        elif any(total[name] for name in _OF_NUMBERS):
            scores |= _of_numbers(total, rows, unit)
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


def _of_classes(total: Tensors) -> dict[str, Array]:
    """Return a classifier's scores. Of two classes the second is positive; of more, each is."""
    true, predicted, hits = np.rint(total["outcomes"]).T
    rows = true.sum()  # or pixels, or tokens
    negatives, positives = np.rint(total["histograms"]).transpose(1, 0, 2)
    below = negatives.cumsum(axis=1) - negatives / 2  # a tie within a bin counts half
    above = [each[:, ::-1].cumsum(axis=1)[:, ::-1] for each in (positives, positives + negatives)]
    risks = _risks(positives.shape[1])
    counted = slice(len(true) - len(positives), None)
    return {
        "accuracy": hits.sum() / rows,
        "sensitivity": _mean((hits / true)[counted]),
        "specificity": _mean((1 - (predicted - hits) / (rows - true))[counted]),
        "auroc": _mean(
            (positives * below).sum(axis=1) / positives.sum(axis=1) / negatives.sum(axis=1)
        ),
        "auprc": _mean(
            (positives * above[0] / np.maximum(above[1], 1)).sum(axis=1) / positives.sum(axis=1)
        ),
        "brier": (positives * (1 - risks) ** 2 + negatives * risks**2).sum() / rows,
    }


def calibration(total: Tensors) -> list[CalibrationPoint]:
    """Return groups of predictions of like probability, or none if the task has no classes.

    A group ends at a tenth of the predictions or of the range, once it is large enough to show.
    """
    if "histograms" not in total:
        return []
    negatives, positives = np.rint(total["histograms"]).clip(0).sum(axis=0)
    counts, risks = negatives + positives, _risks(len(positives))
    groups: list[list[int]] = [[]]
    size, tenth = 0.0, counts.sum() / _GROUPS
    for place in np.flatnonzero(counts):
        if size >= _SMALLEST_GROUP and (
            size >= tenth or risks[place] - risks[groups[-1][0]] > 1 / _GROUPS
        ):
            groups, size = [*groups, []], 0.0
        groups[-1].append(int(place))
        size += counts[place]
    if size < _SMALLEST_GROUP:
        rest = groups.pop()
        groups[-1:] = [each + rest for each in groups[-1:]]
    return [
        CalibrationPoint(
            predicted=round(counts[each] @ risks[each] / counts[each].sum(), 4),
            observed=round(positives[each].sum() / counts[each].sum(), 4),
            count=int(counts[each].sum()),
        )
        for each in groups
    ]


def _risks(bins: int) -> Array:
    """Return the probability in the middle of each bin."""
    odds = _FINEST * np.sinh(_WIDTH * ((2 * np.arange(bins) + 1) / bins - 1))
    return np.asarray(1 / (1 + np.exp(-odds)))


def _mean(values: Array) -> Array:
    known = values[np.isfinite(values)]
    return np.asarray(known.sum() / np.float64(len(known)))
