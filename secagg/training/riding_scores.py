"""A site's sums for the scores of the model that it was sent, as metrics of its training."""

from collections.abc import Mapping

import numpy as np

from secagg.errors import ConfigError
from secagg.protocol.messages import COUNT, MAX_METRIC_VALUES
from secagg.tensors.layout import Tensors

ASKED = "score"  # in the settings of a round in which they ride


def require_room(blank: Tensors) -> None:
    if (size := sum(each.size for each in blank.values())) > (room := MAX_METRIC_VALUES * 3 // 4):
        raise ConfigError(
            f"evaluation.with_training: this task's scores take {size:,} numbers, and at most "
            f"{room:,} can go with training"
        )


def as_metrics(part: Tensors) -> dict[str, list[float]]:
    return {COUNT + name: np.ravel(values).astype(float).tolist() for name, values in part.items()}


def total_in(metrics: Mapping[str, object], blank: Tensors) -> Tensors | None:
    """Return the sites' sums, shaped like `blank`, or None unless each came from all the sites."""
    given = {name: np.asarray(metrics.get(COUNT + name, ())) for name in blank}
    if any(given[name].size != blank[name].size for name in blank):
        return None
    return {name: given[name].reshape(blank[name].shape) for name in blank}
