"""Which round's model is a run's best, and when the run has stopped improving on it."""

from collections.abc import Sequence
from pathlib import Path

from secagg.config.schema import Config
from secagg.runs.results import RoundReport
from secagg.storage.disk import write_public
from secagg.storage.model_file import BEST


def best_round(config: Config, rounds: Sequence[RoundReport]) -> int | None:
    """Return the first round with the best score, if the config names one and a round has it."""
    name, pick = config.evaluation.metric, max if config.evaluation.maximised else min
    scored = {each.round: each.metrics[name] for each in rounds if name in each.metrics}
    return pick(scored, key=scored.__getitem__, default=None)


def is_over(config: Config, rounds: Sequence[RoundReport]) -> bool:
    """Return whether the run has done all its rounds, or has run out of patience."""
    if len(rounds) >= config.rounds:
        return True
    name, patience = config.evaluation.metric, config.evaluation.patience
    if patience is None or (best := best_round(config, rounds)) is None:
        return False
    # A void round says that sites were missing, and not that the model has stopped learning.
    tries = [each for each in rounds[best:] if name in each.metrics and each.status != "void"]
    return len(tries) >= patience


def keep_if_best(config: Config, rounds: Sequence[RoundReport], out: Path, file: bytes) -> None:
    """Write the last round's model as the best one, if it is."""
    if best_round(config, rounds) == rounds[-1].round:
        write_public(out / BEST, file)
