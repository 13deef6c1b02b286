"""Noticing that a site's folder was restored from a backup, which would undo its promises.

After each answer the site copies its counts into a mark, which lies outside its `state/`. A state
that is behind the mark was restored. The mark also names an empty file, its stamp, and the time at
which that was made. No copy keeps that time, so a mark that was itself restored shows too.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from secagg.errors import ConfigError, Declined, logger
from secagg.protocol.party import Party
from secagg.protocol.questions import Answered
from secagg.protocol.site.machine import Progress, latest_progress, start_afresh
from secagg.protocol.store import Store
from secagg.storage.disk import write_private
from secagg.storage.party_folder import POLICY, JsonFile

MARK = "mark"
_COUNTS = "counts.json"
_STAMP = "stamp-"
_OF_PROGRESS = ("run", "round", "begun", "answers", "spent", "uploaded")


class Mark(JsonFile):
    """How far a site has got, and what it has used up. It holds no key or seed."""

    run: bytes = b""
    round: int = 0
    begun: int = 0
    answers: int = 0
    spent: dict[str, float] = {}
    uploaded: bytes = b""
    scalars: int = 0
    stamp: tuple[str, int] | None = None  # its name, and its ctime in nanoseconds

    @classmethod
    def of(cls, store: Store) -> "Mark":
        progress = latest_progress(store)
        counts = {name: getattr(progress, name) for name in _OF_PROGRESS} if progress else {}
        return cls(**counts, scalars=Answered.read(store).scalars)

    @classmethod
    def original(cls, place: Path) -> "Mark | None":
        """Return the mark, unless it is damaged or a copy."""
        try:
            mark = cls.read(place / _COUNTS)
        except ConfigError:
            return None
        stamps = [(each.name, each.stat().st_ctime_ns) for each in place.glob(f"{_STAMP}*")]
        return mark.model_copy(update={"stamp": None}) if mark.stamp in stamps else None

    def place(self, place: Path) -> None:
        """Write it with a new stamp. The old one goes last, so that a crash looks like no copy."""
        old, stamp = list(place.glob(f"{_STAMP}*")), place / f"{_STAMP}{secrets.token_hex(8)}"
        write_private(stamp, b"")
        stamped = self.model_copy(update={"stamp": (stamp.name, stamp.stat().st_ctime_ns)})
        stamped.write(place / _COUNTS)
        for each in old:
            each.unlink()


@contextmanager
def marking(folder: Path, party: Party, store: Store) -> Iterator[None]:
    """Make up for any rollback, let the site answer, and move the mark before the answer leaves."""
    place = folder / (party.policy.mark or MARK)
    with store.lock():
        before = _checked(folder, place, party, store)
    try:
        yield
    finally:
        with store.lock():
            if (now := Mark.of(store)) != before:
                now.place(place)


def _checked(folder: Path, place: Path, party: Party, store: Store) -> Mark | None:
    """Return the mark, or None if it must be written anew."""
    if not (place / _COUNTS).exists():
        return None
    mark, own = Mark.original(place), Mark.of(store)
    if mark is None:
        _catch_up(store, own, own)
        cause = f"{place} is a copy or damaged, so the site may have been restored from a backup"
        if party.plan.privacy or party.policy.has_budget:
            logger.error(
                "secagg: %s. Lower the limits in %s by what it has used since, and delete %s",
                cause,
                folder / POLICY,
                place / _COUNTS,
            )
            raise Declined("its folder was restored, so it cannot tell how much budget is left")
        logger.warning("secagg: %s. It gives up its round, and joins with new keys", cause)
    elif mark.begun > own.begun or mark.answers > own.answers or mark.scalars > own.scalars:
        _catch_up(store, own, mark)
        logger.warning(
            "secagg: the state in %s is older than %s, so it was restored from a backup. The site "
            "takes the counts from there, gives up its round, and joins with new keys",
            folder,
            place,
        )
    return mark


def _catch_up(store: Store, own: Mark, mark: Mark) -> None:
    run, round_ = max((own.run, own.round), (mark.run, mark.round))
    plans = own.spent.keys() | mark.spent.keys()
    progress = Progress(
        run=run,
        round=round_,
        begun=max(own.begun, mark.begun),
        answers=max(own.answers, mark.answers),
        spent={each: max(own.spent.get(each, 0.0), mark.spent.get(each, 0.0)) for each in plans},
        uploaded=max(own.uploaded, mark.uploaded, key=len),
    )
    start_afresh(store, progress)
    Answered.read(store).replace(scalars=max(own.scalars, mark.scalars)).write(store)
