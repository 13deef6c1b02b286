"""Whether the files in a site's `state/` are whole, and what to do about one that is not."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from secagg.errors import ConfigError, Damaged
from secagg.protocol.revocations import Revocations
from secagg.protocol.session import SESSION, Session
from secagg.protocol.site.machine import latest_progress
from secagg.storage.party_folder import STATE, open_party


def require_whole_state(folder: Path) -> str:
    party, store = open_party(folder)
    state = folder / STATE
    reads: dict[str, Callable[[], object]] = {
        "delete it. The site then joins its run with new keys": partial(
            Session.find, store, SESSION
        ),
        f"delete it and {state / SESSION}. It counted the rounds and the privacy that the site has "
        "spent, so first see `A damaged file` in docs/operations.md": partial(
            latest_progress, store
        ),
        "delete it, and accept the latest bulletins": partial(Revocations, party, store),
    }
    faults = []
    for remedy, read in reads.items():
        try:
            read()
        except Damaged as error:
            faults.append(f"{state / error.key} is damaged: stop the site, and {remedy}")
        except OSError as error:
            faults.append(f"{error.filename} cannot be read: {error.strerror}")
    if faults:
        raise ConfigError("; ".join(faults))
    return "its files are whole"
