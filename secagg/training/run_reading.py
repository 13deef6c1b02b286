"""Reading a table to predict with the settings that the model's run had for its own."""

import tomllib
from contextlib import suppress
from pathlib import Path

from secagg.config.data import Data, schema_of
from secagg.config.schema import Config
from secagg.data.tables.cells import normalise
from secagg.data.tables.reader import Table, load_table
from secagg.errors import ConfigError, SecAggError
from secagg.protocol.policy import Reading
from secagg.storage.audit_files import MODELS
from secagg.storage.model_file import RESOLVED
from secagg.storage.party_folder import open_party


def read_as_the_run_did(file: Path, data: Data, model_path: Path, given: Reading) -> Table:
    """Return the file's rows. What `given` sets comes first, and `data` is from the model's card.

    The file may lack the label, or be saved in the usual way where the run's were not.
    """
    run = _reading_of_run(model_path.absolute().parent)
    missing = list(dict.fromkeys([*data.reading.missing, *run.missing]))
    run, plain = (
        Reading.model_validate(
            {**dict(each), "missing": missing, **given.model_dump(exclude_unset=True)}
        )
        for each in (run, Reading())
    )
    unlabelled = run.replace(names=[name for name in run.names if normalise(name) != data.label])
    errors: dict[str, ConfigError] = {}
    for reading in (run, unlabelled, plain):
        try:
            if (key := reading.model_dump_json()) not in errors:
                saved = data.model_copy(update={"reading": reading})
                return load_table(saved, schema_of(data), file, labelled=False)
        except ConfigError as error:
            errors[key] = error
    first, *others = map(str, errors.values())
    if others and others[-1] != first:
        first += f". That is with the run's data.reading. Without it: {others[-1]}"
    raise ConfigError(first)


def _reading_of_run(folder: Path) -> Reading:
    """A run's results hold its config. A site keeps its models inside its own folder."""
    with suppress(SecAggError, OSError, ValueError, LookupError, TypeError):
        if folder.parent.name == MODELS:
            party = open_party(folder.parents[1])[0]
            return party.policy.reading or Config.of_plan(party.plan).data.reading
        return Reading.model_validate(
            tomllib.loads((folder / RESOLVED).read_text("utf-8"))["data"]["reading"]
        )
    return Reading()
