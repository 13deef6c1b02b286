"""From sketches to a verdict: the caps that keep the sum from wrapping, then the plan's rule."""

import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from secagg.filters.observation import Observation, Ruling
from secagg.filters.rules import RULES, typical
from secagg.protocol.admission import prune
from secagg.protocol.average import is_imprecise
from secagg.protocol.messages import Verdict
from secagg.protocol.terms import Terms
from secagg.protocol.wire import Scope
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


@dataclass(frozen=True)
class Decision:
    accepted: tuple[str, ...]
    rejected: dict[str, str]
    can_open: bool
    sketch_sum: bytes | None
    memory: dict[str, float]

    def verdict(
        self,
        scope: Scope,
        judge: str,
        terms: Terms,
        uploads: dict[str, bytes],
        faulty: Mapping[str, str],
    ) -> Verdict:
        return Verdict.said(
            scope,
            judge,
            context=terms.context,
            uploads=uploads,
            accepted=self.accepted,
            rejected={**faulty, **self.rejected},
            sketch_sum=self.sketch_sum,
        )


def decide(
    terms: Terms,
    candidates: Collection[str],
    sketches: Mapping[str, sketch.Sketch],
    memory: Mapping[str, float],
) -> Decision:
    """The same for the coordinator and the referee. A set that stays shut leaves no trace."""
    ruling = _rule(terms, sketches, memory) if terms.plan.filtered else Ruling({}, memory)
    rejected = dict(ruling.rejected)
    rejected |= prune(terms, set(candidates) - rejected.keys())
    accepted = terms.plan.ordered(set(candidates) - rejected.keys())
    if len(accepted) < terms.plan.min_sites or is_imprecise(terms, accepted):
        return Decision(accepted, rejected, False, None, dict(memory))
    total = (
        sketch.to_bytes(np.sum([sketches[site] for site in accepted], axis=0)) if sketches else None
    )
    return Decision(accepted, rejected, True, total, dict(ruling.memory))


def _rule(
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
