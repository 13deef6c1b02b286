"""The holder's side of vendor evidence, which leaves the asking to a command of the operator's."""

import os
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from secagg.errors import ConfigError, printable
from secagg.identity.evidence import MAX_EVIDENCE_BYTES, Attester

NONCE_VARIABLE = "SECAGG_NONCE"
COMMAND_SECONDS = 60


class VendorAttester(Attester):
    """Runs the operator's command, which asks the vendor for a token and prints it."""

    def __init__(self, command: Sequence[str]) -> None:
        if isinstance(command, str) or not command:
            raise ConfigError("the vendor command must be a list: a program and its arguments")
        self._command = list(command)

    def attest(self, binding: bytes, challenge: bytes) -> bytes:
        try:
            process = subprocess.Popen(
                self._command,
                env={**os.environ, NONCE_VARIABLE: binding.hex()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                start_new_session=True,  # so that a script's children can be ended with it
            )
        except (OSError, ValueError) as error:
            self._fail(f"cannot be started: {getattr(error, 'strerror', error)}")
        try:
            output = self._collect(process)
        except subprocess.TimeoutExpired:
            self._fail(f"did not finish within {COMMAND_SECONDS} seconds")
        finally:
            _end(process)
        if process.returncode != 0:
            self._fail(f"failed with status {process.returncode}")
        if not output.strip():
            self._fail("printed no token")
        return output

    def _collect(self, process: subprocess.Popen[bytes]) -> bytes:
        deadline = time.monotonic() + COMMAND_SECONDS
        output = b""
        with selectors.DefaultSelector() as selector:
            pipe = selector.register(process.stdout or -1, selectors.EVENT_READ).fd
            while selector.select(deadline - time.monotonic()):
                if not (chunk := os.read(pipe, MAX_EVIDENCE_BYTES)):
                    process.wait(deadline - time.monotonic())
                    return output
                output += chunk
                if len(output) > MAX_EVIDENCE_BYTES:
                    self._fail(f"printed more than {MAX_EVIDENCE_BYTES} bytes")
        raise subprocess.TimeoutExpired(self._command[0], COMMAND_SECONDS)

    def _fail(self, fault: str) -> NoReturn:
        # The arguments stay out of the text: they may hold the key to the vendor's API.
        raise ConfigError(f"the vendor command {printable(self._command[0])} {fault}") from None


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        with suppress(OSError):  # a command that became root cannot be ended, or waited for
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if process.stdout:
        process.stdout.close()
