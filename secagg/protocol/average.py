"""From the opened sum to the weighted mean, and whether that mean can be trusted."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from secagg.crypto.masks import Words
from secagg.protocol import restraints
from secagg.protocol.scales import Segment, rounding_error
from secagg.protocol.terms import CANARY_WORDS, Terms
from secagg.tensors.change import peak
from secagg.tensors.fixed_point import decode, fit_scale
from secagg.tensors.layout import Array, Tensors
from secagg.tensors.pages import let_go, read_once

_FAINT_UNITS = 16
_OWN_ROUNDING = 2.0**-21  # four steps of a 32-bit float

Metrics = dict[str, float | list[float]]


@dataclass(frozen=True)
class Average:
    """The weighted mean of the accepted sites' changes, and of their metrics."""

    change: dict[str, Array] = field(repr=False)
    metrics: Metrics
    warnings: tuple[str, ...]


def is_imprecise(terms: Terms, accepted: Collection[str]) -> bool:
    """Whether so much of the range went to sites outside `accepted` that the mean would suffer."""
    weights = {site: terms.weights[site] for site in accepted}
    for segment in terms.tensors:
        total, scale = segment.total(terms.weights, accepted), terms.scale(segment)
        if not total or fit_scale(total, segment.room) == scale:
            continue
        if terms.plan.filtered and segment.slot.kind != "integer":
            allowed = segment.precision * max(segment.bounds.values())
        elif segment.slot.start < terms.sixteen_bit_values:  # it may lose three more bits
            allowed = 8 * rounding_error(weights, fit_scale(total, segment.room))
        else:
            allowed = segment.precision * max(segment.bounds[site] for site in accepted)
        if rounding_error(weights, scale) > allowed:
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


def average(
    terms: Terms, accepted: Collection[str], total: Words, model: Tensors | None = None
) -> Average:
    """Return the weighted mean of the changes to `model`, from their opened sum."""
    weight = math.fsum(terms.weights[site] for site in accepted)

    def mean(segment: Segment) -> Array:
        slot, divisor = segment.slot, terms.scale(segment) * (1 if segment.is_count else weight)
        values = decode(total[slot.start : slot.stop], divisor, slot.dtype)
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
    change = terms.statistics.restored(change, model)
    if terms.plan.filtered:
        warnings += _faint(terms, len(accepted), total, change, model)
    if terms.plan.grouped:
        warnings += restraints.hold_unjudged(terms, accepted, change)
    if terms.plan.restrained:
        warnings += restraints.hold_valid(terms, model, change)
    return Average(change, metrics, tuple(warnings))


def _exceeds(terms: Terms, accepted: Collection[str], segment: Segment, total: Words) -> bool:
    announced = segment.total(terms.weights, accepted) * terms.scale(segment)
    limit = announced and announced + len(accepted) * segment.rounding  # zeros are not rounded
    return peak(total[segment.slot.start : segment.slot.stop]) > limit


def _is_faint(words: Words, limit: int) -> bool:
    largest = 0.0
    for span in read_once(words):
        if (largest := max(largest, peak(words[span]))) >= limit:
            let_go(words)
            return False
    return largest > 0


def _faint(
    terms: Terms, sites: int, total: Words, change: Tensors, model: Tensors | None
) -> list[str]:
    # A tensor that sums to exactly zero is most likely frozen, and is not worth a warning.
    faint = [
        slot.name
        for slot in terms.layout.floats
        if slot.name in terms.statistics.model_layout.names
        and _is_faint(total[slot.start : slot.stop], _FAINT_UNITS * sites)
        # Nor is one that moves by its own rounding, as a bias before a batch norm does.
        and not (model and peak(change[slot.name]) < _OWN_ROUNDING * peak(model[slot.name]))
    ]
    if not faint:
        return []
    more = f" and {len(faint) - 1} more" if len(faint) > 1 else ""
    return [
        f"the change of tensor {faint[0]!r}{more} is close to the rounding error, because under a "
        "filter it shares a scale with larger changes"
    ]
