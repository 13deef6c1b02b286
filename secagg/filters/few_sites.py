"""The signals by which `auto` finds one hostile site among four to seven, where it has no group.

The limits lie above the scores of honest runs of `benchmarks/real_models.py`, and of small
federations on digits and breast cancer.
"""

import math

import numpy as np

from secagg.filters.observation import Floats, times
from secagg.filters.survey import Reasons, Survey

_LIMIT = 0.2
_LEAD = 2  # times the next score; of two sites that oppose each other, either may be the honest one
_HEAVY = 0.6  # of the others' pull; a lighter site can do less harm, and is given more room
_OVERPOWERING = 1.25  # of the others' pull; where honest updates cancel, it is at most 1
_LONG = 1.4  # times the length that a site's weight explains


def overpowering(survey: Survey) -> Reasons:
    """A large site that uses its allowance to outweigh all the others together.

    An honest site does so only while training is young, and then its weight explains its length.
    """
    found = (_pulls(survey) > _OVERPOWERING) & (_stretches(survey) > _LONG)
    reason = "outweighs all other sites together, at {} the median length"
    return {int(i): reason.format(times(survey.multiples[i])) for i in np.flatnonzero(found)}


def contrary(survey: Survey) -> Reasons:
    """Wrong labels or a reversed update: one site pulls against others that agree.

    Near the end of training an honest site that differs does so too, since updates then cancel.
    But by then they are short, while an attack keeps them about as long as at the start.
    """
    seen, cosines = survey.seen, survey.to_others
    count = len(cosines)
    own = cosines.mean(axis=1)
    rest = (cosines.sum() - 2 * cosines.sum(axis=1)) / ((count - 1) * (count - 2))
    # The more alike the rest are, the more they are opposed by a site that alone holds a class.
    opposition = np.minimum(rest - own, 0.15 - 2 * own - 1.2 * rest.clip(0) ** 2)
    harm = _strain(survey) * np.minimum(_pulls(survey) / _HEAVY, 1.5) ** 0.25
    scores = survey.average("contrary", (opposition * harm).clip(0), keep=0.3)

    # Once a site is out the others' updates shrink, so its score says nothing about its return.
    agrees = survey.average("agrees", own - (rest - 0.1).clip(0), keep=0.5) > 0
    caught = (survey.recall("caught") > 0) & ~(agrees & (_stretches(survey) < _LONG))
    second, first = np.argsort(scores)[-2:]
    limit = max(_LIMIT, 2.5 / math.sqrt(seen.dimension))  # few parameters line up by chance
    if not caught.any() and scores[first] > max(limit, _LEAD * scores[second]):
        caught[first] = True
    survey.remember("caught", caught.astype(np.float64))
    reason = "has pulled against sites that agree: cosine {:.2f} to them, {:.2f} among them"
    return {int(site): reason.format(own[site], rest[site]) for site in np.flatnonzero(caught)}


def _strain(survey: Survey) -> Floats:
    """Return how little each site's updates, and the others', have shrunk since the start."""
    lengths = survey.seen.lengths
    longest = max(survey.memory.get("longest", 0.0), float(np.median(lengths)))
    survey.memory["longest"] = longest
    others = np.array([np.median(np.delete(lengths, site)) for site in range(len(lengths))])
    first = np.where(survey.recall("first") > 0, survey.recall("first"), lengths)
    survey.remember("first", first)
    own = np.minimum(lengths, 1.5 * first) / np.where(first > 0, first, 1)
    return np.asarray(own * (np.minimum(others, longest) / longest) ** 2)


def _pulls(survey: Survey) -> Floats:
    """Return each site's weight times length, over the sum of that for all the others."""
    pulls = survey.seen.weights / survey.seen.weights.max() * np.minimum(survey.multiples, 1e6)
    return np.asarray(pulls / ((1 - np.eye(len(pulls))) @ pulls))


def _stretches(survey: Survey) -> Floats:
    """Return each length over the median, less what more training steps explain."""
    weights = survey.seen.weights
    return np.asarray(survey.multiples / np.maximum(1, weights / np.median(weights)))
