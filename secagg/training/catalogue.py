"""Which kind of model a config asks for. PyTorch and pandas are imported only when needed."""

from secagg.config.schema import Config
from secagg.training.trainer import Trainer


def load_trainer(config: Config) -> Trainer:
    from secagg.training.images import Classification
    from secagg.training.torch_trainer import ModuleTrainer

    return Classification(config) if config.has_test_set else ModuleTrainer(config)


def resolved(config: Config) -> Config:
    """Return the config with a table's columns and classes filled in, so all parties read alike."""
    if config.data.name != "table":
        return config
    from secagg.data.rows import declared

    return config.changed(data=declared(config))
