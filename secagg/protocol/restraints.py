"""What the coordinator holds an opened sum to, where no sketch could have shown a lie.

None of this voids a round or gives a strike, since nothing here shows which site is at fault.
"""

import math
import statistics
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import DTypeLike

from secagg.crypto.masks import Words
from secagg.protocol.plan import Plan
from secagg.protocol.terms import Terms
from secagg.tensors.change import kept_finite, peak
from secagg.tensors.layout import Array, Tensors
from secagg.tensors.running_statistics import COUNTERS, kept_positive, matches
from secagg.tensors.sketch import chunks_of

_FLOAT_SLACK = 1.01  # lengths are summed in float32
_UNCHANGED = "tensor {!r} keeps its value, since most sites did not change it"
_MORE_STEPS = 8  # how much further than most sites' the mean of a counter may move


def held_to_sizes(terms: Terms, accepted: Collection[str], total: Words) -> tuple[Words, list[str]]:
    """Return the sum with each tensor cut down to the sizes that its sites announced, and warnings.

    An honest sum is within them. To drop a tensor that is not would let one site freeze the model.
    The cuts are made in `total` itself, if that can be written to.
    """
    slots = terms.layout.floats
    warnings: list[str] = []
    groups = [index for index, group in enumerate(terms.layout.groups) for _ in group.slots]
    limits = np.zeros((len(slots), 2))
    for site in accepted:
        factors = np.array([terms.factor(site, index) for index in range(len(terms.layout.groups))])
        limits += _FLOAT_SLACK * terms.sizes(site) * factors[groups][:, None]
    for slot, (longest, highest) in zip(slots, limits.tolist(), strict=True):
        rounding = len(accepted) / 2 * bool(longest)  # zeros are not rounded
        longest, highest = longest + rounding * math.sqrt(slot.size), highest + rounding
        words = total[slot.start : slot.stop]
        if peak(words) > highest or _length(chunks_of(words)) > longest:
            total = total if total.flags.writeable else total.copy()
            _cut_down(total[slot.start : slot.stop], longest, highest)
            warnings.append(
                f"tensor {slot.name!r} is cut down: a site understated its change to it"
            )
    return total, warnings


def hold_unjudged(terms: Terms, accepted: Collection[str], change: dict[str, Array]) -> list[str]:
    """Limit the `change` of integer tensors and statistics to what most sites' announcements allow.

    Where most sites leave one alone, as they do a frozen batch norm, there is no usual change by
    which to judge the others. The same holds for a whole record among several.
    """
    layout, warnings = terms.layout, []
    for group, record in enumerate(layout.records if len(layout.records) > 1 else ()):
        if not statistics.median_low(terms.lengths(group)[site] for site in accepted):
            for name in (slot.name for slot in record.slots if change[slot.name].any()):
                warnings.append(_UNCHANGED.format(name))
                change[name] = np.zeros_like(change[name])
    first = len(layout.parameters.slots)
    lengths = np.array([terms.sizes(site)[first:, 0] for site in accepted]).T.tolist()
    bounds = [
        [each.bounds[site] for site in accepted] for each in terms.tensors[len(layout.floats) :]
    ]
    for slot, announced in zip(layout.slots[first:], lengths + bounds, strict=True):
        name, usual = slot.name, statistics.median_low(announced)
        if name in change and not usual and change[name].any():
            warnings.append(_UNCHANGED.format(name))
            change[name] = np.zeros_like(change[name])
        elif slot.kind == "integer" and matches(name, [COUNTERS]):
            furthest = _MORE_STEPS * usual * max(terms.allowances[site] for site in accepted)
            change[name] = np.asarray(change[name].clip(0, furthest))
    return warnings


def hold_valid(terms: Terms, model: Tensors | None, change: dict[str, Array]) -> list[str]:
    """Keep values finite, variances positive and counters from falling, despite lies and noise."""
    plan, variances = terms.plan, []
    for name in (slot.name for slot in terms.statistics.model_layout.floats if slot.size):
        if model:
            change[name] = kept_finite(change[name], model[name])
        if plan.counts_forwards(name):  # which averaging has made a float
            change[name] = np.asarray(change[name].clip(0))
        if matches(name, plan.variances):
            variances.append(name)
            change[name] = kept_positive(change[name], model[name]) if model else change[name]
    if not (variances and plan.privacy):
        return []
    return [
        f"noise spoils running statistics such as {variances[0]!r}: GroupNorm and LayerNorm keep "
        "none, and suit differential privacy better than batch norm"
    ]


def held_step(plan: Plan, name: str, old: Array, new: Array, dtype: DTypeLike) -> Array:
    """Return a tensor after a strategy's own step. A value that it made invalid stays `old`.

    Sites hold the tensor in `dtype`. This uses nothing of the mean, so it undoes nobody's noise.
    """
    largest = np.finfo(dtype).max if np.dtype(dtype).kind == "f" else np.finfo(np.float64).max
    is_variance, is_counter = matches(name, plan.variances), plan.counts_forwards(name)
    if not (is_variance or is_counter) and peak(new) <= float(largest) and peak(old) < math.inf:
        return new  # with no array of its size made
    valid = (np.abs(new) <= largest) & np.isfinite(old)
    if is_variance:
        valid &= new > 0
    if is_counter:
        valid &= new >= old
    return new if valid.all() else np.asarray(np.where(valid, new, old), new.dtype)


def _cut_down(words: Words, longest: float, highest: float) -> None:
    def clipped(chunk: Words) -> Array:
        return np.asarray(np.clip(chunk, -highest, highest, dtype=np.float64))

    factor = min(1, longest / max(_length(map(clipped, chunks_of(words))), 1))
    for chunk in chunks_of(words):
        chunk[:] = clipped(chunk) * factor


def _length(chunks: Iterable[Array]) -> float:
    floats = (chunk.astype(np.float32) for chunk in chunks)
    return math.sqrt(math.fsum(float(np.einsum("i,i", chunk, chunk)) for chunk in floats))
