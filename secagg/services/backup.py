"""A backup of an organisation's folders: all that lasts, and no secret of a run."""

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO, cast

from secagg.errors import ConfigError
from secagg.protocol.site.machine import PROGRESS, latest_progress
from secagg.protocol.store import MemoryStore
from secagg.storage.disk import DiskStore, private_writer
from secagg.storage.party_folder import KEY, ROOT_KEY, STATE
from secagg.validation import reading_file

# The rest of `state/` is a run's. A copy would outlive its erasure, and could turn the run back.
_LASTING = {"answered", "census", "endings", "evidence", "jobs.json", "revocations"}


def back_up(folder: Path, archive: Path) -> list[str]:
    """Write each root's and party's folder that `folder` is or holds, and return their names."""
    folder = folder.resolve()
    owners = [folder] if _has_key(folder) else sorted(filter(_has_key, folder.glob("*/")))
    if not owners:
        raise ConfigError(f"there is no root's or party's folder in {folder}: name one with --dir")
    if archive.exists():
        raise ConfigError(f"{archive} exists: choose another name")
    if inside := [each for each in owners if archive.resolve().is_relative_to(each)]:
        raise ConfigError(f"{archive} would be inside {inside[0]}: put it elsewhere")
    with (
        private_writer(archive) as write,
        tarfile.open(fileobj=cast(BinaryIO, SimpleNamespace(write=write)), mode="w|gz") as tar,
    ):
        for owner in owners:
            for path in _lasting(owner.resolve(), owner.resolve() / STATE):
                _add(tar, path, str(owner.name / path.relative_to(owner.resolve())))
            if counts := _counts(owner):
                entry = tar.gettarinfo(owner / STATE / PROGRESS, f"{owner.name}/{STATE}/{PROGRESS}")
                entry.size = len(counts)
                tar.addfile(entry, io.BytesIO(counts))
    return [each.name for each in owners]


def _has_key(folder: Path) -> bool:
    return (folder / KEY).exists() or (folder / ROOT_KEY).exists()


def _lasting(path: Path, state: Path) -> Iterator[Path]:
    yield path
    if path.is_dir() and not path.is_symlink():
        with reading_file(path):
            entries = sorted(path.iterdir())
        for each in entries:
            if each.suffix != ".partial" and (path != state or each.name in _LASTING):
                yield from _lasting(each, state)


def _add(tar: tarfile.TarFile, path: Path, name: str) -> None:
    with reading_file(path):
        try:
            if path.is_symlink() or not path.is_file():
                tar.addfile(tar.gettarinfo(path, name))
                return
            file = path.open("rb")  # first, since it may be replaced by one of another size
        except FileNotFoundError:  # a running party has just erased it
            return
    with file:
        tar.addfile(tar.gettarinfo(arcname=name, fileobj=file), file)


def _counts(owner: Path) -> bytes | None:
    """Return what a site has used of its budgets, without the round that is open."""
    if not (owner / STATE).is_dir() or not (progress := latest_progress(DiskStore(owner / STATE))):
        return None
    progress.closed().save(copy := MemoryStore(), PROGRESS)
    return bytes(copy.get(PROGRESS) or b"")
