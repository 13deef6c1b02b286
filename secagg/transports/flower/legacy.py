"""The records of Flower's older API, in which a `NumPyClient` has arrays with no names."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.common import Code

from secagg.errors import SiteFault, UpdateError, VerificationError, logger
from secagg.protocol.site.contribution import Update
from secagg.tensors.layout import Array, Tensors
from secagg.transports.flower import records

FIT_MODEL = "fitins.parameters"
_FIT_STATUS = "fitres.status"
_BATCH_NORM = ("running_mean", "running_var", "num_batches_tracked")


def names_of(arrays: Sequence[Array]) -> list[str]:
    """Return a name for each array: its position, or PyTorch's name if it is a batch norm's.

    In a state dict those are two like vectors, the second never negative, and then one integer.
    """
    names = [str(position) for position in range(len(arrays))]
    for at, (mean, variance, counter) in enumerate(zip(arrays, arrays[1:], arrays[2:])):  # noqa: B905
        if (
            (mean.dtype.kind, variance.dtype.kind, counter.dtype.kind) == ("f", "f", "i")
            and (mean.ndim, mean.shape, counter.ndim) == (1, variance.shape, 0)
            and not (variance < 0).any()
        ):
            names[at : at + 3] = [f"{at}.{part}" for part in _BATCH_NORM]
    return names


def round_in(context: Context) -> object:
    """Return the number of the round that Flower's `DefaultWorkflow` has reached."""
    return context.state.config_records["config"]["current_round"]


def model_in(context: Context) -> ArrayRecord | None:
    """Return the model that Flower's `DefaultWorkflow` keeps, if it has any array."""
    record = context.state.array_records["parameters"]
    return record if record.keys() - {"_empty"} else None


def fit_result(model: ArrayRecord, examples: int, metrics: Mapping[str, Any]) -> RecordDict:
    """Return the records from which Flower makes a `FitRes`."""
    return RecordDict(
        {
            _FIT_STATUS: ConfigRecord({"code": Code.OK.value, "message": "Success"}),
            "fitres.parameters": ArrayRecord(dict(model)),  # which Flower empties
            "fitres.num_examples": MetricRecord({"num_examples": examples}),
            "fitres.metrics": ConfigRecord(dict(metrics)),
        }
    )


def is_fit_result(content: RecordDict) -> bool:
    return _FIT_STATUS in content.config_records


def update_in(content: RecordDict, model: Tensors) -> Update:
    """Return the update that a client's `fit` gave. Metrics that are no numbers stay behind."""
    status = content.config_records[_FIT_STATUS]
    if status["code"] != Code.OK.value:
        logger.error("secagg: the client's fit failed: %s", status["message"])
        raise SiteFault("its client's fit failed; the site's own log has the details")
    try:
        arrays = list(records.sole_tensors(content).values())
    except VerificationError as error:
        raise UpdateError(f"its client's reply is no update: {error}") from None
    # Never the server's names alone: it could call a small tensor a statistic, and read its sketch.
    names = [own if own in model else str(at) for at, own in enumerate(names_of(arrays))]
    metrics = content.config_records["fitres.metrics"].items()
    weight = content.metric_records["fitres.num_examples"]["num_examples"]
    return Update(
        dict(zip(names, arrays, strict=True)),
        model,
        float(str(weight)),
        {name: float(value) for name, value in metrics if isinstance(value, int | float)},
    )
