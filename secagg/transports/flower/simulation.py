"""Waking the thread that hands out a Flower simulation's messages, which sleeps 0.1 s at a time."""

import threading
from dataclasses import dataclass, field

_SLEEPER = "(add_messages_to_queue)"  # how that thread's name ends


@dataclass(frozen=True)
class _Pause:
    """Stands in for `stop.wait`, on which that thread sleeps. No other thread is ever woken."""

    stop: threading.Event
    sleeper: threading.Thread
    woken: threading.Event = field(default_factory=threading.Event)

    def __call__(self, timeout: float | None = None) -> bool:
        if timeout is None or threading.current_thread() is not self.sleeper:
            return threading.Event.wait(self.stop, timeout)
        self.woken.wait(timeout)
        self.woken.clear()  # it looks for messages after this, so none is missed
        return self.stop.is_set()


def deliver_now() -> None:
    """Outside a simulation, or if Flower no longer works this way, it does nothing."""
    for thread in threading.enumerate():
        # The thread's arguments are the only way to its event.
        for given in getattr(thread, "_args", ()) if thread.name.endswith(_SLEEPER) else ():
            if isinstance(given, threading.Event):
                vars(given).setdefault("wait", _Pause(given, thread)).woken.set()
