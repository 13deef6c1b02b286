"""Predictions for a new table, from a model and the card that it carries."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from secagg.config.schema import Config
from secagg.data.census import Statistics
from secagg.data.table_source import features, schema_of
from secagg.data.tables.reader import load_table
from secagg.errors import ConfigError, describe
from secagg.protocol.policy import Reading
from secagg.storage.model_file import read_model
from secagg.storage.spreadsheet import write_csv
from secagg.tensors.layout import Array, spans
from secagg.training.catalogue import load_trainer
from secagg.training.trainer import Trainer

_BATCH = 4096


def predict(
    model_path: Path, file: Path, out: Path, config: Config | None, reading: Reading
) -> int:
    """Write predictions for the table in `file` to `out`, and return the number of rows.

    `config` is the run's, and is needed only if the run had a task of its own.
    """
    model, card = read_model(model_path)
    if "table" not in card:
        raise ConfigError(f"{model_path} was not trained on a table: load it with safetensors")
    if card.get("task") and (config is None or config.task.import_string != card["task"]):
        # A model's file may come from anywhere, so it does not get to name the code that runs.
        remedy = "this config names another, or none" if config else "give its --config"
        raise ConfigError(f"{model_path} needs its task, {card['task']!r}: {remedy}")
    try:
        trainer = _trainer(card, config or Config(), reading)
    except (ValidationError, KeyError, TypeError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else repr(error)
        raise ConfigError(f"{model_path} has a damaged card: {cause}") from None
    data, statistics = trainer.config.data, trainer.statistics
    schema = schema_of(data)
    table = load_table(data, schema, file, labelled=False)
    rows = np.arange(len(table.numbers))
    inputs = (features(table, rows[span], schema, statistics) for span in spans(len(rows), _BATCH))
    outputs = trainer.predict(model, inputs)
    name = f"predicted {data.label}"
    columns: dict[str, Any]
    if data.classes is None:
        columns = {name: outputs.flatten() * statistics.scale[-1] + statistics.mean[-1]}
    else:
        columns = {name: np.array(data.classes, object)[outputs.argmax(axis=1)]}
        columns |= {f"p({c})": outputs[:, i].round(6) for i, c in enumerate(data.classes)}
    if table.identifiers is not None:
        write_predictions(out, table.identifiers, columns)
    return len(rows)


def write_predictions(path: Path, identifiers: pd.DataFrame, columns: dict[str, Array]) -> None:
    """Write a CSV file in which each row has its identifiers, and then its `columns`."""
    copied = (cells.astype(object).where(cells.notna(), "") for _, cells in identifiers.items())
    rows = zip(*copied, *(cells.tolist() for cells in columns.values()), strict=True)
    write_csv(path, [*identifiers.columns, *columns], rows)


def _trainer(card: dict[str, Any], config: Config, reading: Reading) -> Trainer:
    table = dict(card["table"])
    statistics = Statistics(mean=table.pop("mean"), scale=table.pop("scale"))
    trainer = load_trainer(
        config.changed(
            data={**table, "name": "table", "classes": card["classes"], "reading": reading},
            model={**config.model.model_dump(), "hidden": card["hidden"]},
        )
    )
    trainer.statistics = statistics
    return trainer
