"""From sketches to a ruling: the caps that keep the sum from wrapping, then the plan's rule."""

import statistics
from collections.abc import Mapping

import numpy as np

from secagg.filters.observation import Observation, Ruling
from secagg.filters.rules import RULES, typical
from secagg.protocol.terms import Terms
from secagg.tensors import sketch
from secagg.tensors.change import bound

# All sites share one scale, so a bound this far above the median would cost the others 8 bits.
ANNOUNCEMENT_CAP = 256
_SMALL_COUNT = 4096


def outsized(terms: Terms) -> dict[str, str]:
    """Sites whose announced magnitudes would coarsen everyone's scale, with the reason."""
    bounds = {site: bound(said.length) for site, said in terms.announcements.items()}
    median = typical(np.array(list(bounds.values())))
    found = {
        site: f"announced an update about {value / median:.3g}× the median length"
        for site, value in bounds.items()
        if value > ANNOUNCEMENT_CAP * terms.allowances[site] * median
    }
    # No sketch covers integer tensors, and one huge step would put a counter out of range for good.
    for segment in terms.tensors[len(terms.layout.floats) :]:
        median = max(statistics.median(segment.bounds.values()), _SMALL_COUNT)
        for site, value in segment.bounds.items():
            if value > ANNOUNCEMENT_CAP * terms.allowances[site] * median:
                found.setdefault(
                    site, f"announced a change of {value:.3g} to {segment.slot.name!r}"
                )
    return found


def judge(
    terms: Terms, sketches: Mapping[str, sketch.Sketch], memory: Mapping[str, float]
) -> Ruling:
    too_long = {
        site: "its sketch is longer than the update that it announced"
        for site, values in sketches.items()
        if sketch.length(values) > terms.sketch_cap(site)
    }
    sites = terms.plan.ordered(sketches.keys() - too_long.keys())
    if not sites:
        return Ruling(too_long, memory)
    rows = np.array([sketches[site] / terms.factor(site) for site in sites])
    seen = Observation(
        sites=sites,
        weights=np.array([terms.weights[site] for site in sites]),
        allowances=np.array([terms.allowances[site] for site in sites]),
        gram=sketch.inner_products(rows),
        memory=memory,
    )
    ruling = RULES[terms.plan.filter.rule](seen)
    return Ruling({**too_long, **ruling.rejected}, ruling.memory)
