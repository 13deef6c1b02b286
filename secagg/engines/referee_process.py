"""The referee of an experiment, as a process of its own on loopback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secagg.engines.environment import SECAGG, quiet_child
from secagg.errors import SecAggError
from secagg.runs.results import LOG


@contextmanager
def referee_process(federation: Path, scratch: Path, out: Path) -> Iterator[str]:
    """Run the referee until the block ends, and yield its address."""
    serve = ["referee", "serve", str(federation), "--listen=127.0.0.1:0"]
    with quiet_child([*SECAGG, *serve], scratch, out) as process:
        try:
            if not (greeting := process.stdout.readline() if process.stdout else ""):
                raise SecAggError(f"the referee did not start: see {out / LOG}")
            yield greeting.split()[-1]
        finally:
            process.kill()
