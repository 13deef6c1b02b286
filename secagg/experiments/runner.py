"""One run of a config on its engine."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from secagg.config.data import SITE
from secagg.config.defaults import to_run
from secagg.config.schema import Config
from secagg.engines.catalogue import engine_of
from secagg.engines.switches import THIS_MACHINE
from secagg.errors import ConfigError, SecAggError
from secagg.protocol.plan import COORDINATOR
from secagg.runs.checkpoint import STATE, federation_in, first_config, has_begun
from secagg.runs.lifecycle import Report, keeping_results
from secagg.runs.results import REPORT, ROUNDS, SUMMARY, Summary
from secagg.storage.model_file import BEST, MODEL
from secagg.storage.party_folder import party_folder
from secagg.training.catalogue import load_trainer, resolved
from secagg.transports.distances import CANNOT_MEASURE


def run_config(
    config: Config, out: Path, show: Report, *, resume: bool = False, ray: str = THIS_MACHINE
) -> Summary:
    first = first_config(out / STATE) if resume and has_begun(out / STATE) else None
    if first and first.data.classes and not config.data.classes:
        # It may have begun with classes that would now have to be declared.
        config = config.changed(data=config.data.model_dump() | {"classes": first.data.classes})
    config = to_run(_runnable(config), first)
    if resume and config.baseline:
        _forget_unfinished_baseline(out)

    def execute(report: Report) -> None:
        with tempfile.TemporaryDirectory(prefix="secagg-") as scratch:
            engine_of(config, ray)(config, Path(scratch), out, report)

    coordinator = party_folder(federation_in(out / STATE), COORDINATOR)
    with exporting(out):
        return keeping_results(config, out, coordinator, execute, show, resume=resume)


def failure_of_run(config: Config, out: Path) -> str | None:
    """Run a config or go on with it, and return why it failed, if it did."""
    try:
        run_config(config, out, lambda report: None, resume=True)
    except Exception as error:  # whatever a run's own code raises, the others of a sweep go on
        return str(error) if isinstance(error, SecAggError) else repr(error)
    return None


def checked(config: Config) -> Config:
    """Return the config ready to run, or raise whatever would stop it before the first round."""
    from secagg.attacks.adversary import load_attack  # PyTorch is slow to import

    config = _runnable(config)
    load_attack(config)
    trainer = load_trainer(config)
    config.plan(trainer.weights)
    trainer.rehearse_all()
    return config


@contextmanager
def exporting(out: Path) -> Iterator[None]:
    """A run that stopped gets its report too, unless that would hide why it stopped."""
    from secagg.reports.exports import export

    try:
        yield
    except (Exception, KeyboardInterrupt, SystemExit):
        with suppress(SecAggError, OSError):
            export(out)
        raise
    export(out)


def _runnable(config: Config) -> Config:
    if config.relays and config.engine != "local":
        raise ConfigError(
            f'relays: the engine "{config.engine}" starts none: set engine = "local", or relays = 0'
        )
    if config.aggregation.max_km and config.engine != "local":
        raise ConfigError(CANNOT_MEASURE)
    if config.data.split == "own" and SITE not in (config.data.path or ""):
        raise ConfigError(
            f'data.split: "own" needs a data.path with {SITE}, for each site\'s number'
        )
    if config.data.split == "own" and config.data.name == "table":
        for site in range(config.sites):
            if not Path(path := config.data.path_at(site) or "").exists():
                raise ConfigError(
                    f"there is no file {path}: sites is {config.sites}, so the files are "
                    f"numbered from 0 to {config.sites - 1}"
                )
    return resolved(config)


def _forget_unfinished_baseline(out: Path) -> None:
    """Erase a stopped baseline's results. It has no checkpoint, so it starts again."""
    earlier = Summary.find(out)
    if earlier and earlier.status != "completed" and not (out / STATE).exists():
        for name in (MODEL, BEST, SUMMARY, REPORT, ROUNDS):
            (out / name).unlink(missing_ok=True)
