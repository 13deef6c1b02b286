"""Whole rounds: what the coordinator sees, what stays on disk, and who may vanish."""

import random
import stat
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from secagg.crypto.masks import Mask, Masker
from secagg.errors import PeerError, SecAggError
from secagg.protocol.coordinator.exchange import drive
from secagg.protocol.coordinator.round import Round
from secagg.protocol.schemes.masks.unmasking import recover_seeds
from secagg.protocol.wire import Packet
from secagg.storage import disk as disk_store
from secagg.storage.disk import DiskStore
from tests.simulator import Simulator, names

pytestmark = [
    pytest.mark.usefixtures("seeded_scheme"),
    pytest.mark.parametrize("seeded_scheme", ["mask", "mk-ckks"], indirect=True),
]


def on_disk(tmp_path, **more):
    return Simulator(store=lambda who: DiskStore(tmp_path / who), **more)


def looks_uniform(words):
    """A chi-square test on each of the four bytes, at a level of about 1e-10."""
    columns = words.view(np.uint8).reshape(-1, 4).T
    counts = np.array([np.bincount(column, minlength=256) for column in columns])
    return bool((((counts - counts.mean()) ** 2 / counts.mean()).sum(axis=1) < 430).all())


def test_each_upload_still_looks_uniform_once_every_revealed_mask_is_removed():
    updates = [np.full(20_000, value) for value in (1.0, 1.0, 1.0, 1.0, 1.0, 1.0, -10.0)]
    federation = (
        Simulator(7, rule="norm", scheme="mask").begin(updates).drop(5, "sketch").drop(4, "unmask")
    )
    outcome = federation.finish()
    assert list(outcome.excluded) == list(names(5, 6))
    ledger = federation.ledger
    told = {site: said.seeds for site, said in federation.replies("unmask").items()}
    vanished = federation.replies("upload")["site-4"]
    told["site-4"] = recover_seeds(ledger, vanished, federation.replies("recover"))
    known = {frozenset((site, other)): seed for site in told for other, seed in told[site].items()}
    stripped = {}
    for site, reply in federation.received:
        if reply.step == "upload":
            stripped[site] = np.frombuffer(reply.bulk, np.int32).copy()
            mine = {other: known.get(frozenset((site, other))) for other in federation.names}
            Masker(-Mask(s, other < site) for other, s in mine.items() if s).apply(stripped[site])
    assert len(stripped) == 7
    assert all(map(looks_uniform, stripped.values()))
    assert looks_uniform(sum(stripped[site] for site in names(0, 1, 2, 3)))
    # The masks did come off: the accepted uploads, all together, give the plain sum.
    opened = sum(stripped[site] for site in ledger.accepted)
    assert len(set(opened[:20_000])) == 1
    assert not looks_uniform(opened)


def test_every_machine_is_rebuilt_from_disk_before_each_message(tmp_path):
    federation = on_disk(tmp_path, sites=7, rule="norm")
    updates = [np.full(100, value) for value in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0, -90.0)]
    outcome = federation.begin(updates).drop(5, "upload").drop(4, "unmask").finish()
    assert outcome.average.change["x"][0] == 3
    assert list(outcome.excluded) == list(names(5, 6))
    federation.silent.clear()
    assert federation.begin(updates).finish().average.change["x"][0] == 3.5
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o600, 0o700}


@pytest.mark.parametrize("drops", [{}, {2: "upload", 3: "upload"}], ids=["completed", "void"])
def test_a_stored_update_is_private_and_is_erased_when_the_round_ends(drops, tmp_path):
    def holders():
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        return {path for path in files if path.stat().st_size >= 400_000}

    federation = on_disk(tmp_path).begin([np.ones(100_000)] * 5).run_until("upload")
    assert [stat.S_IMODE(path.stat().st_mode) for path in holders()] == [0o600] * 5
    for site, step in drops.items():
        federation.silent[f"site-{site}"] = [step]
    assert (federation.finish().average is None) == bool(drops)
    assert {path.name for path in holders()} <= {"sum"}


def test_an_update_left_by_a_lost_connection_is_erased_when_the_next_round_begins(tmp_path):
    federation = on_disk(tmp_path).begin().drop(0, "upload")
    federation.finish()
    assert (tmp_path / "site-0/update").exists()
    federation.silent.clear()
    federation.begin([np.full(100, np.nan)] + [np.ones(100)] * 4).run_until("upload")
    assert not any((tmp_path / "site-0/update").glob("*"))


def test_an_upload_is_not_repeated_once_it_has_been_erased():
    federation = Simulator().begin().run_until("upload")
    request = federation.request()
    federation.finish()
    with pytest.raises(PeerError, match="has been erased"):
        federation.ask(0, request)


def test_damaged_state_is_an_error_and_not_a_fresh_start(tmp_path):
    federation = on_disk(tmp_path).begin().run_until("upload")
    (tmp_path / "site-0/progress").write_bytes(b"")
    (tmp_path / "site-1/update/change").write_bytes(b"short")
    for site in (0, 1):
        with pytest.raises(SecAggError, match="damaged"):
            federation.ask(site)


def test_the_coordinator_holds_one_upload_beside_the_sum(tmp_path, monkeypatch, seeded_scheme):
    monkeypatch.setattr(disk_store, "_MAPPED_BYTES", 2**40)  # tracemalloc sees no mapped file
    size = 1_000_000
    monkeypatch.setattr("secagg.tensors.pages.LARGE_BYTES", 4 * size)
    federation = on_disk(tmp_path, sites=8).begin([np.ones(size, np.float32)] * 8)
    federation.run_until("upload")
    uploads = {site: federation.ask(site) for site in federation.names}

    class Transport:
        def exchange(self, requests):
            for site, request in requests.items():
                reply = uploads[site] if request.step == "upload" else federation.ask(site, request)
                yield site, replace(reply, bulk=bytes(reply.bulk))

    tracemalloc.start()
    drive(Round(*federation.coordinator), Transport())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (federation.machine().outcome().average.change["x"] == 1).all()
    assert peak < {"mask": 2.5, "mk-ckks": 4}[seeded_scheme] * 4 * size


def test_the_same_replies_in_another_order_give_the_same_bytes():
    updates = list(np.random.default_rng(0).normal(size=(5, 100)))
    results = set()
    for seed in range(3):
        federation = Simulator().begin(updates, [3, 1, 4, 1, 5])
        while (machine := federation.machine()).step:
            replies = [(site, federation.ask(site)) for site in machine.requests()]
            for site, reply in random.Random(seed).sample(replies, len(replies)):  # noqa: S311
                machine.receive(site, reply)
            machine.advance()
        results.add(machine.outcome().average.change["x"].tobytes())
    assert len(results) == 1


def test_a_second_reply_or_one_from_a_stranger_changes_nothing():
    federation = Simulator().begin().run_until("upload")
    federation.machine().receive("site-0", federation.ask(0))
    for address in ("site-0", "stranger"):
        federation.machine().receive(address, Packet("upload", 1, b"junk"))
    outcome = federation.finish()
    assert (outcome.excluded, outcome.average.change["x"][0]) == ({}, 3)


@pytest.mark.parametrize(
    ("step", "failure"),
    [
        ("train", "too few sites: 2 can take part, and the plan needs 3"),
        ("upload", "2 of 5 answered upload, and it takes 4"),
        ("sketch", "2 of 5 answered sketch, and it takes 4"),
        ("confirm", "2 of 5 answered confirm, and it takes 4"),
    ],
)
def test_with_too_few_sites_the_round_is_void_and_nothing_is_unmasked(step, failure):
    federation = Simulator(rule="norm").begin()
    outcome = federation.drop(2, step).drop(3, step).drop(4, step).finish()
    assert outcome.average is None
    assert failure in outcome.failure
    assert "unmask" not in {request.step for _, request in federation.sent}


def test_a_filter_that_leaves_too_few_sites_voids_the_round():
    outcome = Simulator(3, rule="norm").begin([np.full(9, v) for v in (1.0, 1.0, 9.0)]).finish()
    assert outcome.failure == "too few sites: 2 were accepted, and the plan needs 3"


def test_a_site_whose_limits_fail_after_a_dropout_is_left_out_and_the_rest_go_on():
    federation = Simulator()
    federation.change(3, policy=federation.parties["site-3"].policy.replace(min_sites=5))
    outcome = federation.begin().drop(4, "upload").finish()
    assert outcome.average.change["x"][0] == 2
    assert outcome.excluded["site-3"] == "its policy needs 5 sites, and there are 4"


def test_metrics_are_averaged_and_one_that_not_every_site_has_is_left_out():
    metrics = [{"loss": float(i), "recall": [i, 2.0 * i], "odd": 1.0} for i in range(5)]
    metrics[2]["odd"] = float("nan")
    average = Simulator().begin(metrics=metrics).finish().average
    assert average.metrics == {"loss": 2.0, "recall": [2.0, 4.0]}
    assert "'odd' is left out" in average.warnings[0]


@pytest.mark.parametrize("metrics", [{"m": [0.0] * 20_000}, {"m" * 65: 1.0}])
def test_a_site_with_outsized_metrics_says_so(metrics):
    outcome = Simulator().begin(metrics=[{}] * 4 + [metrics]).finish()
    assert "training metric" in outcome.excluded["site-4"]


def test_no_secret_shows_in_the_text_of_what_holds_it():
    federation = Simulator().begin()
    federation.finish()
    seeds = federation.replies("unmask")["site-0"]
    party = federation.parties["site-0"]
    text = f"{seeds!r} {seeds} {party!r} {federation.ledger.state!r} {federation.received[-1]!r}"
    for secret in (seeds.seeds["site-0"], party.key.raw, federation.ledger.state.nonce):
        assert repr(secret)[2:-1] not in text


def test_a_revealed_pair_seed_is_of_no_use_in_another_round():
    federation, seeds = Simulator().drop(4, "upload"), set()
    for _ in range(2):
        federation.begin().finish()
        seeds.add(federation.replies("unmask")["site-0"].seeds["site-4"])
    assert len(seeds) == 2
