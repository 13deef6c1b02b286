"""Which trainer a config asks for. PyTorch and pandas are imported only when they are needed."""

from collections.abc import Callable
from typing import Any

from secagg.config.model import STATS, TREES
from secagg.config.schema import Config
from secagg.training.trainer import Trainer

_STRIDE = 3.0


def trainers() -> dict[type, Callable[[Config, Any], Trainer]]:
    """Return each kind of model's trainer, under the base class of the tasks that it trains."""
    from secagg.training.task import Task
    from secagg.training.torch_trainer import TorchTrainer

    return {Task: TorchTrainer}


def load_trainer(config: Config) -> Trainer:
    """Return the trainer for the config's task. It raises a ConfigError if they cannot work."""
    if config.model.kind == TREES:
        from secagg.training.trees.trainer import TreeTrainer

        return TreeTrainer(config)
    if config.model.kind == STATS:
        from secagg.training.stats.trainer import StatsTrainer

        return StatsTrainer(config)
    from secagg.training.task_loading import load_task

    kinds = trainers()
    task = load_task(config, tuple(kinds))
    return next(kinds[kind] for kind in kinds if isinstance(task, kind))(config, task)


def resolved(config: Config) -> Config:
    """Return the config with a table's columns, and the defaults that depend on them, filled in."""
    if config.data.name != "table":
        return config
    from secagg.data.table_source import with_schema

    data, training = with_schema(config), config.training
    paced = training.stride is not None or training.steps or training.schedule
    # Squared errors let sites with unlike rows drift much further apart than classes do.
    if config.has_default_network and data.classes is None and not paced:
        training = training.model_copy(update={"stride": _STRIDE})
    return config.changed(data=data, training=training)
