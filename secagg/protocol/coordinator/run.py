"""A run as an engine sees it: enrol whoever is connected, then aggregate, again and again."""

from collections.abc import Collection
from dataclasses import replace

from pydantic import ValidationError

from secagg.errors import ConfigError, describe
from secagg.protocol.coordinator.enrolment import Directory, Enrolment, has_run, start_run
from secagg.protocol.coordinator.exchange import RefereeLink, Routed, Transport, drive
from secagg.protocol.coordinator.ledger import Ledger
from secagg.protocol.coordinator.round import Outcome, Round
from secagg.protocol.messages import MAX_ENCRYPTED_VALUES, Leave, TensorSpecs
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.steps import Step
from secagg.protocol.store import Store
from secagg.protocol.wire import Packet, Scope
from secagg.tensors.layout import Layout


class Run:
    def __init__(
        self,
        party: Party,
        store: Store,
        referee: RefereeLink | None = None,
        *,
        resume: bool = False,
    ) -> None:
        """With `resume`, go on with the run in `store`, if any, from where it stopped."""
        self._referee = referee
        self._party = party
        self._store = store
        self._interrupted = Ledger.last_state(store) if resume else None
        if not (resume and has_run(store)):
            start_run(party, store)

    def enrol(self, transport: Transport, addresses: Collection[str]) -> Directory:
        everyone = [*addresses, REFEREE] if self._referee else addresses
        enrolment = Enrolment.begin(self._party, self._store, everyone)
        drive(enrolment, Routed(transport, self._referee))
        return enrolment.directory

    def end(self, transport: Transport) -> None:
        """Tell the sites to erase the run's secrets. Nothing depends on their answers."""
        directory = Directory.read(self._store)
        leave = Leave.said(Scope(directory.run), COORDINATOR).sign(self._party.key)
        if requests := dict.fromkeys(directory.ready, Packet(Step.LEAVE, 0, leave.pack())):
            list(Routed(transport, self._referee).exchange(requests))

    def aggregate(
        self, transport: Transport, cohort: Collection[str], tensors: TensorSpecs, model: bytes
    ) -> Outcome:
        if self._party.plan.encrypted and Layout(tensors).size > MAX_ENCRYPTED_VALUES:
            raise ConfigError(f"CKKS takes at most {MAX_ENCRYPTED_VALUES:,} parameters: use masks")
        round_ = self._round(cohort, tensors, model)
        drive(round_, Routed(transport, self._referee))
        first = round_.outcome()
        if not first.repeat_with:
            return first
        # Nothing was opened, and the cohort shrinks each time.
        second = self.aggregate(transport, first.repeat_with, tensors, model)
        excluded = {**first.excluded, **second.excluded}
        return replace(
            second,
            excluded={site: excluded[site] for site in self._party.plan.ordered(excluded)},
            warnings=(f"the round was repeated, because {first.failure}", *second.warnings),
        )

    def _round(self, cohort: Collection[str], tensors: TensorSpecs, model: bytes) -> Round:
        interrupted, self._interrupted = self._interrupted, None
        # A new round for the same model could open a second sum of the same updates.
        if interrupted and interrupted.opening.train.model == model:
            return Round(self._party, self._store)
        try:
            return Round.begin(self._party, self._store, cohort, tensors, model)
        except ValidationError as error:
            raise ConfigError(f"this model cannot be aggregated: {describe(error)}") from None
