"""Letting go of a mapped file's pages."""

import mmap

import numpy as np
import psutil
import pytest

from secagg.tensors.pages import let_go, read_once

SIZE = 2**23 + 5


@pytest.fixture
def path(tmp_path):
    np.ones(SIZE, np.int32).tofile(tmp_path / "ones")
    return tmp_path / "ones"


def mapped(path, access):
    with path.open("rb") as file:
        return np.frombuffer(memoryview(mmap.mmap(file.fileno(), 0, access=access))[4:], np.int32)


def resident(path):
    return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))


def test_a_vector_that_is_read_once_does_not_stay_in_memory(path):
    words = mapped(path, mmap.ACCESS_READ)
    assert sum(words[span].sum() for span in read_once(words)) == SIZE - 1
    assert resident(path) < words.nbytes / 4
    assert words.sum() == SIZE - 1
    assert resident(path) >= words.nbytes


def test_changes_to_a_private_mapping_are_not_dropped(path):
    words = mapped(path, mmap.ACCESS_COPY)
    words += 1
    let_go(words)
    assert (words == 2).all()
