import os
import threading

import numpy as np
import pytest

from secagg.crypto.masks import CHUNK
from secagg.tensors.parallel import Ahead, in_parts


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


def begun(work):
    """Return work that a thread has set about."""
    started = threading.Event()
    ahead = Ahead(lambda: started.set() or work())
    ahead.begin(2**30)
    assert started.wait(60)
    return ahead


def test_a_result_is_given_out_once_since_its_taker_may_change_it():
    ahead = begun(lambda: [threading.current_thread() is threading.main_thread()])
    assert [ahead.take(), ahead.made(), ahead.take()] == [[False], None, [True]]


def test_an_error_in_work_done_ahead_is_raised_to_its_owner():
    with pytest.raises(ZeroDivisionError):
        begun(lambda: 1 / 0).take()


def test_where_no_thread_can_start_the_owner_does_the_work(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Timer, "start", refuse)
    ahead = Ahead(lambda: 7)
    ahead.begin(2**30)
    assert ahead.take() == 7
