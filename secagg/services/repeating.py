"""Work that a service does again and again in the background, whatever goes wrong with it."""

import logging
import threading
from collections.abc import Callable

from secagg.errors import SecAggError, logger
from secagg.services.events import log_event


def repeat(
    act: Callable[[], None], seconds: float, stop: threading.Event, failed: str
) -> threading.Thread:
    """Return a thread that acts until `stop` is set. It logs each trouble once, as `failed`."""

    def run() -> None:
        told = ""
        while not stop.is_set():
            try:
                act()
                told = ""
            except Exception as error:
                if repr(error) != told and isinstance(error, SecAggError | OSError):
                    log_event(failed, str(error), logging.WARNING)
                elif repr(error) != told:
                    logger.exception("secagg: background work failed", extra={"event": failed})
                told = repr(error)
            stop.wait(seconds)

    return threading.Thread(target=run, daemon=True)
