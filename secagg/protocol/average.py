"""From the opened sum to the weighted mean, and whether that mean can be trusted."""

import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from secagg.crypto.masks import CHUNK, Words
from secagg.protocol.terms import CANARY_WORDS, Segment, Terms
from secagg.tensors.change import peak
from secagg.tensors.fixed_point import decode, fit_scale
from secagg.tensors.layout import Array, Slot, Tensors, spans
from secagg.tensors.running_statistics import COUNTERS, kept_positive, matches

TENSOR_PRECISION = 1e-6  # with no filter, of each tensor's largest value
LENGTH_PRECISION = 1e-8  # with a filter, of the longest update's length, for each site
_FAINT_UNITS = 16
_FLOAT_SLACK = 1.01  # lengths are summed in float32
_MORE_STEPS = 8  # how much further than most sites' the mean of a counter may move

Metrics = dict[str, float | list[float]]


@dataclass(frozen=True)
class Average:
    """The weighted mean of the accepted sites' changes, and of their metrics."""

    change: dict[str, Array] = field(repr=False)
    metrics: Metrics
    warnings: tuple[str, ...]


def is_imprecise(terms: Terms, accepted: Collection[str]) -> bool:
    """Whether so much of the range went to sites outside `accepted` that the mean would suffer."""
    weight = math.fsum(terms.weights[site] for site in accepted)
    for segment in terms.tensors:
        total, scale = segment.total(terms.weights, accepted), terms.scale(segment)
        if not total or fit_scale(total, segment.room) == scale:
            continue
        if terms.plan.filtered and segment.slot.kind != "integer":
            allowed = len(terms.cohort) * LENGTH_PRECISION * max(segment.bounds.values())
        elif segment.slot.start < terms.sixteen_bit_values:  # it may lose three more bits
            allowed = 8 * len(accepted) / (weight * fit_scale(total, segment.room))
        else:
            allowed = TENSOR_PRECISION * max(segment.bounds[site] for site in accepted)
        # Each site rounds by at most half a unit, and a bound is at most twice what it bounds.
        if len(accepted) / 2 / (weight * scale) > allowed / 2:
            return True
    return False


def unfiltered_fault(terms: Terms, accepted: Collection[str], total: Words) -> str | None:
    """Return what is wrong with a sum that has no sketches to be checked against, if anything."""
    if total[-CANARY_WORDS:].any():
        return "the masks did not cancel: a site's upload does not match its seeds"
    for segment in terms.tensors[: len(terms.layout.floats)]:
        if _exceeds(terms, accepted, segment, total):
            return f"the sum of tensor {segment.slot.name!r} exceeds what the sites announced"
    return None


def larger_than_announced(terms: Terms, accepted: Collection[str], total: Words) -> list[Slot]:
    """Return the tensors whose sum is longer, or peaks higher, than its parts were said to."""
    if not terms.plan.grouped:
        return []
    slots, found = terms.layout.floats, []
    groups = [index for index, group in enumerate(terms.layout.groups) for _ in group.slots]
    limits = np.zeros((len(slots), 2))
    for site in accepted:
        factors = np.array([terms.factor(site, index) for index in range(len(terms.layout.groups))])
        limits += _FLOAT_SLACK * terms.sizes(site) * factors[groups][:, None]
    for slot, (length, highest) in zip(slots, limits.tolist(), strict=True):
        words = total[slot.start : slot.stop]
        rounding = len(accepted) / 2 * bool(length)  # zeros are not rounded
        chunks = (words[span].astype(np.float32) for span in spans(len(words), CHUNK))
        squares = math.fsum(float(np.einsum("i,i", chunk, chunk)) for chunk in chunks)
        too_long = math.sqrt(squares) > length + rounding * math.sqrt(slot.size)
        if too_long or peak(words) > highest + rounding:
            found.append(slot)
    return found


def average(
    terms: Terms, accepted: Collection[str], total: Words, model: Tensors | None = None
) -> Average:
    """Return the weighted mean of the changes to `model`, from their opened sum."""
    weight = math.fsum(terms.weights[site] for site in accepted)

    def mean(segment: Segment) -> Array:
        slot = segment.slot
        values = decode(total[slot.start : slot.stop], weight * terms.scale(segment), slot.dtype)
        return values.reshape(slot.shape)

    change: dict[str, Array] = {}
    metrics: Metrics = {}
    warnings = []
    for segment in terms.tensors:
        name = segment.slot.name
        if segment.slot.kind == "integer" and _exceeds(terms, accepted, segment, total):
            warnings.append(f"tensor {name!r} keeps its value: its sum exceeds what was announced")
            change[name] = np.zeros(segment.slot.shape)
        else:
            change[name] = mean(segment)
            if segment.slot.kind == "integer" and weight * terms.scale(segment) < 1 <= peak(
                change[name]
            ):
                warnings.append(f"tensor {name!r} changed by too much for its mean to be exact")
    for segment in terms.metrics:
        name = segment.slot.name
        if _exceeds(terms, accepted, segment, total):
            warnings.append(f"metric {name!r} is left out: its sum exceeds what was announced")
        else:
            metrics[name] = mean(segment).tolist()
    reported = {name for said in terms.announcements.values() for name in said.metrics}
    if partial := sorted(reported - {segment.slot.name for segment in terms.metrics}):
        warnings.append(f"metric {partial[0]!r} is left out: not every site gave a finite value")
    if terms.plan.filtered:
        warnings += _faint(terms, len(accepted), total)
    change = terms.statistics.restored(change, model)
    if terms.plan.filtered:
        warnings += _hold_integers(terms, accepted, change)
    if terms.plan.filtered or terms.plan.privacy:
        warnings += _hold_variances(terms, model, change)
    return Average(change, metrics, tuple(warnings))


def _hold_integers(terms: Terms, accepted: Collection[str], change: dict[str, Array]) -> list[str]:
    """Let integer tensors, which no sketch covers, move only as most sites' announcements allow."""
    warnings = []
    for segment in terms.tensors[len(terms.layout.floats) :]:
        name, usual = segment.slot.name, statistics.median(segment.bounds[s] for s in accepted)
        if not usual and change[name].any():
            warnings.append(f"tensor {name!r} keeps its value, since most sites did not change it")
            change[name] = np.zeros_like(change[name])
        elif matches(name, [COUNTERS]):
            furthest = _MORE_STEPS * usual * max(terms.allowances[site] for site in accepted)
            change[name] = np.asarray(change[name].clip(0, furthest))
    return warnings


def _hold_variances(terms: Terms, model: Tensors | None, change: dict[str, Array]) -> list[str]:
    """Keep variances positive, whatever a lie or the noise of privacy has made of their mean."""
    slots = terms.statistics.model_layout.floats
    names = [slot.name for slot in slots if slot.size and matches(slot.name, terms.plan.variances)]
    if model:
        change |= {name: kept_positive(change[name], model[name]) for name in names}
    if not (names and terms.plan.privacy):
        return []
    return [
        f"noise spoils running statistics such as {names[0]!r}: GroupNorm and LayerNorm keep none, "
        "and suit differential privacy better than batch norm"
    ]


def _exceeds(terms: Terms, accepted: Collection[str], segment: Segment, total: Words) -> bool:
    rounding = len(accepted) * segment.rounding
    limit = segment.total(terms.weights, accepted) * terms.scale(segment) + rounding
    return peak(total[segment.slot.start : segment.slot.stop]) > limit


def _faint(terms: Terms, sites: int, total: Words) -> list[str]:
    # A tensor that sums to exactly zero is most likely frozen, and is not worth a warning.
    faint = [
        slot.name
        for slot in terms.layout.parameters.slots
        if 0 < peak(total[slot.start : slot.stop]) < _FAINT_UNITS * sites
    ]
    if not faint:
        return []
    more = f" and {len(faint) - 1} more" if len(faint) > 1 else ""
    return [
        f"the change of tensor {faint[0]!r}{more} is close to the rounding error, because under a "
        "filter all parameters share one scale"
    ]
