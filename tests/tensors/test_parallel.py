import os

import numpy as np
import pytest

from secagg.crypto.masks import CHUNK
from secagg.tensors.parallel import in_parts


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 3)


@pytest.mark.parametrize("size", [1, CHUNK, CHUNK + 1, 7 * CHUNK + 5])
def test_the_parts_cover_each_word_once_and_begin_with_a_chunk(size):
    parts, visits = [], np.zeros(size, int)
    in_parts(size, parts.append)
    for part in parts:
        visits[part] += 1
    assert set(visits) == {1}
    assert {part.start % CHUNK for part in parts} == {0}


def test_an_error_in_another_thread_is_not_lost():
    with pytest.raises(ZeroDivisionError):
        in_parts(3 * CHUNK, lambda part: 1 / (part.start - CHUNK))
