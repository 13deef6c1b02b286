"""The referee of an experiment, as a process of its own on loopback."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secagg.errors import SecAggError
from secagg.experiments.environment import LOG, quiet_environment


@contextmanager
def referee_process(federation: Path, scratch: Path, out: Path) -> Iterator[str]:
    """Gives its address. Its standard input closes, and so it stops, even if we are killed."""
    serve = ["referee", "serve", str(federation), "--listen=127.0.0.1:0", "--until-stdin-closes"]
    with (
        (out / LOG).open("ab") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "secagg.cli.main", *serve],
            env=quiet_environment(scratch / "home"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        try:
            if not (greeting := process.stdout.readline() if process.stdout else ""):
                raise SecAggError(f"the referee did not start: see {out / LOG}")
            yield greeting.split()[-1]
        finally:
            process.kill()
