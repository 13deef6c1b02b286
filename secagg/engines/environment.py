"""An engine's child processes, in an environment in which neither Flower nor Ray calls out."""

import os
import site
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secagg.engines.switches import RAY_BEYOND_LOOPBACK, RAY_DEFAULTS, SWITCHES, THIS_MACHINE
from secagg.errors import SecAggError
from secagg.runs.results import LOG
from secagg.services.control import SECAGG

_WAYS_OUT = {"http_proxy", "https_proxy", "all_proxy", "grpc_proxy", "ray_address"}


def quiet_environment(home: Path, ray: str = THIS_MACHINE) -> dict[str, str]:
    home.mkdir(exist_ok=True)
    # Without this file Ray asks the cloud metadata addresses where it is, whatever the switches.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    kept = {name: value for name, value in os.environ.items() if name.lower() not in _WAYS_OUT}
    homes = {
        "HOME": str(home),
        "FLWR_HOME": str(home / ".flwr"),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
    }
    environment = {**kept, **SWITCHES, **homes}
    if ray == THIS_MACHINE:
        return RAY_DEFAULTS | environment
    del environment[RAY_BEYOND_LOOPBACK]
    if (token := Path.home() / ".ray/auth_token").exists():
        environment.setdefault("RAY_AUTH_TOKEN_PATH", str(token))
    return environment


@contextmanager
def quiet_child(
    arguments: list[str],
    scratch: Path,
    out: Path,
    *,
    own_group: bool = False,
    ray: str = THIS_MACHINE,
) -> Iterator["subprocess.Popen[str]"]:
    """Run a module. Its standard input closes when this process ends, even by SIGKILL."""
    with (
        (out / LOG).open("ab") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", *arguments],
            env=quiet_environment(scratch / "home", ray),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            encoding="utf-8",
            start_new_session=own_group,
        ) as child,
    ):
        yield child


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
