"""The SuperLink, or one site with its SuperNode, as a process that ends with whoever started it."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from pydantic import BaseModel

from secagg.deploy import flower_runtime
from secagg.training.config import Config

LOOPBACK = "127.0.0.1"


class Launch(BaseModel):
    """Flower's own arguments, and for a site what its executor needs."""

    arguments: list[str]
    port: int
    secret: Path  # without which no other process on this machine can take a task
    site_folder: Path | None = None
    config: Config | None = None


def main() -> None:
    launch = Launch.model_validate_json(sys.argv[1])
    _end_after(partial(os.read, sys.stdin.fileno(), 1))
    arguments = [
        *launch.arguments,
        *("--isolation", "process", "--superexec-auth-secret-file", str(launch.secret)),
        *("--host", LOOPBACK, "--port", str(launch.port)),
    ]
    if launch.site_folder is None:
        flower_runtime.run_superlink(arguments)
        return
    app = resolve_name("secagg_clients.app:build")(launch.config, launch.site_folder)
    address = f"{LOOPBACK}:{launch.port}"
    _end_after(partial(flower_runtime.execute_client_app, app, address, launch.secret))
    flower_runtime.run_supernode(arguments)


def _end_after(work: Callable[[], object]) -> None:
    """Do `work` in a thread, and end the process when it returns or fails."""

    def run() -> None:
        try:
            work()
        except Exception:
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=run, daemon=True).start()


if __name__ == "__main__":
    main()
