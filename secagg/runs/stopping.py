"""Which round's model is a run's best, and when the run has stopped improving on it."""

from collections.abc import Collection, Sequence
from pathlib import Path

from secagg.config.schema import Config
from secagg.crypto.hashing import Bytes
from secagg.runs.results import RoundReport
from secagg.storage.disk import write_public
from secagg.storage.model_file import BEST

_LASTING = 3  # scored rounds in a row, after which other sites' scores are the ones to go by


def best_round(config: Config, rounds: Sequence[RoundReport]) -> int | None:
    """Return the first round with the best score, if the config names one and a round has it.

    Scores on other sites' rows cannot be compared. So such a round is passed over, unless sites
    were only added or the change lasts, in which case the comparison begins again.
    """
    name, sign = config.evaluation.metric or "", 1 if config.evaluation.maximised else -1
    best, last, streak = None, set[str](), 0
    for each in (each for each in rounds if name in each.metrics):
        sites = set(each.scored_by)
        last, streak = sites, streak + 1 if sites == last else 1
        if best and sites == set(best.scored_by):
            best = each if sign * each.metrics[name] > sign * best.metrics[name] else best
        elif not best or sites > set(best.scored_by) or streak >= _LASTING:
            best = each
    return best.round if best else None


def is_over(config: Config, rounds: Sequence[RoundReport]) -> bool:
    """Return whether the run has done all its rounds, or has run out of patience."""
    if len(rounds) >= config.rounds:
        return True
    name, patience = config.evaluation.metric, config.evaluation.patience
    if patience is None or (best := best_round(config, rounds)) is None:
        return False
    sites = set(rounds[best - 1].scored_by)
    # A void round says that sites were missing, and not that the model has stopped learning.
    tries = [each for each in rounds[best:] if name in each.metrics and each.status != "void"]
    return sum(set(each.scored_by) == sites for each in tries) >= patience


def note_scorers(
    config: Config, earlier: Sequence[RoundReport], report: RoundReport, sites: Collection[str]
) -> None:
    """Record which sites scored a round, and warn if it cannot be compared with the best one."""
    if not config.evaluation.metric:
        return
    report.scored_by = list(sites)
    if (best := best_round(config, earlier)) and set(sites) != set(earlier[best - 1].scored_by):
        report.warnings.append(
            f"round {report.round} was scored by other sites than round {best}, the best so far, "
            "so their scores are not compared"
        )


def keep_if_best(config: Config, rounds: Sequence[RoundReport], out: Path, *file: Bytes) -> None:
    """Write the last round's model as the best one, if it is."""
    if best_round(config, rounds) == rounds[-1].round:
        write_public(out / BEST, *file)
