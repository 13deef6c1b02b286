"""Machines for a test: each has a folder and a network namespace of its own."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

from tests.commands import secagg

BIN = Path(sys.executable).parent
HUB_ADDRESS = "10.9.0.1"


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


class Host:
    def __init__(self, folder, stack, **variables):
        folder.mkdir()
        (folder / "answer").write_text("y\n")
        self.folder, self.log, self._stack = folder, folder / "output", stack
        self._environment = {**os.environ, **variables, "PATH": f"{BIN}:{os.environ['PATH']}"}
        self._holder = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && read _"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        self._holder.stdout.readline()

    def wire_to(self, hub, number):
        name, net = self.folder.name, f"10.9.{number}"
        hub.run(
            f"ip link add {name} type veth peer name uplink netns {self._holder.pid}\n"
            f"ip address add {net}.1/24 dev {name}; ip link set {name} up"
        )
        self.run(
            f"ip address add {net}.2/24 dev uplink; ip link set uplink up\n"
            f"ip route add {HUB_ADDRESS} via {net}.1"
        )

    def start(self, script):
        """Answers yes to any question."""
        command = ["nsenter", "--net", f"--target={self._holder.pid}", "bash", "-ec", script]
        # From a file, since a pipe breaks if the command ends before the answer is written.
        with self.log.open("ab") as log, (self.folder / "answer").open() as yes:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self._environment,
                stdin=yes,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._stack.callback(kill, process)
        return process

    def run(self, script, status=0):
        before = len(self.output())
        assert self.start(script).wait(300) == status, self.output()
        return self.output()[before:]

    def call(self, line):
        """Run a secagg command in this process, which has already loaded PyTorch."""

        def within():  # a thread has a network namespace of its own
            with Path(f"/proc/{self._holder.pid}/ns/net").open() as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
            return secagg(line.removeprefix("secagg "), answer="y\n")

        with chdir(self.folder), ThreadPoolExecutor(1) as thread:
            printed = thread.submit(within).result()
        with self.log.open("a") as log:
            log.write(printed)
        return printed

    def output(self):
        return self.log.read_text() if self.log.exists() else ""


def kill(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
