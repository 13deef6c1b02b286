"""The steps of the protocol, and the one table of which may follow which.

In each step the coordinator sends a signed request, and the sites or the referee sign a reply.
`MOVES` has a row for each step. The coordinator goes on to the first step in a row's `then` that
the round needs, and a round that fails goes straight to `close`. A site uses the same rows to
refuse a request that is out of turn. The diagram in docs/protocol.md is drawn from them.
"""

from collections.abc import Container
from dataclasses import dataclass
from enum import StrEnum

from secagg.errors import PeerError
from secagg.protocol import messages as say
from secagg.protocol.plan import COORDINATOR
from secagg.protocol.wire import Statement


class Step(StrEnum):
    """One request from the coordinator, and the replies to it. Steps stand in their order."""

    HELLO = "hello"
    ROSTER = "roster"
    PAIR = "pair"
    LEAVE = "leave"
    KEY = "key"
    TRAIN = "train"
    UPLOAD = "upload"
    GATHER = "gather"
    SKETCH = "sketch"
    JURY = "jury"
    JUDGE = "judge"
    CONFIRM = "confirm"
    UNMASK = "unmask"
    RECOVER = "recover"
    OPEN = "open"
    BLAME = "blame"
    REVEAL = "reveal"
    ARBITRATE = "arbitrate"
    DISPUTE = "dispute"
    CLOSE = "close"


@dataclass(frozen=True)
class Move:
    """What is said in one step, and which steps may come next."""

    request: type[Statement]
    reply: type[Statement]
    then: tuple[Step, ...] = ()
    when: str = ""  # for people: when a round needs this step, if not always


FIRST_STEPS = (Step.KEY, Step.TRAIN)
MOVES = {
    Step.HELLO: Move(say.Hello, say.Join, (Step.ROSTER,)),
    Step.ROSTER: Move(say.Roster, say.Halves, (Step.PAIR,)),
    Step.PAIR: Move(say.Pair, say.Acknowledgement),
    Step.LEAVE: Move(say.Leave, say.Acknowledgement),
    Step.KEY: Move(say.KeyRequest, say.RoundKey, (Step.TRAIN,), "under CKKS"),
    Step.TRAIN: Move(say.Train, say.Announcement, (Step.UPLOAD,)),
    Step.UPLOAD: Move(
        say.Announcements,
        say.Upload,
        (Step.SKETCH, Step.JUDGE),
        "no trip, if the early uploads stand",
    ),
    Step.GATHER: Move(say.Gather, say.Gathered),
    Step.SKETCH: Move(say.Draw, say.SketchReport, (Step.JURY, Step.JUDGE), "with a filter"),
    Step.JURY: Move(say.ProductsRequest, say.Products, (Step.JUDGE,), "with a jury"),
    Step.JUDGE: Move(say.VerdictRequest, say.Verdict, (Step.CONFIRM, Step.OPEN)),
    Step.CONFIRM: Move(say.Verdict, say.Confirmation, (Step.UNMASK, Step.CLOSE), "under masks"),
    Step.UNMASK: Move(
        say.Quorum,
        say.Seeds,
        (Step.RECOVER, Step.BLAME, Step.CLOSE),
        "a lock stayed shut, or the check failed",
    ),
    Step.RECOVER: Move(say.Vanished, say.Shares, (Step.BLAME, Step.CLOSE), "a site vanished"),
    Step.OPEN: Move(say.Open, say.Opened, (Step.CLOSE,), "under CKKS"),
    Step.BLAME: Move(say.Blame, say.Claims, (Step.REVEAL, Step.ARBITRATE), "a sketch was false"),
    Step.REVEAL: Move(say.CoordinateRequest, say.Coordinate, (Step.ARBITRATE,), "with a jury"),
    Step.ARBITRATE: Move(say.Arbitration, say.Finding, (Step.DISPUTE, Step.CLOSE)),
    Step.DISPUTE: Move(say.Dispute, say.Disclosure, (Step.CLOSE,), "two claims conflict"),
    Step.CLOSE: Move(say.Close, say.Acknowledgement),
}
# A site's reply to the first of these steps may carry its reply to the second.
RIDES: dict[str, Step] = {Step.TRAIN: Step.UPLOAD, Step.CONFIRM: Step.UNMASK}
ENROLMENT_STEPS = (Step.HELLO, Step.ROSTER, Step.PAIR, Step.LEAVE)
REFEREE_STEPS = (Step.KEY, Step.JUDGE, Step.OPEN, Step.ARBITRATE)
RELAY_STEPS = (Step.GATHER,)  # an errand, which is run within whichever step needs an upload
JUROR_STEPS = (Step.JURY, Step.REVEAL)  # which a site answers whether or not it has trained
SITE_STEPS = tuple(s for s in Step if s not in (*ENROLMENT_STEPS, *REFEREE_STEPS, *RELAY_STEPS))


def require_turn(step: Step, answered: Container[str]) -> None:
    """Raise unless a site that has answered those steps of a round may answer `step` next."""
    latest = next((each for each in reversed(SITE_STEPS) if each in answered), None)
    if step in _next_for_a_site(latest):
        return
    if latest and SITE_STEPS.index(latest) > SITE_STEPS.index(step):
        raise PeerError(COORDINATOR, f"sent {step} after {latest}")
    missed = next(each for each in SITE_STEPS if step in _next_for_a_site(each))
    raise PeerError(COORDINATOR, f"sent {step} before {missed}")


def following(step: Step | None) -> tuple[Step, ...]:
    """Return the steps that may follow `step`, or with None those that may begin a round."""
    return MOVES[step].then if step else FIRST_STEPS


def _next_for_a_site(step: Step | None) -> set[Step]:
    # A site does not see the referee's steps, and need not be a juror, so it looks past those.
    skipped = REFEREE_STEPS + JUROR_STEPS
    unseen = (_next_for_a_site(each) for each in following(step) if each in skipped)
    return set(following(step)).union(*unseen)
