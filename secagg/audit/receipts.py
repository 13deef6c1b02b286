"""A site's copies of what the coordinator signed, and how they are held against its log."""

from collections.abc import Iterator
from typing import BinaryIO, Literal

from pydantic import ValidationError

from secagg.audit.records import Json, RoundRecord, numbered_lines
from secagg.audit.verifier import Verifier
from secagg.crypto.signing import VerifyingKey
from secagg.errors import VerificationError
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.steps import MOVES, Step
from secagg.protocol.wire import Count, Packet, Scope, Signed

RECEIPTS = "receipts.jsonl"
STEPS = (Step.TRAIN, Step.CONFIRM, Step.LEAVE)


class Receipt(Json):
    """One signed request that a site received, as a line of its receipts file."""

    format: Literal[1] = 1
    step: Literal["train", "confirm", "leave"]
    round: Count
    request: bytes

    @classmethod
    def line(cls, packet: Packet) -> bytes:
        step = Step(packet.step)
        fields = {"step": step.value, "round": 0 if step is Step.LEAVE else packet.round}
        receipt = cls.model_validate({**fields, "request": packet.message})
        # It starts a line as well, in case a crash cut the one before short.
        return f"\n{receipt.model_dump_json()}\n".encode()


class ReceiptCheck:
    """Compares a site's receipts with the requests that the log says were sent."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._sent: dict[tuple[str, int], bytes] = {}
        self._judges: dict[bytes, VerifyingKey] = {}

    def add(self, record: RoundRecord) -> None:
        for step, packed in ((Step.TRAIN, record.train), (Step.CONFIRM, record.verdict)):
            if packed:
                self._sent[step, record.round] = Signed.unpack(packed).digest
        if key := self._verifier.key_of(self._verifier.judge):
            self._judges[key.raw] = key

    def compare(self, file: BinaryIO) -> tuple[int, int, int]:
        """Count the receipts that agree, are of other runs, and cannot be read.

        Raises a VerificationError if one contradicts the log.
        """
        if closing := self._verifier.closing:
            self._sent[Step.LEAVE, 0] = Signed.unpack(closing.leave).digest
        agreeing = others = unreadable = 0
        for receipt in _receipts(file):
            if receipt is None:
                unreadable += 1
            elif self._sent.get((receipt[0].step, receipt[0].round)) == receipt[1].digest:
                agreeing += 1
            elif not self._is_genuine(*receipt):
                others += 1
            elif closing or 0 < receipt[0].round <= self._verifier.rounds:
                raise VerificationError(_difference(receipt[0], self._verifier.rounds))
        return agreeing, others, unreadable

    def _is_genuine(self, receipt: Receipt, signed: Signed) -> bool:
        """Only a signature of this run's coordinator or referee can be held against the log."""
        verifier, verdict = self._verifier, Step(receipt.step) is Step.CONFIRM
        sender = verifier.judge if verdict else COORDINATOR
        scope, kind = Scope(verifier.run, receipt.round), MOVES[Step(receipt.step)].request
        for key in self._judges.values() if verdict else [verifier.key_of(COORDINATOR)]:
            try:
                return bool(
                    key and kind.verify(signed, key, sender, scope, len(verifier.plan.sites))
                )
            except VerificationError:
                continue
        return False


def _receipts(file: BinaryIO) -> Iterator[tuple[Receipt, Signed] | None]:
    for _, text in numbered_lines(file):
        try:
            receipt = Receipt.model_validate_json(text)
            yield receipt, Signed.unpack(receipt.request)
        except (ValidationError, VerificationError):
            yield None


def _difference(receipt: Receipt, rounds: int) -> str:
    if receipt.round > rounds:
        return f"the site took part in round {receipt.round}, and the log ends at round {rounds}"
    what = {"train": "request", "confirm": "verdict", "leave": "ending"}[receipt.step]
    when = f"in round {receipt.round}" if receipt.round else "of the run"
    return f"the site was sent another signed {what} {when} than the log holds"
