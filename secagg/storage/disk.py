"""Writes that survive a crash, and the stores in a folder that only its owner can read."""

import io
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakSet

from filelock import FileLock

from secagg.crypto.hashing import Bytes
from secagg.errors import DiskError
from secagg.protocol.store import Buffer, Write, is_below
from secagg.tensors.parallel import Ahead

PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600
_AS_THE_UMASK_ALLOWS = 0o666
_MAPPED_BYTES = 2**20
_EXPECTING: WeakSet[io.FileIO] = WeakSet()


def _close_expecting() -> None:
    """A worker that training forks would keep these files, and so their secrets, once erased."""
    for file in _EXPECTING:
        file.close()


os.register_at_fork(after_in_child=_close_expecting)


def make_private_folder(path: Path, *, durable: bool = True) -> None:
    if not path.is_dir():
        make_private_folder(path.parent, durable=durable)
        with _writing(path):
            path.mkdir(PRIVATE_FOLDER, exist_ok=True)
            if durable:
                _flush_folder(path.parent)


def folder_lock(folder: Path) -> FileLock:
    # Unlike a bare flock, this is not left held by a worker that training forked.
    return FileLock(folder / ".lock", mode=PRIVATE_FILE)


def private_writer(path: Path) -> AbstractContextManager[Write]:
    return _atomic_writer(path, PRIVATE_FILE)


def write_private(path: Path, *pieces: Bytes) -> None:
    with private_writer(path) as write:
        for piece in pieces:
            write(piece)


def write_public(path: Path, *pieces: Bytes) -> None:
    with _atomic_writer(path, _AS_THE_UMASK_ALLOWS) as write:
        for piece in pieces:
            write(piece)


def copy_public(source: Path, path: Path) -> None:
    with source.open("rb") as file, _atomic_writer(path, _AS_THE_UMASK_ALLOWS) as write:
        while piece := file.read(_MAPPED_BYTES):
            write(piece)


def append(path: Path, data: Bytes, at: int | None = None) -> int:
    """Write at the end, or from `at` on over whatever a crash left. Gives the new length."""
    with _writing(path), path.open("ab") as file:
        if at is not None and at < file.tell():
            file.truncate(at)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        return os.fstat(file.fileno()).st_size


@contextmanager
def _atomic_writer(path: Path, mode: int, *, durable: bool = True) -> Iterator[Write]:
    """Write a file so that a crash leaves either the old one or the whole new one."""
    make_private_folder(path.parent, durable=durable)
    partial = _partial(path)
    with _writing(path):
        handle = os.open(partial, os.O_WRONLY | os.O_CREAT, mode)
        try:
            with os.fdopen(handle, "wb") as file:
                yield file.write
                file.truncate()  # not before, which would give up the pages found by `expecting`
                if durable:
                    file.flush()
                    os.fsync(handle)
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise
        if durable:
            _flush_folder(path.parent)


def _partial(path: Path) -> Path:
    """A fixed name, so that the next write or erasure removes whatever a crash left of a secret."""
    return path.with_name(f".{path.name}.partial")


def _read_through(file: io.FileIO) -> None:
    scrap = bytearray(_MAPPED_BYTES)
    while file.readinto(scrap):
        pass


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DiskError(f"cannot write {path}: {error.strerror}") from None


def _flush_folder(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


class DiskStore:
    """A store with a file for each key. Unless `durable` is off, a write survives a power cut."""

    def __init__(self, root: Path, *, durable: bool = True) -> None:
        self.root = root
        self._durable = durable
        make_private_folder(root)

    def get(self, key: str) -> Bytes | None:
        try:
            with io.FileIO(f"{self.root}/{key}") as file:
                if os.fstat(file.fileno()).st_size < _MAPPED_BYTES:
                    return file.readall()
                # A file is replaced and never rewritten, so what is mapped cannot change.
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except FileNotFoundError:
            return None

    def put(self, key: str, value: Bytes) -> None:
        with self.writer(key, len(value)) as write:
            write(value)

    def writer(self, key: str, size: int, *, durable: bool = True) -> AbstractContextManager[Write]:
        return _atomic_writer(self.root / key, PRIVATE_FILE, durable=durable and self._durable)

    @contextmanager
    def expecting(self, key: str, size: int) -> Iterator[None]:
        """A write spends most of its time finding pages. Reading a sparse file finds them too."""
        path = self.root / key
        make_private_folder(path.parent, durable=False)
        with _writing(path):
            _partial(path).touch(PRIVATE_FILE)
            os.truncate(_partial(path), size)
            file = io.FileIO(_partial(path))
        _EXPECTING.add(file)
        reader = Ahead(lambda: _read_through(file))
        with file:
            try:
                reader.begin_with_training(size)
                yield
            finally:
                reader.made()

    def erase(self, key: str) -> None:
        path = self.root / key
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
            _partial(path).unlink(missing_ok=True)

    def lock(self) -> AbstractContextManager[Any]:
        return folder_lock(self.root)


MEMORY_BYTES = 2**29


class BufferedStore:
    """A store for a coordinator that never resumes, and so need not flush a round's state.

    Keys below `buffered` are held in memory while they fit, and then on disk with no flush.
    """

    def __init__(self, lasting: DiskStore, buffered: tuple[str, ...]) -> None:
        self._lasting = lasting
        self._unflushed = DiskStore(lasting.root, durable=False)
        self._buffered = buffered
        self._held: dict[str, Bytes] = {}
        self._spilled: set[str] = set()  # any others on disk are an earlier run's
        self._room = MEMORY_BYTES

    def get(self, key: str) -> Bytes | None:
        if key in self._held or (key not in self._spilled and self._is_buffered(key)):
            return self._held.get(key)
        return self._lasting.get(key)

    def put(self, key: str, value: Bytes) -> None:
        if disk := self._disk_for(key, len(value)):
            disk.put(key, value)
            self._release(key)
        else:
            self._release(key)
            self._held[key] = value
            self._room -= len(value)

    @contextmanager
    def writer(self, key: str, size: int, *, durable: bool = True) -> Iterator[Write]:
        if disk := self._disk_for(key, size):
            with disk.writer(key, size, durable=durable) as write:
                yield write
            self._release(key)
        else:
            buffer = Buffer(size)
            yield buffer.write
            self.put(key, buffer.value)

    def expecting(self, key: str, size: int) -> AbstractContextManager[None]:
        return nullcontext()

    def erase(self, key: str) -> None:
        for doomed in [each for each in self._held if is_below(each, key)]:
            self._release(doomed)
        self._lasting.erase(key)

    def lock(self) -> AbstractContextManager[Any]:
        return self._lasting.lock()

    def _disk_for(self, key: str, size: int) -> DiskStore | None:
        """Where a new value goes, unless it is held. One that is held hides any on disk."""
        if not self._is_buffered(key):
            return self._lasting
        if size <= self._room:
            return None
        self._spilled.add(key)
        return self._unflushed

    def _is_buffered(self, key: str) -> bool:
        return any(is_below(key, each) for each in self._buffered)

    def _release(self, key: str) -> None:
        self._room += len(self._held.pop(key, b""))
