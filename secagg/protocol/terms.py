"""A round's terms: the weights and scales that every party computes from the announcements."""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from secagg.errors import VerificationError
from secagg.protocol import derivations, graph, privacy
from secagg.protocol.messages import MAX_METRIC_VALUES, Announcement, Train, Verdict
from secagg.protocol.plan import Plan
from secagg.protocol.wire import MAX_SITES, Record
from secagg.tensors import sixteen_bits
from secagg.tensors.change import bound
from secagg.tensors.fixed_point import fit_scale
from secagg.tensors.layout import Layout, Slot

SKETCH_CAP = 1.5  # times the site's announced bound on its length
WEIGHT_CAP = 3.0  # times the median, for a weight that the plan does not declare
CANARY_WORDS = 4  # zeros at the vector's end, which open as zeros only if the masks cancel

_SHARED_ROOM = 2.0**30 / SKETCH_CAP
_OWN_ROOM = 2.0**31 - MAX_SITES  # each site's rounding may add half a unit


class Announced(Record):
    """A verified announcement, with the digest of the bytes that its site signed."""

    announcement: Announcement
    digest: bytes


class RoundSetup(Record):
    """What was said up to the end of `train`. A round's terms follow from it and the plan."""

    train: Train
    train_digest: bytes
    announced: dict[str, Announced]
    key: bytes = b""  # under CKKS, the digest of the referee's statement of its public key


@dataclass(frozen=True)
class Segment:
    """A stretch of the vector with one scale."""

    slot: Slot
    bounds: Mapping[str, float]  # what each site announced: its values here are below this
    room: float
    rounding: float = 0.5  # the most that one site is off by, in units

    def total(self, weights: Mapping[str, float], sites: Collection[str]) -> float:
        return math.fsum(weights[site] * self.bounds[site] for site in sites)


def own_scale_slots(plan: Plan, layout: Layout) -> tuple[Slot, ...]:
    return layout.integers if plan.filtered else layout.slots


def require_fitting(plan: Plan, setup: RoundSetup, announcement: Announcement) -> None:
    """An announcement must answer this very request, and be about this model."""
    if announcement.request != setup.train_digest:
        raise VerificationError("it answers another train request (another model, or cohort)")
    if announcement.sender not in setup.train.cohort:
        raise VerificationError("its sender is not in the cohort")
    plan, layout = plan.for_round(setup.train.tally), setup.train.layout
    if len(announcement.magnitudes) != len(own_scale_slots(plan, layout)):
        raise VerificationError("it has the wrong number of magnitudes")
    planned = planned_sizes(plan, announcement.sender, layout)
    # A colluder's huge bound would coarsen the scale, until rounding undid the others' noise.
    if any(getattr(announcement, field) != value for field, value in planned.items()):
        raise VerificationError("its weight or sizes are not those that the plan's privacy fixes")
    if announcement.unpaired and not (scheme := plan.traits).pair_secrets:
        raise VerificationError(f"it lists missing pair secrets, which {scheme.title} does not use")
    if sum(metric.count for metric in announcement.metrics.values()) > MAX_METRIC_VALUES:
        raise VerificationError(f"it has more than {MAX_METRIC_VALUES} metric values")


def planned_sizes(plan: Plan, site: str, layout: Layout) -> dict[str, object]:
    """Return the fields of an announcement that privacy fixes, so they say nothing of the data."""
    if plan.privacy is None:
        return {}
    length, peaks = privacy.bounds(plan, plan.privacy, site, layout)
    return {
        "weight": privacy.weight_of(plan, site),
        "length": length,
        "magnitudes": tuple(peaks[len(peaks) - len(own_scale_slots(plan, layout)) :]),
        "metrics": {},
    }


def require_fair_reasons(terms: "Terms", verdict: Verdict) -> None:
    if not verdict.rejected.keys() <= set(terms.cohort) - set(verdict.accepted):
        raise VerificationError("its verdict rejects a site that it accepts, or that took no part")


class Terms:
    """How each site's update becomes integers in one round, and who masks with whom.

    Every party works these out for itself from the signed announcements. `context` is the hash of
    all that they rest on, and goes into each later statement and seed.
    """

    def __init__(self, plan: Plan, plan_digest: bytes, setup: RoundSetup) -> None:
        self.plan = plan.for_round(setup.train.tally)
        self.layout = setup.train.layout
        self.cohort = plan.ordered(setup.announced)
        self.announcements = {site: setup.announced[site].announcement for site in self.cohort}
        digests = {site: entry.digest for site, entry in setup.announced.items()}
        self.context = derivations.context(plan_digest, setup.train_digest, setup.key, digests)

    @cached_property
    def weights(self) -> dict[str, float]:
        claimed = {site: said.weight for site, said in self.announcements.items()}
        if not self.plan.filtered or self.plan.trust_weights or self.plan.privacy:
            return claimed
        cap = WEIGHT_CAP * statistics.median(claimed.values())
        return {site: min(claimed[site], self.plan.sites[site].weight or cap) for site in claimed}

    @cached_property
    def allowances(self) -> dict[str, float]:
        """A site with more data takes more steps, so a declared weight widens bounds on length."""
        median = statistics.median(self.weights.values())
        return {
            site: max(1.0, weight / median)
            if self.plan.trust_weights or self.plan.sites[site].weight
            else 1.0
            for site, weight in self.weights.items()
        }

    @cached_property
    def tensors(self) -> tuple[Segment, ...]:
        """With a filter all floating-point tensors share a scale, so sketches show true angles."""
        lengths = {site: bound(said.length) for site, said in self.announcements.items()}
        shared = self.layout.floats if self.plan.filtered else ()
        segments = [Segment(slot, lengths, _SHARED_ROOM) for slot in shared]
        for index, slot in enumerate(own_scale_slots(self.plan, self.layout)):
            bounds = {site: bound(a.magnitudes[index]) for site, a in self.announcements.items()}
            narrow = (
                slot.start < self.sixteen_bit_values
            )  # each site may then round up by a whole unit
            room = sixteen_bits.ROOM - len(self.cohort) if narrow else _OWN_ROOM
            segments.append(Segment(slot, bounds, room, 1.0 if narrow else 0.5))
        return tuple(segments)

    @property
    def sixteen_bit_values(self) -> int:
        """How many of the first values have 16 bits."""
        return self.layout.float_size if self.plan.bits == 16 else 0

    @cached_property
    def metrics(self) -> tuple[Segment, ...]:
        """Only a metric that every site reports is summed: over fewer, it could expose one."""
        reports = {site: said.metrics for site, said in self.announcements.items()}
        segments: list[Segment] = []
        for name, first in sorted(reports[self.cohort[0]].items()):
            if all(name in each and each[name].size == first.size for each in reports.values()):
                start = segments[-1].slot.stop if segments else self.layout.size
                slot = Slot(name, () if first.size is None else (first.size,), "float64", start)
                bounds = {site: bound(each[name].magnitude) for site, each in reports.items()}
                segments.append(Segment(slot, bounds, _OWN_ROOM))
        return tuple(segments)

    @property
    def size(self) -> int:
        """The number of words in a site's vector."""
        values = self.metrics[-1].slot.stop if self.metrics else self.layout.size
        return values - self.sixteen_bit_values // 2 + CANARY_WORDS

    def scale(self, segment: Segment) -> float:
        return fit_scale(segment.total(self.weights, self.cohort), segment.room)

    def factor(self, site: str) -> float:
        """What the site multiplied its floating-point change by, under a filter."""
        return self.weights[site] * (self.scale(self.tensors[0]) if self.layout.floats else 1.0)

    def sketch_cap(self, site: str) -> float:
        announced = self.factor(site) * bound(self.announcements[site].length)
        rounding = min(announced, math.sqrt(self.layout.float_size) / 2)
        return SKETCH_CAP * (announced + rounding)

    @cached_property
    def ring(self) -> Mapping[str, Collection[str]] | None:
        """Each site's neighbours in a large cohort. In a small one, every two sites are."""
        places = graph.reach(len(self.cohort), self.plan.colluders)
        if places and self.plan.traits.pair_secrets:
            return graph.harary(self.context, self.cohort, places)
        return None

    def neighbours(self, site: str) -> tuple[str, ...]:
        """Return the sites with which this one shares a mask."""
        said = self.announcements
        near = sorted(self.ring[site], key=self._places.__getitem__) if self.ring else self.cohort
        own = {site, *said[site].unpaired}
        return tuple(
            other for other in near if other not in own and site not in said[other].unpaired
        )

    @cached_property
    def _places(self) -> dict[str, int]:
        return {site: place for place, site in enumerate(self.cohort)}

    def seeds_of(self, site: str) -> tuple[str, ...]:
        """Return the names of a site's seeds: its own for the self seed, then its neighbours'."""
        return (site, *self.neighbours(site))

    def releasable(self, site: str, accepted: Collection[str]) -> tuple[str, ...]:
        """The self seeds in the accepted set, and the pair seeds with exactly one end in it."""
        if site not in accepted:
            return ()
        return (site, *(other for other in self.neighbours(site) if other not in accepted))
