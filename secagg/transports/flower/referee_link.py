"""How the coordinator of a run reaches its referee, and waits for one that is away."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from secagg.enrolment.tls import Credentials
from secagg.errors import ConfigError, Stalled, logger, printable
from secagg.protocol.coordinator.exchange import Failure, Reply, calling
from secagg.protocol.plan import REFEREE, Plan
from secagg.protocol.reasons import Cause
from secagg.protocol.referee.machine import Referee
from secagg.protocol.steps import Step
from secagg.protocol.wire import Packet
from secagg.storage.party_folder import open_role
from secagg.transports.rpc.referee_client import RefereeClient

Call = Callable[[Packet, float], Reply]  # with a timeout

_PAUSE_SECONDS = 1.0
_FAREWELL_SECONDS = 5.0


def referee_call(plan: Plan, given: Path, own: Path, address: str | None) -> Call | None:
    """Return how to call the referee. `given` is the user's folder, `own` the coordinator's."""
    if not plan.referee:
        if address:
            raise ConfigError("the plan has no referee: provision with referee=True")
        return None
    if address:
        return RefereeClient(address, Credentials.read(own), len(plan.sites)).call
    if given == own:
        raise ConfigError('the plan has a referee: pass its address, as referee="HOST:PORT"')
    # Whoever names the whole federation's folder already holds every party's key.
    logger.warning(
        "secagg: the referee runs inside the server, which is fit for a simulation only: "
        'start `secagg referee serve` elsewhere, and pass referee="HOST:PORT"'
    )
    _, party, store = open_role(given, REFEREE)
    answer = partial(calling, Referee(party, store).handle)
    return lambda request, _: answer(request)


def patient_call(
    call: Call, request: Packet, timeout: float, tell: Callable[[str], None], *, resumable: bool
) -> Reply:
    """Repeat a request until the referee answers, which it does the same way each time.

    Raises:
        Stalled: It gave no answer, and the run can be resumed. The round stays open at this step,
            so no site trains or uploads again.
    """
    if request.step in (Step.CLOSE, Step.LEAVE):  # the next request makes it erase as well
        return call(request, min(timeout, _FAREWELL_SECONDS))
    deadline, reply = time.monotonic() + timeout, call(request, timeout)
    if _is_away(reply) and time.monotonic() + _PAUSE_SECONDS < deadline:
        tell(f"waiting up to {timeout:g} s for the referee")
    while _is_away(reply) and (left := deadline - time.monotonic()) > _PAUSE_SECONDS:
        time.sleep(_PAUSE_SECONDS)
        reply = call(request, round(left))
    if resumable and isinstance(reply, Failure) and reply.cause in (Cause.ABSENT, Cause.FAILED):
        raise Stalled(
            f"the referee gave no answer to {request.step}: {printable(reply.reason)}",
            "have its operator start it, or read its log",
        ).stopping_the_run()
    return reply


def _is_away(reply: Reply) -> bool:
    return isinstance(reply, Failure) and reply.cause is Cause.ABSENT
