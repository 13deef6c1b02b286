"""A site's contribution to a round: announced, kept until it is hidden, and then erased."""

import itertools
import math
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from secagg.crypto.hashing import DIGEST_BYTES, SEED_BYTES, Bytes
from secagg.crypto.masks import Words
from secagg.crypto.sealing import Gmac
from secagg.errors import Declined, PeerError, SecAggError, SiteFault, UpdateError
from secagg.protocol import privacy
from secagg.protocol.messages import (
    COUNT,
    MAX_METRIC_NAME,
    MAX_METRIC_VALUES,
    MAX_METRICS,
    Announcement,
    Metric,
    Train,
)
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, MAX_WEIGHT, MIN_WEIGHT
from secagg.protocol.store import Store, put_unflushed
from secagg.protocol.terms import CANARY_WORDS, Terms, own_scale_slots, planned_sizes, statistics_of
from secagg.protocol.wire import Record, stored
from secagg.tensors import sixteen_bits
from secagg.tensors.blur import Blurred
from secagg.tensors.change import in_range, magnitude, pack_sizes, peak, stream_change
from secagg.tensors.fixed_point import encode
from secagg.tensors.layout import Array, Group, Layout, Tensors, specs_of
from secagg.tensors.noise import clipped_and_noised
from secagg.tensors.pages import let_go
from secagg.tensors.parallel import suits_training

KEY = "update"
CHANGE = f"{KEY}/change"
UPLOAD = f"{KEY}/upload"  # if it cannot be made again
EXTRAS = f"{KEY}/extras"

Tagged = tuple[bytes, bytes]  # a key, and its tag on a change and its extras


@dataclass(frozen=True)
class Update:
    """What training gave. With no `model` to subtract, `tensors` is the change itself."""

    tensors: Tensors = field(repr=False)
    model: Tensors | None = field(repr=False)
    weight: float
    metrics: Mapping[str, float | Sequence[float]] = field(default_factory=dict, repr=False)
    current: Tensors | None = field(default=None, repr=False)  # what a bare change is a change to


@dataclass(frozen=True)
class Assignment:
    """What an engine hands a site with a `train` request."""

    digest: bytes  # of the model received, and of all that came with it
    train: Callable[[], Update]
    settings: bytes = bytes(DIGEST_BYTES)  # of whatever else the server gave it for the whole run
    tally: bool = False  # whether `train` gives statistics or scores, and not an update
    model: bytes = b""  # the digest of the model alone, if one was sent
    reproducible: bool = True  # as an experiment must be, which rules out secret randomness


class Extras(Record):
    """What a site keeps beside its change."""

    metrics: dict[str, tuple[float, ...]]
    # Whoever knew one site's dither could tell where the sum's rounding is that site's alone.
    # At any width it also blinds the update's tag, which outlasts both.
    dither: bytes


def announce(
    party: Party,
    store: Store,
    train: Train,
    request: bytes,
    assignment: Assignment,
    unpaired: Sequence[str],
) -> tuple[Announcement, Tagged]:
    plan = party.plan
    if plan.privacy and train.tally:
        raise Declined("under differential privacy it gives no tally, which has no noise")
    statistics = statistics_of(plan, train)
    layout, size = statistics.layout, _change_bytes(statistics.layout)
    with store.expecting(CHANGE, size) if suits_training(layout.size) else nullcontext():
        update = assignment.train()
    if plan.privacy:
        update = replace(update, weight=1.0, metrics={})
    if not MIN_WEIGHT <= update.weight <= MAX_WEIGHT:
        raise UpdateError("its weight is not a positive number up to 2^64")
    current = update.model or update.current
    if current is not None:
        _require_layout_of(current, statistics.model_layout)
    statistics.model_layout.require_match(update.tensors)
    # Rounded to float32, a site's counts would leave fractions by which to find them in the sum.
    if plan.opens_histograms and set(specs_of(update.tensors)) != set(train.tensors):
        raise PeerError(COORDINATOR, "asked for sums in another type than that of the plan's model")
    if party.plan.filtered:
        _require_floats_sketched(update.tensors, statistics.model_layout)
    if plan.privacy:
        spread = privacy.deviation(plan, plan.privacy, party.name)
        noised = clipped_and_noised(
            layout, update.tensors, update.model, plan.privacy.clip, spread, current
        )
        update = Update(noised, None, update.weight)
    elif not train.tally:  # in which all weights are equal
        floats = (slot.name for slot in statistics.model_layout.floats)
        secret = None if assignment.reproducible else secrets.token_bytes(SEED_BYTES)
        blurred = Blurred(update.tensors, update.model, floats, party.name, secret)
        update = replace(update, tensors=blurred) if blurred.coarse else update
    metrics = _finite_metrics(update)
    relative = statistics.relative(update.tensors, update.model, current)
    gmac = Gmac(key := secrets.token_bytes(SEED_BYTES))
    with store.writer(CHANGE, size, durable=False) as keep:

        def write(piece: Bytes) -> None:
            gmac.update(piece)
            keep(piece)

        stream = partial(stream_change, write=write, squared=plan.filtered)
        extents = {
            slot: stream(slot, relative, None)
            if slot.name in relative
            else stream(slot, update.tensors, update.model, current=current)
            for slot in layout.slots
        }
    for values in (current or {}).values():  # before the stored change is mapped in their place
        let_go(values)
    flat = {name: tuple(values.reshape(-1).tolist()) for name, values in metrics.items()}
    packed = Extras(metrics=flat, dither=secrets.token_bytes(SEED_BYTES)).pack()
    put_unflushed(store, EXTRAS, packed)
    length, *more = (
        magnitude(math.sqrt(sum(extents[slot].squares for slot in group.slots)))
        for group in layout.groups
    )
    sizes = [(math.sqrt(extents[slot].squares), extents[slot].peak) for slot in layout.floats]
    said = Announcement.said(
        train.scope,
        party.name,
        request=request,
        settings=assignment.settings,
        weight=float(update.weight),
        length=length,
        magnitudes=tuple(magnitude(extents[s].peak) for s in own_scale_slots(plan, layout)),
        metrics={
            name: Metric(
                size=len(values) if values.ndim else None, magnitude=magnitude(peak(values))
            )
            for name, values in metrics.items()
        },
        limits=party.policy.limits,
        unpaired=tuple(unpaired),
        records=tuple(more[: len(layout.records) - 1]),
        statistics=more[-1] if len(layout.groups) > len(layout.records) else None,
        sizes=pack_sizes(np.array(sizes)) if plan.grouped else b"",
        # An early upload would count as a repeat's first, even in a round that too few answer.
        waits=True if train.proposal and party.policy.max_repeats is not None else None,
    )
    return said.replace(**planned_sizes(plan, party.name, layout)), (key, gmac.update(packed).tag())


def read_change(store: Store, tagged: Tagged | None) -> Bytes:
    """Return the stored change, if it is the one whose tag was flushed with the announcement.

    Neither it nor its extras were flushed, so a power cut may have torn them, or left those of an
    earlier training. The first release flushed both, and kept no tag.
    """
    with suppress(SecAggError):
        change = stored(store, CHANGE)
        if tagged is None:
            return change
        key, tag = tagged
        if Gmac(key).update(change).update(stored(store, EXTRAS)).tag() == tag:
            return change
    raise SiteFault("its stored update is damaged")


def encoded(
    store: Store, change: Bytes, terms: Terms, site: str, group: Group | None = None
) -> Iterator[Words]:
    """The site's weighted change in fixed point, in chunks: all of it, or one group."""
    layout = terms.layout
    if len(change) != _change_bytes(layout):
        raise SiteFault("its stored update is damaged")
    pieces: list[Array] = []
    offset = 0
    for slot in layout.slots:
        pieces.append(np.frombuffer(change, slot.dtype, slot.size, offset))
        offset += pieces[-1].nbytes
    if group:  # for its sketch, and so never at 16 bits
        factor = terms.factor(site, layout.groups.index(group))
        own = dict(zip(layout.slots, pieces, strict=True))
        return encode((own[slot], factor) for slot in group.slots)
    extras = Extras.load(store, EXTRAS)
    pieces += [np.array(extras.metrics[segment.slot.name]) for segment in terms.metrics]
    scaled = [*_with_factors(terms, site, pieces), (np.zeros(CANARY_WORDS), 1.0)]
    if not terms.sixteen_bit_values:
        return encode(scaled)
    floats = len(layout.floats)
    return itertools.chain(
        sixteen_bits.packed(scaled[:floats], extras.dither), encode(scaled[floats:])
    )


def counts(store: Store) -> bytes:
    """Return the counts among its metrics, in the form in which a tally of them is stored."""
    metrics = Extras.load(store, EXTRAS).metrics
    return b"".join(np.array(metrics[name]).tobytes() for name in metrics if name.startswith(COUNT))


def erase_plain(store: Store) -> None:
    store.erase(CHANGE)
    store.erase(EXTRAS)


def _with_factors(terms: Terms, site: str, pieces: list[Array]) -> list[tuple[Array, float]]:
    segments = (*terms.tensors, *terms.metrics)
    factors = [each.weight(terms.weights, site) * terms.scale(each) for each in segments]
    return list(zip(pieces, factors, strict=True))


def _change_bytes(layout: Layout) -> int:
    return sum(slot.size * slot.dtype.itemsize for slot in layout.slots)


def _require_layout_of(model: Tensors, layout: Layout) -> None:
    try:
        layout.require_match(model)
    except UpdateError:
        raise PeerError(COORDINATOR, "described a model other than the one that it sent") from None


def _require_floats_sketched(tensors: Tensors, layout: Layout) -> None:
    # A sketch of one small tensor gives that tensor away, so the coordinator must not narrow the
    # sketch by calling the others integers. A few may be counters that averaging made fractional.
    floats = [slot for slot in layout.integers if tensors[slot.name].dtype.kind == "f"]
    if sum(slot.size for slot in floats) > max(16, layout.float_size // 100):
        raise UpdateError(
            f"tensor {floats[0].name!r} holds floats where the coordinator's model has integers"
        )


def _finite_metrics(update: Update) -> dict[str, Array]:
    metrics = {name: np.asarray(value, np.float64) for name, value in update.metrics.items()}
    if len(metrics) > MAX_METRICS or sum(v.size for v in metrics.values()) > MAX_METRIC_VALUES:
        raise UpdateError(
            f"it reports more than {MAX_METRICS} training metrics or {MAX_METRIC_VALUES} values"
        )
    if any(len(name) > MAX_METRIC_NAME for name in metrics):
        raise UpdateError(f"a training metric's name is longer than {MAX_METRIC_NAME} characters")
    return {name: values for name, values in metrics.items() if in_range(peak(values))}
