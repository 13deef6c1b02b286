"""What a site does while it trains, and the coordinator while it waits, changes no result."""

import gc
import secrets
import threading
import weakref
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from secagg import InMemoryFederation
from secagg.crypto.masks import CHUNK, sum_of
from secagg.errors import RoundAborted, UpdateError
from secagg.protocol.coordinator import trend
from secagg.protocol.schemes.masks import site
from secagg.protocol.schemes.masks.cover import KeyStreams
from secagg.protocol.site.machine import Progress
from secagg.protocol.site.round import HiddenUpdate
from secagg.protocol.store import MemoryStore
from secagg.protocol.terms import Terms
from secagg.storage import disk
from secagg.tensors import parallel
from tests.simulator import Simulator, name

UPDATES = list(np.random.default_rng(0).standard_normal((5, 2 * CHUNK + 7)))


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(parallel, "_FEWEST_AHEAD", 0)
    monkeypatch.setattr(parallel, "_DURING_TRAINING", range(2**30))
    monkeypatch.setattr(parallel, "_BRIEF_TRAINING", 0)


def callers(monkeypatch, owner, function):
    """Note for each call whether it came from the main thread."""
    calls, real = [], getattr(owner, function)

    def noted(*arguments):
        calls.append(threading.current_thread() is threading.main_thread())
        return real(*arguments)

    monkeypatch.setattr(owner, function, noted)
    return calls


def slow_replies(monkeypatch):
    """No step ends so soon that its work is called off."""
    monkeypatch.setattr(threading.Timer, "cancel", lambda self: None)


def second_round(monkeypatch, draw=sum_of, updates=UPDATES, **plan):
    """Each site trains until its masks are being drawn. Also gives the uses of such masks."""
    federation, begun = Simulator(5, **{"rule": "none"} | plan), threading.Semaphore(0)
    federation.begin(UPDATES).finish()

    def drawing(*arguments):
        begun.release()
        return draw(*arguments)

    def slowly(train):
        return lambda: begun.acquire(timeout=60) and train()

    monkeypatch.setattr(site, "sum_of", drawing)
    federation.begin(updates)
    for each, given in federation.assignments.items():
        federation.assignments[each] = replace(given, train=slowly(given.train))
    return federation, callers(monkeypatch, HiddenUpdate, "on_top_of")


def assert_opens(federation, updates=UPDATES):
    mean = np.mean(updates, axis=0)
    assert federation.finish().average.change["x"] == pytest.approx(mean, abs=1e-3)


@pytest.mark.parametrize("plan", [{}, {"rule": "norm", "judge": "sites"}])
def test_masks_that_are_drawn_during_training_give_the_same_upload(plan, monkeypatch):
    federation, uses = second_round(monkeypatch, **plan)
    first, made_again = federation.ask(0), federation.ask(0)
    assert len(uses) == 1
    assert len(first.bulk) and first.bulk == made_again.bulk
    assert_opens(federation)
    assert len(uses) == 5


def test_if_drawing_fails_the_update_is_still_masked(monkeypatch):
    def fail(masks, size):
        raise MemoryError

    federation, uses = second_round(monkeypatch, fail)
    assert_opens(federation)
    assert not uses


def test_masks_that_were_drawn_for_other_terms_are_not_used(monkeypatch):
    def other_terms(plan, plan_digest, setup):
        return Terms(plan, bytes(32), setup)

    monkeypatch.setattr(site, "Terms", other_terms)
    federation, uses = second_round(monkeypatch)
    assert_opens(federation)
    assert not uses


def test_the_self_seed_does_not_exist_while_the_site_trains(monkeypatch):
    federation, uses = second_round(monkeypatch)
    given, drawn, real = federation.assignments["site-0"], [], secrets.token_bytes
    monkeypatch.setattr(secrets, "token_bytes", lambda size: drawn.append(real(size)) or drawn[-1])
    federation.assignments["site-0"] = replace(
        given, train=lambda: (given.train(), drawn.clear())[0]
    )
    federation.ask(0)
    assert uses
    assert Progress.load(federation.stores["site-0"], "progress").state.self_seed in drawn


def test_pages_for_the_update_are_found_during_training(tmp_path, monkeypatch):
    found, sizes, read = threading.Event(), [], disk._read_through

    def noted(file):
        read(file)
        sizes.append(file.tell())
        found.set()

    def store(party):
        return disk.DiskStore(tmp_path) if party == "site-0" else MemoryStore()

    monkeypatch.setattr(disk, "_read_through", noted)
    federation = Simulator(5, "none", store).begin(UPDATES)
    given = federation.assignments["site-0"]
    federation.assignments["site-0"] = replace(
        given, train=lambda: found.wait(60) and given.train()
    )
    federation.ask(0)
    assert sizes == [UPDATES[0].nbytes]
    assert not list(tmp_path.rglob("*.partial"))
    assert_opens(federation)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def remembering(results, work):
    def remembered(*arguments):
        results.append(weakref.ref(result := work(*arguments)))
        return result

    return remembered


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("factor", [1000, np.nan])
def test_a_site_that_does_not_upload_keeps_no_masks_and_no_thread(factor, monkeypatch):
    drawn, threads = [], threading.active_count()
    updates = [factor * each for each in UPDATES]
    federation, uses = second_round(monkeypatch, remembering(drawn, sum_of), updates)
    with suppress(UpdateError):
        federation.ask(0)
    assert [each() for each in drawn] == [None]
    assert not uses and threading.active_count() <= threads


@pytest.mark.usefixtures("no_collector")
def test_a_round_that_is_given_up_keeps_no_sum(monkeypatch):
    sums = []
    slow_replies(monkeypatch)
    monkeypatch.setattr(KeyStreams, "add_up", remembering(sums, KeyStreams.add_up))
    with pytest.raises(RoundAborted):
        InMemoryFederation(5, filter="none").aggregate(
            UPDATES, drop=dict.fromkeys(range(3), "confirm")
        )
    assert [each() for each in sums] == [None]


def test_a_round_that_takes_the_long_way_draws_new_masks(monkeypatch):
    updates = [*UPDATES[:4], UPDATES[4] * 1000]
    federation, uses = second_round(monkeypatch, updates=updates)
    federation.sent.clear()
    assert_opens(federation, updates)
    assert "upload" in [request.step for to, request in federation.sent if to == name(0)]
    assert len(uses) == 4


def test_after_brief_training_no_masks_are_drawn_twice(monkeypatch):
    monkeypatch.setattr(parallel, "_BRIEF_TRAINING", 600)
    federation, draws = Simulator(5, "none"), callers(monkeypatch, site, "sum_of")
    for _ in range(2):
        assert_opens(federation.begin(UPDATES))
    assert not draws


@pytest.mark.parametrize("scheme", ["mask", "mk-ckks"])
@pytest.mark.parametrize("judge", ["coordinator", "sites"])
@pytest.mark.parametrize("drop", [{}, {1: "confirm"}])
def test_the_coordinators_mean_is_the_same_to_the_last_bit(scheme, judge, drop, monkeypatch):
    slow_replies(monkeypatch)

    def means():
        federation = InMemoryFederation(5, scheme=scheme, judge=judge)
        updates = [*UPDATES[:4], -50 * UPDATES[4]]
        results = [federation.aggregate(updates, drop=each) for each in ({}, drop)]
        return [(each.mean.tobytes(), list(each.excluded)) for each in results]

    ahead = means()
    monkeypatch.setattr(parallel, "_FEWEST_AHEAD", 2**30)
    assert ahead == means()
    assert 4 in ahead[-1][1]


def test_the_coordinator_adds_and_sketches_while_it_waits(monkeypatch):
    federation = InMemoryFederation(5, judge="coordinator")
    federation.aggregate(UPDATES)
    slow_replies(monkeypatch)
    sums = callers(monkeypatch, KeyStreams, "add_up")
    sketches = callers(monkeypatch, trend, "_scaled_trends")
    federation.aggregate(UPDATES)
    assert sums == sketches == [False]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize(("factor", "rejected"), [(1, []), (-5, [4])])
def test_uploads_are_added_while_a_jury_sits_and_again_if_it_rejects(factor, rejected, monkeypatch):
    slow_replies(monkeypatch)
    sums, held, updates = [], [], [*UPDATES[:4], UPDATES[4] * factor]
    add_up = remembering(sums, KeyStreams.add_up)

    def noted(*arguments):
        held.extend(each for each in sums if each() is not None)
        return add_up(*arguments)

    monkeypatch.setattr(KeyStreams, "add_up", noted)
    result = InMemoryFederation(5, filter="norm", judge="sites").aggregate(updates)
    assert list(result.excluded) == rejected
    assert result.mean == pytest.approx(np.mean(updates[: 5 - len(rejected)], axis=0), abs=1e-3)
    assert (len(sums), held) == (1 + len(rejected), [])
