"""The rule for trees. It sees a site's gradients apart from its rows, both divided by its weight.

As the trees fit, honest sites' gradients come to cancel, and one with its own mix of classes may
point straight against the rest. But it gets there slowly: in the first round all point one way, and
after that a gradient changes little from round to round. So the rule looks at the start and for
sudden changes, and remembers whom it has caught. The limits lie above the scores of honest runs on
twelve real tables, with sites of 2 to 4,000 rows.
"""

import numpy as np
from numpy.typing import NDArray

from secagg.filters.observation import Floats, Observation, Ruling, TensorSizes, times, too_long
from secagg.filters.survey import Reasons, Survey

HISTOGRAMS = "histograms"
GRADIENTS, COUNTS, HESSIANS = "gradients»sums", "rows»counts", "rows»hessians"

_ANNOUNCED = 1.2  # a size is rounded up by 19% at most
_HIGHEST = {COUNTS: 1.0, HESSIANS: 0.25}
_LONGEST_ROWS = 3  # times the median length; honest sites reach 1.7
_LONGEST_AT_FIRST, _LONGEST = 4, 15  # honest sites reach 2.6, and later 6
_JUMP_AT_FIRST, _JUMP = 8, 2.2  # honest sites reach 5.6 in the second round, and later 1.5
_TURN_AT_FIRST, _TURN = 0.7, 1.0  # by which a cosine may fall; honest sites reach 0.9

_Mask = NDArray[np.bool_]


def histograms(seen: Observation) -> Ruling:
    is_rows = seen.tensors is not None and COUNTS in seen.tensors.names
    certain = _impossible(seen.tensors) if seen.tensors and is_rows else {}
    found, memory = Reasons(), seen.memory
    if len(seen.sites) >= 3 and 2 * np.count_nonzero(seen.lengths) > len(seen.sites):
        survey = Survey(seen)
        found, memory = _odd_rows(survey) if is_rows else _odd_gradients(survey), survey.memory
    # They come worst first, and are never half of the sites.
    minority = dict(list(found.items())[: max((len(seen.sites) - 1) // 2 - len(certain), 0)])
    return Ruling({seen.sites[site]: why for site, why in (minority | certain).items()}, memory)


def _impossible(sizes: TensorSizes) -> Reasons:
    """No row counts for more than 1, or has a hessian above a quarter."""
    highest = np.array([_HIGHEST.get(name, np.inf) for name in sizes.names])
    over = np.flatnonzero((sizes.peaks > _ANNOUNCED * highest).any(axis=1))
    return dict.fromkeys(over.tolist(), "its sums are more than its number of rows can give")


def _odd_rows(survey: Survey) -> Reasons:
    sizes, cosines = survey.multiples * _voices(survey), np.median(survey.to_others, axis=1)
    found = {site: too_long(sizes[site]) for site in _over(sizes, _LONGEST_ROWS)}
    return found | dict.fromkeys(_over(-cosines, 0.1), "its counts are negative")


def _odd_gradients(survey: Survey) -> Reasons:
    number = survey.memory["rounds"] = survey.memory.get("rounds", 0) + 1
    missed = np.where(survey.recall("seen") > 0, number - 1 - survey.recall("seen"), np.inf)
    sizes, caught = survey.multiples * _voices(survey), survey.recall("caught") > 0
    caught &= (sizes > 2) | (_cosines_to(survey, ~caught) < 0.1)
    found = dict.fromkeys(_over(caught * sizes, 0), "its gradients still pull against the others'")
    for site in _over(sizes, _LONGEST if number > 1 else _LONGEST_AT_FIRST):
        found[site] = f"gradients {times(sizes[site])} the median length"
    found = _jumps(survey, missed, _JUMP if number > 2 else _JUMP_AT_FIRST) | found
    # Among other sites than last time, a cosine says nothing of a turn.
    same_sites = not missed.any() and survey.memory.get("present") == len(sizes)
    while (number == 1 or same_sites) and 2 * (len(found) + 1) < len(sizes):
        if not (turned := _sharpest_turn(survey, ~_mask(survey, found), first=number == 1)):
            break
        found |= turned
    survey.memory["present"] = len(sizes)
    survey.remember("caught", _mask(survey, found).astype(np.float64))
    survey.remember("seen", np.full(len(sizes), number))
    survey.remember("length", survey.multiples.clip(max=1e6))
    survey.remember("cosine", _cosines_to(survey, ~_mask(survey, found)))
    return found


def _jumps(survey: Survey, missed: Floats, limit: float) -> Reasons:
    """Trees that did without a site fit it less well, so one that was away has more room."""
    growth = survey.multiples.clip(max=1e6) / survey.recall("length").clip(1e-3)
    growth /= np.median(growth[missed == 0]) if (missed == 0).any() else 1
    matters = survey.multiples * _voices(survey) > 1.5
    return {
        site: f"its gradients grew {times(growth[site])} as much as most sites'"
        for site in _over(matters * growth / 1.5 ** missed.clip(max=100), limit)
    }


def _sharpest_turn(survey: Survey, counted: _Mask, *, first: bool) -> Reasons:
    """Return the one site whose cosine to the rest fell too far. It bends the others' too."""
    cosines, voices = _cosines_to(survey, counted), counted * np.sqrt(_voices(survey))
    falls = (survey.recall("cosine") - cosines) * voices
    site = int(falls.argmax())
    others = counted & ~_mask(survey, {site: ""})
    without = _cosines_to(survey, others)
    if first:  # it is held against how well the others agree
        is_sharp = (np.median(without[others]) - cosines[site]) * voices[site] > _TURN_AT_FIRST
    else:  # its cosine also falls if the one site like it has turned, and then the rest disagree
        discord = np.quantile(((1 - without) * voices)[others], 0.7, method="higher")
        is_sharp = falls[site] > _TURN and discord < 0.5
    if not (is_sharp and cosines[site] < -0.2):
        return {}
    return {site: f"its gradients point against the others': cosine {cosines[site]:.2f}"}


def _voices(survey: Survey) -> Floats:
    """Return how much each site's figures count. Those of few rows are mostly chance."""
    weights = survey.seen.weights
    return np.asarray(np.sqrt(weights / max(np.median(weights), weights.mean() / 2)).clip(max=1))


def _cosines_to(survey: Survey, counted: _Mask) -> Floats:
    """Return each site's cosine to the mean direction of the other counted sites."""
    cosines, mixes = survey.seen.cosines, counted * _voices(survey) * (1 - np.eye(len(counted)))
    products = mixes @ cosines
    return np.asarray(np.diag(products) / np.sqrt((products * mixes).sum(axis=1).clip(1e-9)))


def _over(scores: Floats, limit: float) -> list[int]:
    """Return the sites whose scores are above the limit, the highest first."""
    return [site for site in np.argsort(-scores).tolist() if scores[site] > limit]


def _mask(survey: Survey, sites: Reasons) -> _Mask:
    return np.isin(np.arange(len(survey.seen.sites)), list(sites))
