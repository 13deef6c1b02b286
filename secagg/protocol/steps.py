"""The steps of the protocol, in order, with what is said in each."""

from dataclasses import dataclass
from enum import StrEnum

from secagg.protocol import messages
from secagg.protocol.wire import Statement


class Step(StrEnum):
    HELLO = "hello"
    ROSTER = "roster"
    PAIR = "pair"
    LEAVE = "leave"
    KEY = "key"
    TRAIN = "train"
    UPLOAD = "upload"
    SKETCH = "sketch"
    JUDGE = "judge"
    CONFIRM = "confirm"
    UNMASK = "unmask"
    RECOVER = "recover"
    OPEN = "open"
    BLAME = "blame"
    ARBITRATE = "arbitrate"
    DISPUTE = "dispute"
    CLOSE = "close"


@dataclass(frozen=True)
class Move:
    request: type[Statement]
    reply: type[Statement]
    after: Step | None = None  # the step of the same round that a site must have answered


MOVES = {
    Step.HELLO: Move(messages.Hello, messages.Join),
    Step.ROSTER: Move(messages.Roster, messages.Halves),
    Step.PAIR: Move(messages.Pair, messages.Acknowledgement),
    Step.LEAVE: Move(messages.Leave, messages.Acknowledgement),
    Step.KEY: Move(messages.KeyRequest, messages.RoundKey),
    Step.TRAIN: Move(messages.Train, messages.Announcement),
    Step.UPLOAD: Move(messages.Announcements, messages.Upload, after=Step.TRAIN),
    Step.SKETCH: Move(messages.Draw, messages.SketchReport, after=Step.UPLOAD),
    Step.JUDGE: Move(messages.Hearing, messages.Verdict),
    Step.CONFIRM: Move(messages.Verdict, messages.Confirmation, after=Step.UPLOAD),
    Step.UNMASK: Move(messages.Quorum, messages.Seeds, after=Step.CONFIRM),
    Step.RECOVER: Move(messages.Vanished, messages.Shares, after=Step.UNMASK),
    Step.OPEN: Move(messages.Open, messages.Opened),
    Step.BLAME: Move(messages.Blame, messages.Claims, after=Step.UNMASK),
    Step.ARBITRATE: Move(messages.Arbitration, messages.Finding),
    Step.DISPUTE: Move(messages.Dispute, messages.Disclosure, after=Step.BLAME),
    Step.CLOSE: Move(messages.Close, messages.Acknowledgement),
}

ENROLMENT_STEPS = (Step.HELLO, Step.ROSTER, Step.PAIR, Step.LEAVE)
REFEREE_STEPS = (Step.KEY, Step.JUDGE, Step.OPEN, Step.ARBITRATE)
SITE_STEPS = tuple(step for step in Step if step not in ENROLMENT_STEPS + REFEREE_STEPS)
