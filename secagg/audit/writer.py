"""The coordinator's side of the audit log. It picks up wherever a crash left the file."""

from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

from secagg.audit import records
from secagg.audit.records import AnyRecord, Line
from secagg.errors import ConfigError, VerificationError
from secagg.protocol.coordinator.evidence import evidence_digest
from secagg.protocol.coordinator.ledger import Ledger, RoundState
from secagg.protocol.coordinator.round import Outcome
from secagg.protocol.coordinator.run import Instructions, Journal
from secagg.protocol.party import Party
from secagg.protocol.plan import REFEREE
from secagg.protocol.steps import Step
from secagg.protocol.wire import Signed

Append = Callable[[bytes, int], int]  # writes from a position on, and gives the new length


class AuditLog(Journal):
    """Appends signed, chained records to a run's audit log."""

    def __init__(self, party: Party, append: Append) -> None:
        self._party = party
        self._append = append
        self.length = 0
        self._roster = b""
        self._logged_trips: Mapping[str, int] = {}
        self._trips: Mapping[str, int] | None = None
        self.is_closed = False

    def read(self, file: BinaryIO) -> None:
        """Pick up an existing log. A last line with no end was never whole, and is written over."""
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n"):
                return
            try:
                line = Line.split(text.strip())
                line.verify(self._party.key.public)
                if (record := line.parse()).previous != self.head.hex():
                    raise VerificationError("it does not follow the one before")
            except VerificationError as error:
                raise _damaged(f"record {number}: {error}") from None
            self._note(record, line, self.length + len(text))

    def open(self, run: bytes, plan: bytes, signatures: Mapping[str, bytes]) -> None:
        if not self.length:
            self._add(
                records.OpeningRecord,
                run=run.hex(),
                plan=plan.decode(),
                roots={name: root.raw for name, root in self._party.roots.items()},
                signatures=dict(signatures),
                token=self._party.token,
            )

    def require_covers(self, last: RoundState | None, done: int) -> None:
        if self.rounds < done:
            raise _damaged(f"it ends at round {self.rounds} of {done}")
        if last and last.setup.train.round > self.rounds and last.setup.train.log != self.head:
            raise _damaged("it is not the one that the round under way began with")

    def before_round(self, roster: Signed, model: bytes) -> None:
        self.note_model(model)
        if roster.pack() != self._roster:
            self._add(records.RosterRecord, roster=roster.pack())
        if self._trips not in (None, self._logged_trips):
            self._add(records.DistancesRecord, microseconds=self._trips)

    def note_round_trips(self, microseconds: Mapping[str, int]) -> None:
        """They go in before the next round that begins. One that is resumed has had its own."""
        self._trips = dict(microseconds)

    def note_model(self, model: bytes) -> None:
        if model != self.model:
            self._add(records.ModelRecord, model=model.hex())

    def after_round(self, ledger: Ledger, instructions: Instructions, outcome: Outcome) -> None:
        self._trips = None
        if outcome.round <= self.rounds:
            return
        state = ledger.state

        def said(step: Step, senders: Any = None) -> dict[str, bytes]:
            senders = ledger.answered(step) if senders is None else senders
            signed = ledger.all_signed(step, senders)
            # No auditor could check the MACs, and nobody has signed them.
            return {name: each.replace(macs=b"").pack() for name, each in signed.items()}

        self._add(
            records.RoundRecord,
            round=outcome.round,
            label=instructions.label,
            model=instructions.model.hex(),
            settings=instructions.settings.hex(),
            accepted=tuple(outcome.weights),
            excluded=outcome.excluded_texts,
            failure=outcome.failure and outcome.failure[: records.MAX_TEXT],
            liars=state.liars,
            evidence=evidence_digest(ledger).hex() if state.liars else None,
            train=state.train.pack(),
            key=said(Step.KEY).get(REFEREE),
            announcements=said(Step.TRAIN, state.setup.announced),
            verdict=state.verdict.pack() if state.verdict else None,
            confirmations=said(Step.CONFIRM),
            opened=said(Step.OPEN).get(REFEREE),
        )

    def close(self, sha256: str, leave: Signed, answers: Mapping[str, Signed]) -> None:
        self._add(
            records.ClosingRecord,
            model=self.model.hex(),
            sha256=sha256,
            leave=leave.pack(),
            acknowledgements={name: signed.pack() for name, signed in answers.items()},
        )

    def _add(self, kind: type[AnyRecord], **fields: Any) -> None:
        record = kind(previous=self.head.hex(), time=int(self._party.clock()), **fields)
        line = Line.sign(record, self._party.key)
        self._note(record, line, self._append(line.text, self.length))

    def _note(self, record: AnyRecord, line: Line, length: int) -> None:
        self.head, self.length = line.digest, length
        match record:
            case records.ModelRecord():
                self.model = bytes.fromhex(record.model)
            case records.RosterRecord():
                self._roster = record.roster
            case records.DistancesRecord():
                self._logged_trips = record.microseconds
            case records.RoundRecord():
                self.rounds = record.round
            case records.ClosingRecord():
                self.is_closed = True


def _damaged(how: str) -> ConfigError:
    return ConfigError(f"{records.AUDIT_LOG} is damaged, so this run cannot go on: {how}")
