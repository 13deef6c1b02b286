"""How a party keeps up with the board: its own bulletin goes up, and the others come down."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from secagg.enrolment import succession
from secagg.enrolment.bulletin_folder import BulletinFolder
from secagg.enrolment.home import Home
from secagg.enrolment.invitation import Link
from secagg.enrolment.jobs import jobs_in
from secagg.enrolment.organisation import open_organisation
from secagg.enrolment.public_files import Bulletin
from secagg.enrolment.trust import held_plan
from secagg.errors import ConfigError, SecAggError
from secagg.protocol.wire import Packet
from secagg.services.board.client import RemoteBoard
from secagg.services.board.contents import Board, Edition, Index
from secagg.services.board.hosting import HostedBoard, Hosting
from secagg.services.events import log_event
from secagg.services.renewal import renew_for_new_plan
from secagg.services.repeating import repeat
from secagg.storage import party_folder as files

POLL_SECONDS = 5.0


def has_board(folder: Path) -> bool:
    return bool(Link.find(folder) or Hosting.find(folder))


@contextmanager
def board_of(folder: Path) -> Iterator[Board]:
    if link := Link.find(folder):
        with closing(RemoteBoard(folder, link)) as remote:
            yield remote
    else:
        yield HostedBoard(folder)


def sync(folder: Path) -> Index:
    """Exchange bulletins with the board, and apply what they say of the folder's plan."""
    hear_own_root(folder)
    try:
        with board_of(folder) as board:
            return _exchange(folder, board)
    finally:
        succession.renew_held(folder)


def hear_own_root(folder: Path, posted: Bulletin | None = None) -> None:
    """A root on the same machine renews itself, and what it says holds here with no carrying."""
    home, copies = Home(folder.absolute().parent), BulletinFolder(folder)
    if home.holds_root_of(folder):
        with open_organisation(home.root) as organisation:
            for copy in (copies.get(organisation.name), posted):
                organisation.catch_up(copy)
            organisation.keep_fresh()
            copies.keep(organisation.bulletin)
    elif posted:
        copies.keep(posted)
    succession.renew_held(folder)


def _exchange(folder: Path, board: Board) -> Index:
    copies, own = BulletinFolder(folder), files.OwnRoot.read(folder / files.OWN_ROOT)
    index = board.index()
    for name, edition in index.bulletins.items():
        wanted = name != own.organisation and edition.outdates(copies.get(name))
        if wanted and (bulletin := board.fetch(name)):
            copies.keep(bulletin)
    if Link.find(folder):
        for name in copies.all().keys() - {own.organisation, *index.bulletins}:
            copies.remove(name)
    mine, listed = copies.get(own.organisation), index.bulletins.get(own.organisation)
    if not mine or listed != Edition.of(mine):
        if listed and (posted := board.fetch(own.organisation)) and posted.key == own.root:
            hear_own_root(folder, posted)
        if mine := copies.get(own.organisation):
            board.post(mine)
    return index


@contextmanager
def following(folder: Path) -> Iterator[None]:
    """Keep up with the folder's board, if it has one, until the block ends."""
    stop, announced = threading.Event(), set[str]()
    if has_board(folder):
        # Two threads, so that a coordinator that stalls one cannot hold back the root's own word.
        for act in (
            lambda: _announce_jobs(folder, sync(folder), announced),
            lambda: hear_own_root(folder),
        ):
            repeat(act, POLL_SECONDS, stop, "board_failed").start()
    try:
        yield
    finally:
        stop.set()


def _announce_jobs(folder: Path, index: Index, announced: set[str]) -> None:
    own = files.OwnRoot.read(folder / files.OWN_ROOT).organisation
    for job in jobs_in(BulletinFolder(folder).all()):
        waiting = own in job.awaited and not job.cancelled_by and job.key not in index.jobs
        if waiting and job.key not in announced:
            announced.add(job.key)
            text = f"{job.proposer} proposes job {job.id}, {job.name}: see `secagg job approve`"
            log_event("job_proposed", text, job=job.id)


def await_first_plan(folder: Path) -> None:
    """Return once a linked folder has a plan. The coordinator's hello can still choose another."""
    if held_plan(folder) or not Link.find(folder):
        return
    name = files.read_party_key(folder)[0]
    log_event("waiting", f"{name} is waiting for a job that every organisation has approved")
    while not any(_takes(folder, job.text) for job in jobs_in(BulletinFolder(folder).all())):
        time.sleep(1)
    renew_for_new_plan(folder)


def _takes(folder: Path, text: bytes) -> bool:
    try:
        succession.take(folder, text)
    except ConfigError:
        return False
    return True


def follow_hello(folder: Path, packet: Packet) -> None:
    """Move on to the plan that a hello opens, whose last signatures may be only seconds old."""
    if succession.plan_opened_by(folder, packet) is None:
        return
    if has_board(folder):
        with suppress(SecAggError):  # what it holds already may do
            sync(folder)
    if succession.follow_hello(folder, packet):
        renew_for_new_plan(folder)
