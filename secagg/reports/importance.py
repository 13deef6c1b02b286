"""Which columns a run's trees rest on."""

from pathlib import Path

from secagg.config.data import Data, schema_of
from secagg.errors import ConfigError
from secagg.storage.model_file import MODEL, read_model
from secagg.training.trees.forest import Forest

IMPORTANCE = "importance.csv"


def importance(folder: Path, data: Data) -> dict[str, float]:
    """Return each feature's share of what the splits gained, the largest first.

    It is empty if the folder holds no trees.
    """
    schema = schema_of(data)
    names = [*schema.numbers, *schema.categories]
    try:
        shares = Forest.of(read_model(folder / MODEL)[0]).importance(len(names)).tolist()
    except (ConfigError, KeyError, ValueError):
        return {}
    return dict(sorted(zip(names, shares, strict=False), key=lambda each: -each[1]))
