"""A run as an engine sees it: enrol whoever is connected, then aggregate, again and again."""

from collections.abc import Collection

from pydantic import ValidationError

from secagg.errors import ConfigError, describe
from secagg.protocol.coordinator.directory import Directory, start_run
from secagg.protocol.coordinator.enrolment import Enrolment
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
        resume_after: int | None = None,
    ) -> None:
        """To go on with the run in `store`, give the last round whose outcome was kept, or 0."""
        self._referee = referee
        self._party = party
        self._store = store
        self._resume_after = resume_after
        if resume_after is None:
            start_run(party, store)

    def renew(self, party: Party) -> None:
        """Go on with the credentials that the coordinator holds now."""
        if party.plan_digest != self._party.plan_digest:
            raise ConfigError("the coordinator's folder was given another plan during this run")
        self._party = party

    def enrol(self, transport: Transport, addresses: Collection[str]) -> Directory:
        everyone = [*addresses, REFEREE] if self._referee else addresses
        enrolment = Enrolment.begin(self._party, self._store, everyone)
        drive(enrolment, Routed(transport, self._referee))
        return enrolment.directory

    def end(self, transport: Transport) -> None:
        """Tell the sites to erase the run's secrets. Nothing depends on their answers."""
        Ledger.erase_all(self._store)
        directory = Directory.read(self._store)
        leave = Leave.said(Scope(directory.run), COORDINATOR).sign(self._party.key)
        if requests := dict.fromkeys(directory.ready, Packet(Step.LEAVE, 0, leave.pack())):
            list(Routed(transport, self._referee).exchange(requests))

    def aggregate(
        self, transport: Transport, cohort: Collection[str], tensors: TensorSpecs, model: bytes
    ) -> Outcome:
        if self._party.plan.encrypted and Layout(tensors).size > MAX_ENCRYPTED_VALUES:
            raise ConfigError(f"CKKS takes at most {MAX_ENCRYPTED_VALUES:,} parameters: use masks")
        round_ = self._resumed(model) or self._begin(cohort, tensors, model)
        while True:
            drive(round_, Routed(transport, self._referee))
            outcome = round_.outcome()
            if not outcome.repeat_with:
                return outcome
            # Nothing was opened, and the cohort shrinks each time.
            round_ = self._begin(outcome.repeat_with, tensors, model, outcome)

    def _resumed(self, model: bytes) -> Round | None:
        """A new round for an earlier model could open a second sum of the same updates."""
        done, self._resume_after = self._resume_after, None
        last = None if done is None else Ledger.last_state(self._store)
        if last is None or last.opening.train.round == done:
            return None
        if last.opening.train.model != model:
            raise ConfigError(
                "the checkpoint is missing or older than the rounds that the sites have done, so "
                "this run cannot go on"
            )
        return Round(self._party, self._store)

    def _begin(
        self,
        cohort: Collection[str],
        tensors: TensorSpecs,
        model: bytes,
        repeats: Outcome | None = None,
    ) -> Round:
        try:
            return Round.begin(self._party, self._store, cohort, tensors, model, repeats)
        except ValidationError as error:
            raise ConfigError(f"this model cannot be aggregated: {describe(error)}") from None
