"""Predictions for a new table, from a model and the card that it carries."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from secagg.config.schema import Config
from secagg.data.census import Statistics
from secagg.data.rows import features, schema_of
from secagg.data.tables.reader import load_table
from secagg.errors import ConfigError, describe
from secagg.protocol.policy import Reading
from secagg.storage.model_file import read_model
from secagg.tensors.layout import spans
from secagg.training.own_code import showing_errors
from secagg.training.predictions import write_predictions
from secagg.training.torch_trainer import ModuleTrainer

_BATCH = 4096


def predict(
    model_path: Path, file: Path, out: Path, config: Config | None, reading: Reading
) -> int:
    """Gives the number of rows. `config` is the run's, and is needed only for a task of its own."""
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
    data, known = trainer.config.data, trainer.statistics
    table = load_table(data, schema_of(data), file, labelled=False)
    rows = np.arange(len(table.numbers))
    trainer.network.write(model)
    trainer.network.module.eval()
    with showing_errors(card.get("task")), torch.no_grad():
        inputs = (
            features(table, rows[span], schema_of(data), known) for span in spans(len(rows), _BATCH)
        )
        outputs = torch.cat([trainer.outputs(each).cpu().double() for each in inputs])
    name = f"predicted {data.label}"
    columns: dict[str, Any]
    if data.classes is None:
        columns = {name: outputs.flatten().numpy() * known.scale[-1] + known.mean[-1]}
    else:
        chances = outputs.softmax(dim=1).numpy()
        columns = {name: np.array(data.classes, object)[chances.argmax(axis=1)]}
        columns |= {f"p({c})": chances[:, i].round(6) for i, c in enumerate(data.classes)}
    if table.identifiers is not None:
        write_predictions(out, table.identifiers, columns)
    return len(rows)


def _trainer(card: dict[str, Any], config: Config, reading: Reading) -> ModuleTrainer:
    table = dict(card["table"])
    statistics = Statistics(mean=table.pop("mean"), scale=table.pop("scale"))
    trainer = ModuleTrainer(
        config.changed(
            data={**table, "name": "table", "classes": card["classes"], "reading": reading},
            model={**config.model.model_dump(), "hidden": card["hidden"]},
        )
    )
    trainer.statistics = statistics
    return trainer
