"""How a Flower server reaches the plan's referee."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from secagg.enrolment.tls import Credentials
from secagg.errors import ConfigError
from secagg.protocol.coordinator.exchange import RefereeLink, calling
from secagg.protocol.plan import REFEREE, Plan
from secagg.protocol.referee.machine import Referee
from secagg.storage import party_folder as files
from secagg.transports.rpc.referee_client import RefereeClient

_LONGEST_WAIT = 3600.0

_log = logging.getLogger("flwr.secagg")


def referee_link(
    plan: Plan, given: Path, own: Path, address: str | None, timeout: Callable[[], float | None]
) -> RefereeLink | None:
    """Return how to call the referee. `given` is the user's folder, `own` the coordinator's."""
    if not plan.referee:
        if address:
            raise ConfigError("the plan has no referee: provision with referee=True")
        return None
    if address:
        client = RefereeClient(address, Credentials.read(own), len(plan.sites))
        return lambda request: client.call(request, timeout() or _LONGEST_WAIT)
    if given == own:
        raise ConfigError('the plan has a referee: pass its address, as referee="HOST:PORT"')
    # Whoever names the whole federation's folder already holds every party's key.
    _log.warning(
        "secagg: the referee runs inside the server, which is fit for a simulation only: "
        'start `secagg referee serve` elsewhere, and pass referee="HOST:PORT"'
    )
    _, party, store = files.open_role(given, REFEREE)
    return partial(calling, Referee(party, store).handle)
