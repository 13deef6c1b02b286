"""A run as an engine sees it: enrol whoever is connected, then aggregate, again and again."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from secagg.crypto.hashing import DIGEST_BYTES, sha256
from secagg.crypto.signing import VerifyingKey
from secagg.errors import ConfigError, VerificationError
from secagg.protocol import derivations
from secagg.protocol.coordinator.directory import Directory, start_run
from secagg.protocol.coordinator.enrolment import Enrolment, signed_roster
from secagg.protocol.coordinator.exchange import RefereeLink, Routed, Transport, drive
from secagg.protocol.coordinator.ledger import Ledger, RoundState
from secagg.protocol.coordinator.round import Outcome, Round
from secagg.protocol.messages import Acknowledgement, Leave, TensorSpecs
from secagg.protocol.party import Party
from secagg.protocol.plan import COORDINATOR, REFEREE
from secagg.protocol.questions import question
from secagg.protocol.reasons import Reason
from secagg.protocol.schemes.catalogue import SCHEMES
from secagg.protocol.steps import Step
from secagg.protocol.store import Store
from secagg.protocol.wire import Packet, Scope, Signed
from secagg.tensors.layout import Layout, Tensors
from secagg.validation import as_config_error


@dataclass(frozen=True)
class Instructions:
    """What the sites are given to work on in a round."""

    model: bytes  # its digest
    settings: bytes  # the digest of all that goes with it
    label: str = ""  # for people
    tally: bool = False

    @property
    def digest(self) -> bytes:
        return derivations.instructions(self.model, self.settings)


class Journal:
    """The interface of the audit log, and a stand-in for it that keeps nothing.

    A call that is repeated after a crash must change nothing.
    """

    head = bytes(DIGEST_BYTES)  # the digest of the last record
    model = bytes(DIGEST_BYTES)  # of the latest model
    rounds = 0

    def require_covers(self, last: RoundState | None, done: int) -> None:
        """Before a run is resumed: the log must hold all that came before it stopped."""

    def before_round(self, roster: Signed, model: bytes) -> None:
        pass

    def after_round(self, ledger: Ledger, instructions: Instructions, outcome: Outcome) -> None:
        pass


class Run:
    """The coordinator from a run's start to its end. This is all that an engine needs to call."""

    def __init__(
        self,
        party: Party,
        store: Store,
        referee: RefereeLink | None = None,
        *,
        journal: Journal | None = None,
        resume_after: int | None = None,
    ) -> None:
        """To go on with the run in `store`, give the last round whose outcome was kept, or 0."""
        self._referee = referee
        self._party = party
        self._store = store
        self._resume_after = resume_after
        self._journal = journal or Journal()
        if resume_after is None:
            start_run(party, store)
        else:
            self._journal.require_covers(Ledger.last_state(store), resume_after)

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

    def end(self, transport: Transport, file: bytes = b"") -> tuple[Signed, dict[str, Signed]]:
        """Tell the members to erase the run's secrets. Gives that request, and their answers.

        `file` is the last model's, for the sites to keep.
        """
        last = Ledger.last_state(self._store)
        Ledger.erase_all(self._store)
        directory, journal = Directory.read(self._store), self._journal
        leave = Leave.said(
            Scope(directory.run),
            COORDINATOR,
            log=journal.head,
            rounds=max(journal.rounds, last.setup.train.round if last else 0),
            model=journal.model,
            file=sha256(file),
        )
        signed, answers = leave.sign(self._party.key), {}
        plan, bare = self._party.plan, Packet(Step.LEAVE, 0, signed.pack())
        relays = directory.serving(filter(last.reputation.may_serve, plan.relays) if last else ())
        with_model = replace(bare, bulk=file, relays=relays)
        requests = {
            address: with_model if name in plan.sites else bare
            for address, name in directory.ready.items()
        }
        for address, reply in Routed(transport, self._referee).exchange(requests):
            name, sites = directory.ready[address], self._party.site_count
            key = VerifyingKey(directory.sites[name].member.key)
            if isinstance(reply, Packet):
                with suppress(VerificationError):  # nothing depends on an answer
                    answer = reply.signed(Acknowledgement, sites)
                    said = Acknowledgement.verify(answer, key, name, leave.scope, sites)
                    if said.request == signed.digest:
                        answers[name] = answer
        return signed, answers

    def question(self, content: bytes) -> Signed:
        """Return a signed request for a clear answer about the content with that digest."""
        return question(self._party, self._store, Directory.read(self._store).run, content)

    def aggregate(
        self,
        transport: Transport,
        cohort: Collection[str],
        tensors: TensorSpecs,
        instructions: Instructions,
        absent: Mapping[str, Reason] | None = None,
        model: Tensors | None = None,
    ) -> Outcome:
        """Run one round with the cohort, and return its outcome. `absent` lists the other sites.

        `model` is the current one, if the sites have it: statistics are judged relative to it.
        """
        plan = self._party.plan
        if (most := SCHEMES[plan.scheme].max_values) and Layout(tensors).size > most:
            raise ConfigError(f"{plan.traits.title} takes at most {most:,} parameters: use masks")
        begin = partial(self._begin, tensors, instructions, absent)
        round_ = self._resumed(instructions.digest) or begin(cohort)
        while True:
            drive(round_, Routed(transport, self._referee))
            outcome = round_.outcome(model)
            # A round that was resumed may have accepted a site that has not come back.
            unlisted = {n: why for n, why in (absent or {}).items() if n not in outcome.weights}
            outcome = replace(outcome, excluded=unlisted | dict(outcome.excluded))
            self._journal.after_round(round_.ledger, instructions, outcome)
            if not outcome.repeat_with:
                return outcome
            # Nothing was opened, and the cohort shrinks each time.
            round_ = begin(outcome.repeat_with, outcome)

    def _resumed(self, model: bytes) -> Round | None:
        """A new round for an earlier model could open a second sum of the same updates."""
        done, self._resume_after = self._resume_after, None
        last = None if done is None else Ledger.last_state(self._store)
        if last is None or last.setup.train.round == done:
            return None
        if last.setup.train.model != model:
            raise ConfigError(
                "the checkpoint is missing or older than the rounds that the sites have done, so "
                "this run cannot go on"
            )
        return Round(self._party, self._store)

    def _begin(
        self,
        tensors: TensorSpecs,
        given: Instructions,
        absent: Mapping[str, Reason] | None,
        cohort: Collection[str],
        repeats: Outcome | None = None,
    ) -> Round:
        self._journal.before_round(signed_roster(self._store), given.model)
        party, store, log = self._party, self._store, self._journal.head
        with as_config_error("this model cannot be aggregated: "):
            return Round.begin(
                party, store, cohort, tensors, given.digest, repeats, log, given.tally, absent
            )
