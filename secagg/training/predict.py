"""Predictions for a new table, from a model and the card that it carries."""

import tomllib
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from secagg.config.data import schema_of
from secagg.config.model import NETWORK, STATS, TREES
from secagg.config.schema import Config
from secagg.data.census import Statistics
from secagg.data.tables.cells import listed, quoted
from secagg.data.tables.files import file_name
from secagg.data.tables.reader import UNKNOWN
from secagg.errors import ConfigError, describe, logger
from secagg.protocol.policy import Reading
from secagg.storage.model_file import LOCAL, RESOLVED, read_model
from secagg.storage.spreadsheet import write_csv
from secagg.tensors.layout import Array, Tensors, spans
from secagg.training.catalogue import load_trainer
from secagg.training.run_reading import read_as_the_run_did
from secagg.training.trainer import WEIGHTED, Trainer
from secagg.training.trees.trainer import TreeTrainer

_BATCH = 4096
_ROUNDING = 1e-5  # of the frozen layers' fingerprint


def predict(
    model_path: Path, file: Path, out: Path, config: Config | None, reading: Reading
) -> int:
    """Write predictions for the table in `file` to `out`, and return the number of rows.

    `config` is the run's, and is needed only if the run had a task of its own.
    """
    if "table" not in (card := trained_card(model_path)):
        raise ConfigError(f"{model_path} was not trained on a table: load it with safetensors")
    trainer, model = rebuild(model_path, config)
    if card.get("weighted"):
        logger.warning("secagg: %s", WEIGHTED)
    data, statistics = trainer.config.data, trainer.statistics
    table = read_as_the_run_did(file, data, model_path, reading)
    rows = np.arange(len(table.numbers))
    inputs = (trainer.inputs_of(table, rows[span]) for span in spans(len(rows), _BATCH))
    outputs = trainer.predict(model, inputs)
    name = f"predicted {data.label}"
    columns: dict[str, Any]
    if data.classes is None:
        columns = {name: outputs.flatten() * statistics.scale[-1] + statistics.mean[-1]}
    else:
        columns = {name: np.array(data.classes, object)[outputs.argmax(axis=1)]}
        columns |= {f"p({c})": outputs[:, i].round(6) for i, c in enumerate(data.classes)}
    if (unknown := table.codes == UNKNOWN).any():
        columns = _flagged(columns, unknown, schema_of(data).categories, file)
    if table.identifiers is not None:
        write_predictions(out, table.identifiers, columns)
    return len(rows)


def trained_card(model_path: Path) -> dict[str, Any]:
    if (card := read_model(model_path)[1]).get("kind") == STATS:
        raise ConfigError(f"{model_path} holds statistics, and no model: `secagg stats` shows them")
    return card


def _flagged(
    columns: dict[str, Array], unknown: Array, categories: dict[str, list[str]], file: Path
) -> dict[str, Array]:
    """Return the columns with a note, and no prediction, for each row with an unknown category."""
    names, flagged = list(categories), unknown.any(axis=1)
    worst = names[unknown.sum(axis=0).argmax()]
    cause = (
        f"a category that training never saw: {quoted(worst)} may hold {listed(categories[worst])}"
    )
    remedy = "Correct it, or add it to data.reading.missing if it means no value"
    if flagged.all():
        raise ConfigError(f"{file_name(file)}: every row has {cause}. {remedy}")
    logger.warning(
        "secagg: no prediction for %d of the rows, for %s. %s", flagged.sum(), cause, remedy
    )
    notes = np.full(len(unknown), "").astype(object)
    for row in np.flatnonzero(flagged):
        notes[row] = f"unknown category in {', '.join(compress(names, unknown[row]))}"
    blanked = {name: np.where(flagged, "", each.astype(object)) for name, each in columns.items()}
    return blanked | {"note": notes}


def write_predictions(path: Path, identifiers: pd.DataFrame, columns: dict[str, Array]) -> None:
    """Write a CSV file in which each row has its identifiers, and then its `columns`."""
    copied = (cells.astype(object).where(cells.notna(), "") for _, cells in identifiers.items())
    rows = zip(*copied, *(cells.tolist() for cells in columns.values()), strict=True)
    write_csv(path, [*identifiers.columns, *columns], rows)


def rebuild(model_path: Path, config: Config | None) -> tuple[Trainer, Tensors]:
    """Return a trainer whose network is the run's, and the tensors to load into that.

    They include the local tensors beside the model's file. No site's data is read.
    """
    model, card = read_model(model_path)
    if card.get("task") and (config is None or config.task.import_string != card["task"]):
        # A model's file may come from anywhere, so it does not get to name the code that runs.
        remedy = "this config names another, or none" if config else "give its --config"
        raise ConfigError(f"{model_path} needs its task, {card['task']!r}: {remedy}")
    try:
        trainer = _trainer(card, config or Config(), model)
        _require_same_frozen_layers(model_path, card, trainer)
    except (ValueError, KeyError, TypeError) as error:
        cause = describe(error) if isinstance(error, ValidationError) else repr(error)
        raise ConfigError(f"{model_path} has a damaged card: {cause}") from None
    if trainer.initial_local.keys() - model.keys():
        if not (local := model_path.with_name(LOCAL)).exists():
            raise ConfigError(
                f"{model_path} lacks the tensors that stay at each site: give a site's folder "
                f"with {LOCAL}, under its models/ or under the run's sites/"
            )
        model |= read_model(local)[0]
    return trainer, model


def _trainer(card: dict[str, Any], config: Config, model: Tensors) -> Trainer:
    if "table" not in card:
        return load_trainer(config)
    table = dict(card["table"])
    statistics = Statistics(mean=table.pop("mean"), scale=table.pop("scale"))
    table |= {
        "name": "table",
        "classes": card["classes"],
        "reading": {"missing": card.get("missing", [])},
    }
    if card.get("kind") == TREES:
        trees = TreeTrainer(
            Config().changed(data=table, model={"kind": TREES}, trees=card["trees"])
        )
        trees.restore(model, statistics, card["cuts"])
        return trees
    trainer = load_trainer(
        config.changed(
            data=table,
            model={**config.model.model_dump(), "kind": NETWORK, "hidden": card["hidden"]},
            trees=None,
            filter={},
            privacy={},  # which is about training, and would ask for the scaling to be declared
        )
    )
    trainer.statistics = statistics
    return trainer


def _require_same_frozen_layers(model_path: Path, card: dict[str, Any], trainer: Trainer) -> None:
    """They are in no model's file, so a config that builds others would predict nonsense."""
    built = trainer.card().get("frozen")
    if "frozen" in card:
        same = isinstance(built, float) and abs(built - card["frozen"]) <= _ROUNDING
    else:
        same = built is None or _starts_as_the_run_did(model_path, trainer.config)
    if not same:
        raise ConfigError(
            f"{model_path} was trained with other frozen layers than this config builds: "
            "give the run's own, with the same model.init, seed and task.options"
        )


def _starts_as_the_run_did(model_path: Path, config: Config) -> bool:
    """The first release's cards say nothing of frozen layers, but its results hold the config."""
    try:
        run = tomllib.loads(model_path.with_name(RESOLVED).read_text("utf-8"))
    except (OSError, ValueError):
        logger.warning("secagg: %s cannot show if this config builds its frozen layers", model_path)
        return True
    init = run["model"].get("init_sha256")
    return bool(init == config.model.init_sha256 and (init or run["seed"] == config.seed))
