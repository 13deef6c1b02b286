"""A round's terms: the weights and scales that every party computes from the announcements."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from secagg.crypto.masks import Words
from secagg.errors import VerificationError
from secagg.protocol import derivations, graph, privacy
from secagg.protocol.messages import (
    COUNT,
    MAX_METRIC_VALUES,
    Announcement,
    Proposal,
    Train,
    Verdict,
)
from secagg.protocol.plan import Plan
from secagg.protocol.scales import FEWEST_STEPS, LENGTH_PRECISION, Range, Segment
from secagg.protocol.wire import MAX_SITES, Record
from secagg.tensors import sixteen_bits, sketch
from secagg.tensors.change import bound, unpack_sizes
from secagg.tensors.layout import Array, Group, Layout, Slot
from secagg.tensors.running_statistics import RunningStatistics
from secagg.tensors.sketch import Sketch

SKETCH_CAP = 1.5  # times the site's announced bound on its length
WEIGHT_CAP = 3.0  # times the median, for a weight that the plan does not declare
CANARY_WORDS = 4  # zeros at the vector's end, which open as zeros only if the masks cancel

_SHARED_ROOM = 2.0**30 / SKETCH_CAP
_OWN_ROOM = 2.0**31 - MAX_SITES  # each site's rounding may add half a unit
_SPARE_BITS, _SHARED_SPARE_BITS = 6, 2
_NO_PROPOSAL = Proposal(scales=(), metrics={}, weights={})
_statistics = lru_cache(maxsize=2)(RunningStatistics)  # every announcement is checked against it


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
    early: bool = False  # whether the uploads that count are those that came with `train`


def statistics_of(plan: Plan, train: Train) -> RunningStatistics:
    """Return how the model's statistics are summed in this round, and so the vector's layout."""
    if not plan.for_round(train.tally).grouped:
        return _statistics(train.tensors, (), ())
    return _statistics(train.tensors, plan.variances, plan.statistics, by_record=True)


def own_scale_slots(plan: Plan, layout: Layout) -> tuple[Slot, ...]:
    return layout.integers if plan.filtered else layout.slots


def require_fitting(plan: Plan, setup: RoundSetup, announcement: Announcement) -> None:
    """An announcement must answer this very request, and be about this model."""
    if announcement.request != setup.train_digest:
        raise VerificationError("it answers another train request (another model, or cohort)")
    if announcement.sender not in setup.train.cohort:
        raise VerificationError("its sender is not in the cohort")
    if announcement.waits and setup.train.proposal is None:  # the first release cannot read it
        raise VerificationError("it declines a proposal that was not made")
    plan, layout = plan.for_round(setup.train.tally), statistics_of(plan, setup.train).layout
    said = len(announcement.magnitudes), len(announcement.lengths), len(announcement.sizes)
    if said != (
        len(own_scale_slots(plan, layout)),
        len(layout.groups),
        4 * len(layout.floats) * plan.grouped,
    ):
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
    all that they rest on, and goes into each statement after the upload. Uploads and their seeds
    go by `upload_context`. That is the same, unless the uploads came early, before there were any
    announcements: then the terms are the proposed ones, and `early` says if they may be.
    """

    def __init__(self, plan: Plan, plan_digest: bytes, setup: RoundSetup) -> None:
        self.plan = plan.for_round(setup.train.tally)
        self.statistics = statistics_of(plan, setup.train)
        self._is_tally = setup.train.tally
        self.layout = self.statistics.layout
        self.cohort = plan.ordered(setup.announced)
        self.announcements = {site: setup.announced[site].announcement for site in self.cohort}
        self.proposal, self.is_early = setup.train.proposal or _NO_PROPOSAL, setup.early
        # A site may have uploaded under both contexts, so the quorums of the two must overlap.
        self.voters = plan.ordered(set(setup.train.cohort)) if setup.train.invites else self.cohort
        digests = {site: entry.digest for site, entry in setup.announced.items()}
        self.context = derivations.context(plan_digest, setup.train_digest, setup.key, digests)
        self.upload_context = self.context
        if self.is_early:
            self.upload_context = derivations.early_context(plan_digest, setup.train_digest)
            self.context = derivations.settled_context(self.context)

    @property
    def quorum(self) -> int:
        return self.plan.quorum(len(self.voters))

    @cached_property
    def weights(self) -> dict[str, float]:
        if self.is_early:
            return {site: self.proposal.weights[site] for site in self.cohort}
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
    def ranges(self) -> tuple[Range, ...]:
        """One for each of the round's scales: the groups', single tensors' and the metrics'."""
        return (*self._shared, *self._single, *self.metrics)

    @cached_property
    def tensors(self) -> tuple[Segment, ...]:
        groups = enumerate(zip(self._shared, self.layout.groups, strict=False))
        shared = [
            Segment(**vars(own), slot=slot, place=place)
            for place, (own, group) in groups
            for slot in group.slots
        ]
        return (*shared, *self._single)

    @cached_property
    def _shared(self) -> list[Range]:
        """With a filter the tensors of a group share a scale, so its sketches show true angles."""
        return [
            Range(
                bounds=self.lengths(group),
                room=_SHARED_ROOM,
                spare_bits=min(self._spare_bits, _SHARED_SPARE_BITS),
                precision=len(self.cohort) * LENGTH_PRECISION,
                # A bound is on a whole length, which is spread over the values.
                fewest_steps=FEWEST_STEPS[32] * math.sqrt(self.layout.float_size),
            )
            for group in range(len(self.layout.groups) if self.plan.filtered else 0)
        ]

    @cached_property
    def _single(self) -> list[Segment]:
        segments, said = [], self.announcements
        for index, slot in enumerate(own_scale_slots(self.plan, self.layout)):
            bounds = {site: bound(said[site].magnitudes[index]) for site in said}
            segment = self._segment(slot, bounds, len(self._shared) + index)
            if slot.start < self.sixteen_bit_values:  # each site may round up by a whole unit
                room, steps = sixteen_bits.ROOM - len(self.cohort), FEWEST_STEPS[16]
                segment = replace(segment, room=room, rounding=1, spare_bits=0, fewest_steps=steps)
            segments.append(segment)
        return segments

    def _segment(self, slot: Slot, bounds: dict[str, float], place: int) -> Segment:
        spare = self._spare_bits
        return Segment(slot=slot, place=place, bounds=bounds, room=_OWN_ROOM, spare_bits=spare)

    @property
    def _spare_bits(self) -> int:
        """Under privacy the plan fixes the scales, since coarse rounding could undo the noise."""
        return 0 if self.plan.privacy else _SPARE_BITS

    @property
    def sixteen_bit_values(self) -> int:
        """How many of the first values have 16 bits."""
        return self.layout.float_size if self.plan.bits == 16 else 0

    @cached_property
    def metric_sizes(self) -> dict[str, int | None]:
        """Only a metric that every site reports is summed: over fewer, it could expose one."""
        if self.is_early:
            return self.proposal.metrics
        first, *others = (said.metrics for said in self.announcements.values())
        return {
            name: metric.size
            for name, metric in first.items()
            if all(name in each and each[name].size == metric.size for each in others)
        }

    @cached_property
    def metrics(self) -> tuple[Segment, ...]:
        segments: list[Segment] = []
        said, first = self.announcements, len(self._shared) + len(self._single)
        for place, (name, size) in enumerate(sorted(self.metric_sizes.items()), first):
            start = segments[-1].slot.stop if segments else self.layout.size
            slot = Slot(name, () if size is None else (size,), "float64", start)
            bounds = {site: bound(said[site].metrics[name].magnitude) for site in said}
            segment = self._segment(slot, bounds, place)
            segments.append(replace(segment, is_count=name.startswith(COUNT)))
        return tuple(segments)

    @property
    def size(self) -> int:
        """The number of words in a site's vector."""
        values = self.metrics[-1].slot.stop if self.metrics else self.layout.size
        return values - self.sixteen_bit_values // 2 + CANARY_WORDS

    @property
    def relayed_words(self) -> int:
        """How many of a vector's first words a relay may add up: those that the sketches cover.

        With no filter they are the same words. A tally has no check in any plan, and goes direct.
        """
        if not self.plan.relays or self._is_tally:
            return 0
        return self.layout.float_size - self.sixteen_bit_values // 2

    def scale(self, segment: Segment) -> float:
        return self._scales[segment.place]

    @cached_property
    def _scales(self) -> list[float]:
        """The proposed ones if they suit, however the uploads came, so the mean is the same."""
        if self.is_early or self.proposal_suits:
            return self.proposal.factors
        return [each.finest(self.weights) for each in self.ranges]

    @cached_property
    def proposal_suits(self) -> bool:
        scales = self.proposal.factors
        if (self.proposal.metrics, len(scales)) != (self.metric_sizes, len(self.ranges)):
            return False
        pairs = zip(self.ranges, scales, strict=True)
        return all(each.suits(self.weights, scale) for each, scale in pairs)

    def lengths(self, group: int) -> dict[str, float]:
        """Return the bound that each site announced on the length of its change to a group."""
        return {site: bound(said.lengths[group]) for site, said in self.announcements.items()}

    def sizes(self, site: str) -> Array:
        """Return a row for each floating-point tensor: the site's bounds on its length and peak."""
        return unpack_sizes(self.announcements[site].sizes).reshape(-1, 2)

    def factor(self, site: str, group: int = 0) -> float:
        """Return what the site multiplied its change to a group by, under a filter."""
        return self.weights[site] * self._scales[group]

    @property
    def sketch_bytes(self) -> int:
        return sketch.BYTES * len(self.layout.groups)

    def sketch_groups(self, seed: bytes, chunks_of: Callable[[Group], Iterable[Words]]) -> Sketch:
        """Return the sketches of a vector's groups, one after the other."""
        groups = enumerate(self.layout.groups)
        return np.concatenate([sketch.sketch(seed, chunks_of(each), n) for n, each in groups])

    def sketch_of(self, seed: bytes, words: Words) -> Sketch:
        return self.sketch_groups(seed, lambda group: sketch.chunks_of(words[group.span]))

    def longest_sketch(self, site: str, group: int) -> float:
        """Return how long a site's sketch of a group may be, by its announcement."""
        announced = self.factor(site, group) * bound(self.announcements[site].lengths[group])
        rounding = min(announced, math.sqrt(self.layout.groups[group].size) / 2)
        return SKETCH_CAP * (announced + rounding)

    @cached_property
    def ring(self) -> Mapping[str, Collection[str]] | None:
        """Each site's neighbours in a large cohort. In a small one, every two sites are."""
        places = graph.reach(len(self._places), self.plan.colluders)
        if places and self.plan.traits.pair_secrets:
            return graph.harary(self.upload_context, list(self._places), places)
        return None

    def neighbours(self, site: str) -> tuple[str, ...]:
        """Return the sites with which this one shares a mask."""
        said = self.announcements
        near = sorted(self.ring[site], key=self._places.__getitem__) if self.ring else self._places
        if self.is_early:
            return tuple(other for other in near if other != site)
        own = {site, *said[site].unpaired}
        return tuple(
            other for other in near if other not in own and site not in said[other].unpaired
        )

    @cached_property
    def _places(self) -> dict[str, int]:
        """The sites that mask with each other. Early, none knows who else will answer."""
        return {site: at for at, site in enumerate(self.voters if self.is_early else self.cohort)}

    def seeds_of(self, site: str) -> tuple[str, ...]:
        """Return the names of a site's seeds: its own for the self seed, then its neighbours'."""
        return (site, *self.neighbours(site))

    def releasable(self, site: str, accepted: Collection[str]) -> tuple[str, ...]:
        """The self seeds in the accepted set, and the pair seeds with exactly one end in it."""
        if site not in accepted:
            return ()
        return (site, *(other for other in self.neighbours(site) if other not in accepted))
