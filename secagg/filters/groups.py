"""The signals by which `auto` finds several sites that are odd in the same way.

Each limit lies just above the highest score of honest runs on Fashion-MNIST, digits and breast
cancer. The exception is that of `undoing`, which 2 in 100 very skewed federations exceed.
"""

import numpy as np
from numpy.typing import NDArray

from secagg.filters.observation import Floats
from secagg.filters.survey import Reasons, Survey


def heavy(survey: Survey) -> Reasons:
    """Long updates that point the same way, each short enough to pass alone."""
    sizes = survey.sizes
    # A neighbour counts as no longer than the site itself, or long attackers could frame it.
    products = survey.seen.cosines * sizes[:, None] * np.minimum.outer(sizes, sizes)
    nearest = np.sort(products, axis=1)[:, -survey.group :].mean(axis=1)
    pull = np.sqrt(survey.average("pull", nearest.clip(0), keep=0.5))
    limit = survey.limit(1.2, 1.3) if survey.varied else 2.5 * survey.slack
    reason = "with the sites most like it, pulls one way at {:.2f}× the median length"
    return survey.standouts("pull", pull, limit, reason)


def private(survey: Survey) -> Reasons:
    """A backdoor: a direction that a group shares and that no mix of the other updates contains.

    Sites that differ only in their mix of classes can be made from one another; a trigger cannot.
    """
    precision, count = survey.precision, len(survey.sizes)
    diagonal = np.diag(precision)
    members, sums, best = np.eye(count), precision.copy(), np.zeros(count)
    for size in range(2, (count + 1) // 2):
        # Row i is a group grown from site i, by the site that best completes what it has so far.
        joining = np.where(members > 0, np.inf, sums / diagonal).argmin(axis=1)
        members[np.arange(count), joining] = 1
        sums += precision[joining]
        # If what outsiders leave unexplained is a shared part s plus independent parts r, then
        # 1 / total = s² + r² / size, and the members' diagonal gives r².
        total = (sums * members).sum(axis=1)
        shared = 1 / total - (size - 1) / (size * (members @ diagonal) - total)
        # With few outsiders, much of every update is unexplained; that is no evidence.
        shared[shared < 1.5 * np.median(1 / diagonal)] = 0
        lengths = np.sqrt(shared) * np.exp(members @ np.log(survey.sizes) / size)
        if size >= 3 and lengths.max() > best.max():
            best = lengths.max() * members[lengths.argmax()]
    # A short memory, because a backdoor is learnt within a few rounds.
    scores = survey.average("private", best, keep=0.5)
    reason = "its group shares a direction that no other site has, {:.2f}× the median length"
    return survey.standouts("private", scores, survey.limit(0.55, 0.85), reason)


def opposed(survey: Survey) -> Reasons:
    """A push across the trend, which most sites have to keep pushing back."""
    against = -np.median(survey.to_others, axis=1) * survey.sizes
    # Near convergence honest updates cancel, and every site is a little against the rest.
    scores = survey.average("opposed", against - np.median(against) / 2)
    reason = "keeps pulling against most other sites, by {:.2f}× the median length"
    return survey.standouts("opposed", scores, survey.limit(0.17, 0.25), reason)


def dissenting(survey: Survey) -> Reasons:
    """Wrong labels. The trend follows an unusual honest site, but others undo an unusual liar."""
    unexplained = survey.sizes / np.sqrt(np.diag(survey.precision))
    oddness = survey.average("odd", np.log(unexplained / np.median(unexplained)).clip(0, 1))
    scores = 0.3 * oddness + _shortfall(survey)
    reason = "keeps sending unusual updates that the trend does not follow: score {:.2f}"
    return survey.standouts("dissent", scores, survey.limit(0.17, 0.22), reason)


def lagging(survey: Survey) -> Reasons:
    """Mild sign flips: a group that gains next to nothing from a trend that most sites follow."""
    # A long memory, because the victims of an attack also lag, but only once it has taken hold.
    scores = survey.average("lag", _shortfall(survey), keep=0.9)
    reason = "keeps following the trend less than most sites: cosine short by {:.2f}"
    return survey.standouts("lag", scores, 0.055 * survey.slack, reason)


def _shortfall(survey: Survey) -> Floats:
    """How far each site's lean falls below half the usual one."""
    usual = max(0.0, float(np.median(survey.lean)))
    # A light site has less say in the trend, so less is expected of it.
    say = np.minimum(1, survey.seen.weights / np.median(survey.seen.weights))
    # A trend that most sites hardly follow cannot count for much against anyone.
    return np.asarray(np.minimum(usual, say * usual / 2 - survey.lean))


def undoing(survey: Survey) -> Reasons:
    """A push against the others' work that is mild in each round, and goes on for many."""
    watched = survey.recall("watched/undoing") > 0
    survey.average("undone", _undone_now(survey, watched), keep=0.95)
    survey.average("rounds", np.ones(len(watched)), keep=0.95)
    scores = _undone(survey)
    # The victims of a push score high too, but seldom several that point the same way.
    allies = np.where(survey.seen.cosines > 0.2, scores, -np.inf)
    together = np.minimum(scores, np.sort(allies, axis=1)[:, -survey.group])
    # As in `Survey.standouts`, those caught or nearly so are watched, and then judged alone.
    watched = (watched | ((together.max() > 1) & (together > 0.7))) & (scores > 0.7)
    survey.remember("watched/undoing", watched.astype(np.float64))
    reason = "its group keeps undoing the other sites' work: score {:.2f} (limit 1.00)"
    return {int(i): reason.format(scores[i]) for i in np.flatnonzero(watched & (scores > 1))}


def trend_is_bent(survey: Survey) -> bool:
    """Return whether the trend follows a group that `undoing` suspects and cannot yet reject."""
    scores, followed = _undone(survey), survey.lean > np.median(survey.lean) / 2
    return bool(np.count_nonzero((scores > 0.4) & (scores <= 1) & followed) >= survey.group)


def _undone(survey: Survey) -> Floats:
    """Return each site's mean score for undoing, as a multiple of the limit."""
    # A running average starts from zero, which would leave the first rounds free. This mean
    # counts only one round of zero, so that a site is not judged on its first alone.
    return survey.recall("undone") / (survey.recall("rounds") + 0.05)


def _undone_now(survey: Survey, watched: NDArray[np.bool_]) -> Floats:
    """Return each site's score for undoing in this round, as a multiple of the limit."""
    sizes = survey.sizes
    # These are mostly left out anyway, and could frame others at no cost by opposing them.
    counted = ~watched & (sizes < 3)
    shares = counted / max(1, int(counted.sum()))
    # A clash counts at the shorter length, or long attackers could frame the sites they oppose.
    clashes = ((-survey.seen.cosines).clip(0) * np.minimum.outer(sizes, sizes)) @ shares
    scores = clashes - np.median(clashes) - _gains(survey, shares) / 2
    # Near convergence honest updates undo each other too, but by then they are short.
    length = float(np.median(survey.seen.lengths))
    longest = survey.memory["longest"] = max(length, survey.memory.get("longest", 0.0))
    # Among fewer sites, honest ones that differ are a larger share of the whole.
    limit = 0.015 * survey.slack * max(1, 20 / len(sizes))
    return np.asarray(scores * (length / longest) ** 2 / limit)


def _gains(survey: Survey, shares: Floats) -> Floats:
    """Return the inner product of each update with the round's mean: what its site gains by it.

    A group could buy a gain by adding a harmless direction to its updates, or by sending long ones.
    So only the part of an update counts that a mix of the sites unlike it reproduces, and no site
    counts in the mean as longer than the median.
    """
    cosines, mix = survey.seen.cosines, shares * survey.sizes.clip(max=1)
    # Row i is site i and then the sites most like it.
    alike = np.argsort(-cosines - np.eye(len(mix)), axis=1)[:, : survey.group + 1]
    blocks = survey.precision[alike[:, :, None], alike[:, None, :]]
    # The inverse of such a block holds the inner products of what the other sites leave over.
    left_over = np.linalg.solve(blocks, mix[alike][..., None])[:, 0, 0]
    return np.asarray(survey.sizes * (cosines @ mix - left_over))
