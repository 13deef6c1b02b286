"""The default rule. It rejects on evidence, never a fixed number of sites and never a majority.

One odd site may be the only hospital that sees a rare disease, and alone it can do limited harm,
so the tests of a single site are lenient. Several sites that are odd in the same way are less
likely to be honest and can do more harm, so the tests of a group are strict.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from secagg.filters import few_sites, groups
from secagg.filters.observation import Observation, Ruling, too_long
from secagg.filters.survey import Reasons, Survey
from secagg.filters.tensor_sizes import lopsided_tensors, outsized_tensors

_FEW_PARAMETERS = 100  # in so few dimensions, updates line up by chance
_FEWEST_PARAMETERS = 20  # for the signals of few sites, whose limit allows for chance
_LONGEST = 8  # times the median length, however much honest lengths vary
_SAME_DIRECTION = 0.9995  # honest sites that hold the same single class reach 0.998


def auto(seen: Observation) -> Ruling:
    count = len(seen.sites)
    if count < 3 or 2 * np.count_nonzero(seen.lengths) <= count:
        return Ruling({}, seen.memory)  # there is no typical update to compare with
    survey = Survey(seen)
    rejected: Reasons = {}
    for signal in _signals(survey):
        together = signal(survey) | rejected
        if 2 * len(together) < count:
            rejected = together
    return Ruling({seen.sites[index]: rejected[index] for index in sorted(rejected)}, survey.memory)


def _signals(survey: Survey) -> Iterator[Callable[[Survey], Reasons]]:
    """Yield the signals that can tell anything in this federation, the surest first."""
    count, dimension = len(survey.seen.sites), survey.seen.dimension
    yield _too_long
    yield lambda survey: outsized_tensors(survey.seen)
    if dimension > _FEW_PARAMETERS:
        yield _copied
        if 2 * survey.group < count < dimension / 4:
            yield groups.heavy
            # Where most sites point one way (IID data, or two classes), honest sites that hold
            # the remaining class look exactly like conspirators.
            if survey.varied:
                yield from (groups.private, groups.opposed, groups.dissenting)
                if not survey.few:
                    yield groups.undoing
                    if groups.trend_is_bent(survey):
                        return  # the signals below would reject the group's victims
                yield groups.lagging
    if _has_few_sites(survey) and count >= 4:
        yield from (few_sites.overpowering, few_sites.contrary, lopsided_tensors)
    # A successful attack bends the trend, and then honest sites lean against it.
    yield _against_trend


def _has_few_sites(survey: Survey) -> bool:
    return survey.few and survey.seen.dimension >= _FEWEST_PARAMETERS


def _too_long(survey: Survey) -> Reasons:
    """Scaling. Where the rest are alike, the one site with rare data stands out more."""
    seen = survey.seen
    # With a handful of parameters, lengths differ a lot by chance.
    chance = min(3, math.exp(1.3 / math.sqrt(seen.dimension)))
    usual = 3 if survey.varied or seen.dimension <= _FEW_PARAMETERS else 4
    limit = min(_LONGEST, min(6, usual * survey.slack) * chance)
    return {
        int(index): too_long(survey.multiples[index])
        for index in np.flatnonzero(survey.multiples > limit * seen.allowances)
    }


def _copied(survey: Survey) -> Reasons:
    """Sybils, and colluders that all send one forged update."""
    twins = (survey.to_others > _SAME_DIRECTION).sum(axis=1)
    if survey.few:
        # Large sites average their noise away, and those with most of the data are no minority.
        weights = survey.seen.weights
        twins[2 * ((survey.seen.cosines > _SAME_DIRECTION) @ weights) > weights.sum()] = 0
    return {
        int(index): f"one of {twins[index] + 1} updates with the same direction"
        for index in np.flatnonzero(twins)
    }


def _against_trend(survey: Survey) -> Reasons:
    """Undoing progress. When training overshoots, many sites lean back, and the limit follows."""
    lean = survey.lean
    noise = 0.1 + 3 / math.sqrt(survey.seen.dimension)
    median = float(np.median(lean))
    deviation = 1.5 * float(np.median(np.abs(lean - median)))
    limit = min(min(0.0, median) - survey.slack * noise, median - 3 * deviation)
    if _has_few_sites(survey):  # one large site sets the trend, and a different one leans back
        limit = min(limit, -0.5)
    reason = "keeps pointing against the trend: cosine {:.2f} (limit {:.2f})"
    return {int(index): reason.format(lean[index], limit) for index in np.flatnonzero(lean < limit)}
