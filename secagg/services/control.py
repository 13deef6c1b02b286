"""How commands on the coordinator's machine reach the coordinator, and learn of the current run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import httpx
from filelock import FileLock, Timeout
from pydantic import BaseModel, TypeAdapter

from secagg.enrolment.succession import has_open_session
from secagg.enrolment.trust import held_plan
from secagg.errors import ConfigError, SecAggError
from secagg.runs.checkpoint import STATE as RUN_STATE
from secagg.runs.checkpoint import has_begun
from secagg.runs.results import RoundReport
from secagg.storage.disk import PRIVATE_FILE
from secagg.storage.party_folder import STATE, JsonFile
from secagg.transports.distances import RoundTrip
from secagg.transports.links import LinkReport

LOOPBACK = "127.0.0.1"
SECAGG = ("secagg.cli.main", "--until-stdin-closes")  # as a child that dies with its parent
SECRET_HEADER = "secagg-secret"
PLAN_HEADER = "secagg-plan"
PROBE_ROUTE = "/secagg/probe"
CONNECTIONS_ROUTE = "/secagg/connections"

SERVING = f"{STATE}/serving.lock"
RUNNING = f"{STATE}/running.lock"
CONTROL = f"{STATE}/control.json"
RUN_STATUS = f"{STATE}/run-status.json"

_LOCK_SECONDS = 5  # a process that was just killed may take a moment to let go
_PATIENCE_SECONDS = 600


class Connection(BaseModel):
    """Whether a site's node is connected, and how quickly its key answers."""

    connected: bool
    second_at: float | None  # when its key was last seen on a second connection
    round_trip: RoundTrip | None = None


CONNECTIONS = TypeAdapter(dict[str, Connection])


class Control(JsonFile):
    """The running coordinator's private port, and the secret that opens it."""

    port: int
    secret: str
    page: str | None = None  # the live page's address


class RunStatus(JsonFile):
    """How the latest run stands, for `secagg status` and the metrics."""

    out: Path
    rounds: int
    last: RoundReport | None = None
    links: LinkReport | None = None

    @classmethod
    def find(cls, folder: Path) -> "RunStatus | None":
        return cls.read(folder / RUN_STATUS) if (folder / RUN_STATUS).exists() else None


def is_in_run(folder: Path) -> bool:
    """Return whether the party has a run that is under way, or that can be resumed."""
    if not held_plan(folder):
        return False
    if (run := RunStatus.find(folder)) is None:
        return has_open_session(folder)
    return has_begun(run.out / RUN_STATE)


def holding(lock: Path, otherwise: str) -> AbstractContextManager[object]:
    """Take a lock for a `with` block, or raise a ConfigError that says `otherwise`."""
    try:
        return FileLock(lock, mode=PRIVATE_FILE).acquire(timeout=_LOCK_SECONDS)
    except Timeout:
        raise ConfigError(otherwise) from None


def sole_run(folder: Path) -> AbstractContextManager[object]:
    return holding(folder / RUNNING, f"another run is using the coordinator in {folder}")


def is_held(lock: Path) -> bool:
    try:
        # Whoever else is asking holds the lock too, but only for a moment.
        with FileLock(lock, mode=PRIVATE_FILE).acquire(timeout=0.02, poll_interval=0.005):
            return False
    except Timeout:
        return True


def is_serving(folder: Path) -> bool:
    # A port that a dead coordinator left in the file may since be anyone's.
    return (folder / CONTROL).exists() and is_held(folder / SERVING)


@contextmanager
def coordinator_client(folder: Path) -> Iterator[httpx.Client]:
    if not is_serving(folder):
        raise ConfigError(f"no coordinator is running in {folder}: use `secagg coordinator start`")
    control = Control.read(folder / CONTROL)
    try:
        with httpx.Client(
            base_url=f"http://{LOOPBACK}:{control.port}",
            headers={SECRET_HEADER: control.secret},
            timeout=_PATIENCE_SECONDS,
            trust_env=False,
        ) as client:
            yield client
    except httpx.HTTPError:
        raise SecAggError(
            "the coordinator stopped answering: start it again, then add --resume"
        ) from None


def connections(client: httpx.Client) -> dict[str, Connection]:
    return CONNECTIONS.validate_json(client.get(CONNECTIONS_ROUTE).raise_for_status().content)
