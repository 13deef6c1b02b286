"""A whole federation in one process: the real protocol and bytes, with no Flower and no disk."""

import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from secagg.crypto.hashing import digest
from secagg.enrolment.planning import (
    FilterSettings,
    checked_weights,
    draft_plan,
    parties_in_memory,
)
from secagg.errors import ConfigError, RoundAborted, UpdateError
from secagg.protocol.coordinator.exchange import Failure, Reply, calling
from secagg.protocol.coordinator.run import Instructions, Run
from secagg.protocol.messages import TensorSpecs
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.referee.machine import Referee
from secagg.protocol.site.contribution import Assignment, Update
from secagg.protocol.site.machine import Site
from secagg.protocol.steps import RIDES, SITE_STEPS, Step
from secagg.protocol.store import MemoryStore
from secagg.protocol.wire import Packet
from secagg.tensors.conversion import cast_like, named, shaped_like, to_tensors, type_names
from secagg.tensors.layout import Array, Layout, Tensors, specs_of
from secagg.tensors.running_statistics import matches

_NO_MODEL = Instructions(digest("no model"), digest("no settings"))


@dataclass(frozen=True)
class AggregationResult:
    """What one call of `InMemoryFederation.aggregate` gives. Sites go by their index."""

    mean: Any = field(repr=False)  # shaped and typed like one update
    accepted: list[int]
    excluded: dict[int, str]
    flagged: dict[int, str]  # by a rule that is not enforced
    upload_bytes: int  # the most that one site sent in this round


@dataclass(frozen=True)
class DirectTransport:
    """Calls each site's machine. A site's address is its name."""

    sites: Mapping[str, Site]
    assignments: Mapping[str, Assignment]
    silent_from: Mapping[str, Step]
    sent: Counter[str] = field(default_factory=Counter)  # bytes, by site

    def exchange(self, requests: Mapping[str, Packet]) -> Iterator[tuple[str, Reply]]:
        for site, request in requests.items():
            yield site, self._reply(site, request)

    def _reply(self, site: str, request: Packet) -> Reply:
        last = self.silent_from.get(site)
        silent = SITE_STEPS[SITE_STEPS.index(last) :] if last else ()
        if request.step in silent:
            return Failure("dropped out")
        assignment = self.assignments.get(site)
        reply = calling(partial(self.sites[site].handle, assignment=assignment), request)
        if isinstance(reply, Packet):
            reply = reply.alone() if RIDES.get(request.step) in silent else reply
            self.sent[site] += reply.size
        return reply


class InMemoryFederation:
    """Sites and a coordinator in this process, for experiments and tests.

    Args:
        sites: How many sites there are.
        scheme: How updates are hidden: "mask", "mk-ckks" or "ckks".
        filter: A rule's name or import string, "none", or a mapping like a config's [filter].
        referee: Whether a referee judges the sketches. "ckks" always has one.
        judge: With no referee: "sites", a jury that shows nobody a sketch, or "coordinator". By
            default it is the sites, if there are at least `3 * colluders + 2`, and five.
        colluders: How many sites may collude with the coordinator.
        min_sites: The fewest sites whose sum may be opened. By default `colluders + 2`.
        bits: For each floating-point value: 32, or 16 with no filter.
    """

    def __init__(
        self,
        sites: int = 10,
        scheme: str = "mask",
        filter: FilterSettings = "auto",
        *,
        referee: bool = False,
        judge: str | None = None,
        colluders: int = 1,
        min_sites: int | None = None,
        bits: int = 32,
    ) -> None:
        plan = draft_plan(
            sites,
            scheme=scheme,
            filter=filter,
            colluders=colluders,
            min_sites=min_sites,
            referee=referee,
            judge=judge,
            bits=bits,
            trust_weights=True,
        )
        parties = parties_in_memory(plan, time.time())
        self._variances = plan.variances if plan.filtered else ()
        self._names = list(plan.sites)
        self._sites = {name: Site(parties[name], MemoryStore()) for name in self._names}
        link = None
        if plan.referee:
            link = partial(calling, Referee(parties[REFEREE], MemoryStore()).handle)
        self._run = Run(parties[COORDINATOR], MemoryStore(), link)

    def aggregate(
        self,
        updates: Sequence[Any],
        weights: Sequence[float] | None = None,
        drop: Mapping[int, str] | None = None,
        *,
        model: Any = None,
    ) -> AggregationResult:
        """Run one round, and return the weighted mean of the updates that were accepted.

        Args:
            updates: For each site a NumPy array, a tensor, or a list or named mapping of those.
            weights: A positive number for each site. They count as declared.
            drop: Sites to silence in this call, by index, each from the named step on.
            model: The current model, shaped like an update, which is then a change to it.
                Running statistics are judged relative to it, and its variances stay positive.

        Raises:
            RoundAborted: The round could not finish safely.
        """
        names = self._names
        if isinstance(updates, Mapping) or not hasattr(updates, "__len__"):
            raise ConfigError("updates: must be a list with one update for each site")
        if len(updates) != len(names):
            raise ConfigError(f"updates: there are {len(updates)} for {len(names)} sites")
        weights = [1.0] * len(names) if weights is None else checked_weights(weights, len(names))
        silent_from = self._silenced(drop or {})
        template, tensors = _commonest(updates)
        current = None if model is None else _checked_model(model, tensors)
        assignments = {
            name: Assignment(_NO_MODEL.digest, partial(_as_update, update, weight, current))
            for name, update, weight in zip(names, updates, weights, strict=True)
        }
        self._run.enrol(DirectTransport(self._sites, {}, {}), names)
        transport = DirectTransport(self._sites, assignments, silent_from)
        outcome = self._run.aggregate(transport, names, tensors, _NO_MODEL, model=current)
        excluded = {names.index(site): text for site, text in outcome.excluded_texts.items()}
        if outcome.average is None:
            details = "".join(f"; {site}: {why}" for site, why in outcome.excluded.items())
            remedy = f". To go on, {outcome.remedy}" if outcome.remedy else ""
            raise RoundAborted(f"{outcome.failure}{details}{remedy}", excluded)
        for warning in outcome.average.warnings:
            warnings.warn(warning, stacklevel=2)
        change = outcome.average.change
        if current:
            for name in (name for name in change if matches(name, self._variances)):
                change[name] = _safe_to_round(change[name], current[name], named(template)[name])
        return AggregationResult(
            mean=shaped_like(template, change),
            accepted=[names.index(site) for site in outcome.weights],
            excluded=excluded,
            flagged={names.index(site): reason for site, reason in outcome.flagged.items()},
            upload_bytes=max(transport.sent.values()),
        )

    def _silenced(self, drop: Mapping[int, str]) -> dict[str, Step]:
        steps = [step for step in SITE_STEPS if step is not Step.CLOSE]
        if not isinstance(drop, Mapping):
            raise ConfigError('drop: must map site indices to steps, such as {4: "upload"}')
        for index, step in drop.items():
            if index not in range(len(self._names)):
                raise ConfigError(f"drop: there is no site {index!r}")
            if step not in steps:
                raise ConfigError(
                    f"drop: there is no step {step!r}; choose from {', '.join(steps)}"
                )
        return {self._names[index]: Step(step) for index, step in drop.items()}


def _as_update(update: object, weight: float, current: Tensors | None) -> Update:
    return Update(to_tensors(update), None, weight, current=current)


def _safe_to_round(change: Array, variance: Array, like: Any) -> Array:
    """Return a variance's change, less each fall that would round too far in the type of `like`."""
    (rounded,) = to_tensors(cast_like(change, like)).values()
    return np.where(rounded < -variance.clip(0), 0, change)


def _checked_model(model: object, tensors: TensorSpecs) -> Tensors:
    try:
        Layout(tensors).require_match(current := to_tensors(model))
    except UpdateError as error:
        cause = str(error).replace("its update", "it")
        raise ConfigError(f"model: must have the names and shapes of an update: {cause}") from None
    return current


def _commonest(updates: Sequence[Any]) -> tuple[Any, TensorSpecs]:
    """With no model to go by, the round takes the names, shapes and types that most sites have."""
    shapes: dict[object, list[tuple[Any, TensorSpecs]]] = {}
    for update in updates:
        with suppress(UpdateError):  # the site reports it when it is asked to train
            tensors = specs_of(to_tensors(update))
            outline = frozenset((name, shape) for name, shape, _ in tensors)
            shapes.setdefault(outline, []).append((update, tensors))
    if not shapes:
        return {}, ()
    alike = max(shapes.values(), key=len)
    types = Counter(type_names(update) for update, _ in alike)
    return max(alike, key=lambda entry: types[type_names(entry[0])])
