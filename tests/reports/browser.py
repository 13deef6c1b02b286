"""A real browser for the tests of pages."""

import json
import os
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest


class Browser:
    """Chromium, driven over the DevTools protocol: JSON that ends in a NUL, on a pair of pipes."""

    def __init__(self, process):
        self._process, self._events, self._unread, self._session = process, [], b"", {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self._call(f"{domain}.enable")

    def open(self, url):
        """The page's visible text, what it logged, and what else it asked for."""
        for each in ("about:blank", url):  # the page before may still be making requests
            self._events.clear()
            self._call("Page.navigate", url=each)
            while not self._heard("Page.loadEventFired", "Page.javascriptDialogOpening"):
                self._receive()
        return self.text(), self.logged(), self.asked() - {url}

    def text(self):
        return self.evaluate("document.body.innerText")

    def evaluate(self, expression):
        assert not self._heard("Page.javascriptDialogOpening")
        answer = self._call("Runtime.evaluate", expression=expression, awaitPromise=True)
        return answer["result"].get("value")

    def logged(self):
        return self._heard("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown")

    def asked(self):
        return {each["request"]["url"] for each in self._heard("Network.requestWillBeSent")}

    def _heard(self, *methods):
        return [event["params"] for event in self._events if event.get("method") in methods]

    def _call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (answer := self._receive()):
            pass
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read(65_536)
            assert chunk, "Chromium stopped"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        self._events.append(json.loads(message))
        return self._events[-1]


@contextmanager
def chromium(profile, *more_flags):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--remote-debugging-pipe"]
    flags += [f"--user-data-dir={profile}", *more_flags]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    # It wants its pipes as descriptors 3 and 4.
    command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2', "sh", *flags]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
    ) as process:

        def stop():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        deadline = threading.Timer(600, stop)
        deadline.start()
        try:
            yield Browser(process)
        finally:
            deadline.cancel()
            stop()
