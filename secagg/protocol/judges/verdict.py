"""From sketches to a verdict: the caps that keep the sum from wrapping, then the plan's rule."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from secagg.errors import printable
from secagg.filters.catalogue import load_rule
from secagg.filters.observation import (
    Floats,
    Observation,
    Ruling,
    TensorSizes,
    cosines_to_others,
    typical,
)
from secagg.filters.statistics import odd_statistics
from secagg.protocol import derivations
from secagg.protocol.admission import prune
from secagg.protocol.average import is_imprecise
from secagg.protocol.messages import Verdict
from secagg.protocol.terms import Terms
from secagg.protocol.wire import Scope
from secagg.tensors import sketch
from secagg.tensors.layout import OF_RECORD, record_of
from secagg.tensors.running_statistics import COUNTERS, matches

# All sites share one scale, so a bound this far above the median would cost the others 8 bits.
ANNOUNCEMENT_CAP = 256
BENCHED = "left out, to find the site that spoiled a round"
SCORES = ("length", "trend_cosine", "nearest_cosine")
Scores = dict[str, dict[str, float]]  # by site
_SMALL_COUNT, _FEW_STEPS = 4096, 64
_LONGEST = {"float32": 2.0**120, "float64": 2.0**390}  # so that the mean and the trend stay finite


def outsized(terms: Terms) -> dict[str, str]:
    """Sites whose announced magnitudes would coarsen everyone's scale, with the reason."""
    found = {}
    longest = _LONGEST[
        "float32" if any(s.kind == "float32" for s in terms.layout.floats) else "float64"
    ]
    for group in reversed(range(len(terms.layout.groups))):
        what = "an update" if group < len(terms.layout.records) else "statistics"
        bounds = terms.lengths(group)
        median = typical(np.array(list(bounds.values())))
        for site, value in bounds.items():
            if value > longest:
                found[site] = f"announced {what} too long for the model's type"
            elif value > ANNOUNCEMENT_CAP * terms.allowances[site] * median:
                found[site] = f"announced {what} about {value / median:.3g}× the median length"
    # No sketch covers integer tensors, and one huge step would put a counter out of range for good.
    for segment in terms.tensors[len(terms.layout.floats) :]:
        is_counter = terms.plan.grouped and matches(segment.slot.name, [COUNTERS])
        small = _FEW_STEPS if is_counter else _SMALL_COUNT
        median = max(statistics.median(segment.bounds.values()), small)
        for site, value in segment.bounds.items():
            if value > ANNOUNCEMENT_CAP * terms.allowances[site] * median:
                found.setdefault(
                    site, f"announced a change of {value:.3g} to {segment.slot.name!r}"
                )
    return found


class Measurements(ABC):
    """What a judge knows of some sites' sketches. A verdict needs only their inner products."""

    def __init__(self, terms: Terms, sites: Collection[str]) -> None:
        self.terms = terms
        self.sites = terms.plan.ordered(set(sites))

    @abstractmethod
    def length(self, site: str, group: int) -> float:
        """Return the length of a site's sketch of a group, as it was encoded."""

    @abstractmethod
    def gram(self, sites: Sequence[str], group: int) -> Floats:
        """Return the inner products of those sites' unweighted changes and, last, of the trend."""

    def sum_digest(self, sites: Sequence[str]) -> bytes | None:
        """Return the hash of the sum of those sites' sketches, if the judge knows that sum."""
        return None

    def is_too_long(self, site: str) -> bool:
        groups = range(len(self.terms.layout.groups))
        return any(self.length(site, g) > self.terms.longest_sketch(site, g) for g in groups)


class Sketches(Measurements):
    """The sketches themselves. Only the parameters have a trend."""

    def __init__(
        self, terms: Terms, sketches: Mapping[str, sketch.Sketch], trend: Sequence[float]
    ) -> None:
        super().__init__(terms, sketches)
        self._sketches, self._trend = sketches, np.array([*trend, *[0.0] * sketch.SIZE])

    def length(self, site: str, group: int) -> float:
        return sketch.length(sketch.of_group(self._sketches[site], group))

    def gram(self, sites: Sequence[str], group: int) -> Floats:
        factor = self.terms.factor
        rows = [sketch.of_group(self._sketches[s], group) / factor(s, group) for s in sites]
        return sketch.inner_products(np.array([*rows, sketch.of_group(self._trend, group)]))

    def sum_digest(self, sites: Sequence[str]) -> bytes:
        summed = np.sum([self._sketches[site] for site in sites], axis=0)
        return derivations.sketch_sum(self.terms.context, sketch.to_bytes(summed))


@dataclass(frozen=True)
class Submission:
    """What is put before the judge."""

    uploads: dict[str, bytes]
    candidates: Collection[str]
    measured: Measurements
    faulty: Mapping[str, str] = field(default_factory=dict)  # set aside already, with the reason
    benched: Sequence[str] = ()  # to leave out too, as far as enough sites remain


@dataclass(frozen=True)
class Decision:
    """A verdict, whether its sum may be opened, and what the rule saw and will remember."""

    verdict: Verdict
    can_open: bool
    memory: dict[str, float]
    scores: Scores


def decide(
    terms: Terms, scope: Scope, signer: str, given: Submission, memory: Mapping[str, float]
) -> Decision:
    """Return the verdict, which is the same whoever judges. A sum left shut leaves no memory."""
    plan = terms.plan
    sketched = [site for site in given.measured.sites if site not in given.faulty]
    too_long = {
        site: "its sketch is longer than the update that it announced"
        for site in sketched
        if given.measured.is_too_long(site)
    }
    judged = tuple(site for site in sketched if site not in too_long)
    # Among fewer sites, the figures in a reason would be about one of them alone.
    enough = len(judged) >= plan.min_sites
    seen, ruling = _ruling(terms, judged, given, memory) if enough else (None, Ruling({}, memory))
    if seen and len(terms.layout.groups) > (last := len(terms.layout.records)):
        odd = odd_statistics(_observation(terms, judged, given, {}, group=last))
        # These come worst first, and never take the rejections to half of the sites.
        room = max(0, (len(judged) - 1) // 2 - len(ruling.rejected))
        more = {s: printable(odd[s]) for s in [s for s in odd if s not in ruling.rejected][:room]}
        ruling = Ruling({**ruling.rejected, **more}, ruling.memory)
    # The caps hold even for a rule that is only being watched, since the check rests on them.
    rejected = {**given.faulty, **too_long, **(ruling.rejected if plan.filter.enforce else {})}
    rejected |= _left_out(terms, set(given.candidates) - rejected.keys(), given.benched)
    accepted = plan.ordered(set(given.candidates) - rejected.keys())
    can_open = len(accepted) >= plan.min_sites and not is_imprecise(terms, accepted)
    total = given.measured.sum_digest(accepted) if can_open and plan.filtered else None
    verdict = Verdict.said(
        scope,
        signer,
        context=terms.context,
        uploads=given.uploads,
        accepted=accepted,
        rejected=rejected,
        flagged={**too_long, **ruling.rejected},
        sketch_sum=total,
    )
    return Decision(
        verdict,
        can_open,
        dict(ruling.memory if can_open else memory),
        _scores(seen) if seen else {},
    )


def _left_out(terms: Terms, sound: set[str], benched: Sequence[str]) -> dict[str, str]:
    """Return the sites that sit out, and those whose limits the rest would not meet."""
    fewest = terms.plan.min_sites
    benched = [site for site in benched if site in sound][: max(len(sound) - fewest, 0)]
    strict: dict[str, str] = {}
    while benched:
        strict = prune(terms, sound - set(benched))
        if len(sound) - len(benched) - len(strict) >= fewest:
            return dict.fromkeys(benched, BENCHED) | strict
        benched = benched[: len(benched) // 2]
    # Or a site could keep all others in the sum by its limits, and spoil every round.
    strict = strict if len(sound) - len(strict) >= fewest else {}
    return strict | prune(terms, sound - strict.keys())


def _ruling(
    terms: Terms, sites: tuple[str, ...], given: Submission, memory: Mapping[str, float]
) -> tuple[Observation, Ruling]:
    """Return what the rule saw of the first record, and its ruling on all of them.

    It judges each record alone, or a long one would hide poison in a short one.
    """
    rule, records = (
        load_rule(terms.plan.filter.rule, terms.plan.filter.options),
        terms.layout.records,
    )
    if len(records) == 1:
        return (seen := _observation(terms, sites, given, memory)), rule(seen)
    observations, rejected, remembered = [], dict[str, str](), dict[str, float]()
    for group, record in enumerate(record_of(each.slots[0].name) for each in records):
        prefix = record + OF_RECORD
        own = {k.removeprefix(prefix): v for k, v in memory.items() if k.startswith(prefix)}
        observations.append(_observation(terms, sites, given, own, group))
        ruling = rule(observations[-1])
        for site, why in ruling.rejected.items():
            rejected.setdefault(site, printable(f"in {record!r}: {why}"))
        remembered |= {prefix + key: value for key, value in ruling.memory.items()}
    return observations[0], Ruling(rejected, remembered)


def _scores(seen: Observation) -> Scores:
    nearest = cosines_to_others(seen).max(axis=1, initial=-1)
    columns = np.nan_to_num([seen.lengths / typical(seen.lengths), seen.trend_cosines, nearest])
    return {
        site: dict(zip(SCORES, values, strict=True))
        for site, values in zip(seen.sites, columns.T.round(4).tolist(), strict=True)
    }


def _observation(
    terms: Terms,
    sites: tuple[str, ...],
    given: Submission,
    memory: Mapping[str, float],
    group: int = 0,
) -> Observation:
    """Return what is seen of one group."""
    slots, sizes = terms.layout.groups[group].slots, None
    if terms.plan.grouped:
        first = sum(len(each.slots) for each in terms.layout.groups[:group])
        own = np.array([terms.sizes(site)[first : first + len(slots)] for site in sites])
        counts = np.array([slot.size for slot in slots])
        sizes = TensorSizes(tuple(slot.name for slot in slots), counts, own[..., 0], own[..., 1])
    return Observation(
        sites=sites,
        weights=np.array([terms.weights[site] for site in sites]),
        allowances=np.array([terms.allowances[site] for site in sites]),
        gram=given.measured.gram(sites, group),
        dimension=terms.layout.groups[group].size,
        memory=dict(memory),
        tensors=sizes,
    )
