import os
import subprocess
import sys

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
