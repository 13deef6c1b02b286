"""The signals by which `auto` finds several sites that are odd in the same way.

Each limit lies just above the highest score of honest runs on Fashion-MNIST, digits and breast
cancer.
"""

import numpy as np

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
    precision, count = survey.precision(), len(survey.sizes)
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
    unexplained = survey.sizes / np.sqrt(np.diag(survey.precision()))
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
