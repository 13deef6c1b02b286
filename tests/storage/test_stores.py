import os
import subprocess
import sys
import tempfile

import pytest

from secagg.storage import disk
from secagg.storage.disk import BufferedStore, DiskStore


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "MEMORY_BYTES", 10)
    return BufferedStore(DiskStore(tmp_path), ("round",))


def put_whole(store, key, value):
    store.put(key, value)


def put_in_pieces(store, key, value):
    with store.writer(key, len(value)) as write:
        write(value[:2])
        write(value[2:])


def on_disk(folder):
    return {path.name for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("put", [put_whole, put_in_pieces])
def test_a_rounds_values_go_to_disk_only_while_memory_is_full(put, store, tmp_path):
    put(store, "round/a", b"123456")
    put(store, "round/b", b"abcdef")
    assert on_disk(tmp_path) == {"b"}
    put(store, "round/a", b"too long to hold")
    put(store, "round/b", b"ghijkl")
    assert [store.get(f"round/{key}") for key in "ab"] == [b"too long to hold", b"ghijkl"]
    store.erase("round")
    assert [store.get(f"round/{key}") for key in "ab"] == [None, None]
    put(store, "round/c", b"0123456789")
    assert on_disk(tmp_path) == set()


@pytest.mark.parametrize("put", [put_whole, put_in_pieces])
def test_only_lasting_values_are_flushed(put, store, tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", flushed.append)
    put(store, "round/long", b"too long to hold")
    assert not flushed
    put(store, "rounds", b"abc")
    assert flushed
    assert DiskStore(tmp_path).get("rounds") == b"abc"


@pytest.mark.parametrize("size", [3, 99])
def test_a_write_that_fails_leaves_the_old_value(size, store):
    store.put("round/a", b"old")
    with pytest.raises(ZeroDivisionError), store.writer("round/a", size) as write:
        write(1 / 0)
    assert store.get("round/a") == b"old"


@pytest.mark.parametrize("size", [0, 5, 2**20])
def test_a_value_that_was_read_outlives_its_key(size, tmp_path):
    store, value = DiskStore(tmp_path), os.urandom(size)
    store.put("key", value)
    read = store.get("key")
    store.put("key", b"other")
    store.erase("key")
    assert read == value


def test_erasing_removes_what_a_killed_writer_left(tmp_path):
    killed = """
import os, sys
from pathlib import Path
from secagg.storage.disk import DiskStore
with DiskStore(Path(sys.argv[1])).writer("shares", 100_000, durable=False) as write:
    write(bytes(100_000))
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", killed, tmp_path], check=True)
    assert len(list(tmp_path.iterdir())) == 1
    DiskStore(tmp_path).erase("shares")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("expected", [1, 6, 2**20 + 3])
@pytest.mark.parametrize("put", [put_whole, put_in_pieces])
def test_expecting_a_value_takes_no_disk_and_changes_no_value(put, expected, tmp_path):
    store = DiskStore(tmp_path)
    with store.expecting("update/change", expected):
        (room,) = (path.stat() for path in (tmp_path / "update").iterdir())
    assert (room.st_size, room.st_mode & 0o777) == (expected, 0o600)
    with tempfile.TemporaryFile(dir=tmp_path) as sparse:
        sparse.truncate(expected)
        assert room.st_blocks <= os.fstat(sparse.fileno()).st_blocks
    assert store.get("update/change") is None
    put(store, "update/change", b"123456")
    with pytest.raises(PermissionError), store.expecting("update/change", expected):
        raise PermissionError  # training's own, which is not the store's to reword
    assert store.get("update/change") == b"123456"
    store.erase("update/change")
    assert on_disk(tmp_path) == set()


def test_a_worker_forked_while_a_value_is_expected_does_not_keep_its_file(tmp_path):
    forking = """
import os, sys
from pathlib import Path
from secagg.storage.disk import DiskStore
def is_open():
    return any(each.resolve().suffix == ".partial" for each in Path("/proc/self/fd").iterdir())
with DiskStore(Path(sys.argv[1])).expecting("change", 2**20):
    if not os.fork():
        os._exit(is_open())
    assert is_open() and os.wait()[1] == 0
assert not is_open()
"""
    subprocess.run([sys.executable, "-c", forking, tmp_path], check=True)
