"""Whether the files in a site's `state/` are whole, and what to do about one that is not."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from secagg.errors import ConfigError, Damaged
from secagg.protocol.questions import Answered
from secagg.protocol.revocations import Revocations
from secagg.protocol.session import SESSION, Session
from secagg.protocol.site.machine import latest_progress
from secagg.storage.party_folder import STATE, open_party
from secagg.storage.rollback import MARK


def require_whole_state(folder: Path) -> str:
    party, store = open_party(folder)
    state = folder / STATE
    recount = (
        f"The site takes its counts from {folder / (party.policy.mark or MARK)}; if that "
        "is lost too, first lower the policy's budgets by what the site has used"
    )
    reads: list[tuple[Callable[[], object], str]] = [
        (partial(Session.find, store, SESSION), "delete it. The site then joins with new keys"),
        (partial(latest_progress, store), f"delete it and {state / SESSION}. {recount}"),
        (partial(Answered.read, store), f"delete it. {recount}"),
        (partial(Revocations, party, store), "delete it, and accept the latest bulletins"),
    ]
    faults = []
    for read, remedy in reads:
        try:
            read()
        except Damaged as error:
            faults.append(f"{state / error.key} is damaged: stop the site, and {remedy}")
        except OSError as error:
            faults.append(f"{error.filename} cannot be read: {error.strerror}")
    if faults:
        raise ConfigError("; ".join(faults))
    return "its files are whole"
