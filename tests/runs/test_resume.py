"""A run that is cut off at any write goes on in the same round, and ends with the same model."""

import itertools
import json
import os
import shutil

import pytest

from secagg import SecAggError
from secagg.config.loading import find_config, load_config
from secagg.engines.local_grid import LocalGrid
from secagg.experiments.runner import run_config
from secagg.protocol.coordinator.directory import start_run
from secagg.reports.auditing import audit
from secagg.runs.checkpoint import SPARE_LOG, STATE
from secagg.storage.audit_files import mend_audit_log
from secagg.storage.party_folder import open_party
from secagg.training.torch_trainer import TorchTrainer
from tests.simulator import SEEDED_SCHEMES

SMALL = ["engine=inprocess", "sites=4", "rounds=2", "training.steps=2", "model.hidden=[]"]


@pytest.fixture(autouse=True, params=SEEDED_SCHEMES, scope="module")
def scheme(request):
    SMALL.append(f"aggregation.scheme={request.param}")
    yield
    SMALL.pop()


class Crash(BaseException):
    pass


def config(*overrides):
    return load_config(find_config("quickstart"), [*SMALL, *overrides])


def run(settings, out, resume=False):
    return run_config(settings, out, lambda report: None, resume=resume)


def crash_after(writes, monkeypatch):
    """Let that many more files be replaced, and then cut the run off."""
    left, replace = itertools.count(writes, -1), os.replace

    def counted(source, target):
        if next(left) == 0:
            raise Crash
        replace(source, target)

    monkeypatch.setattr(os, "replace", counted)


def run_with_crashes(settings, out, monkeypatch):
    """Set-up starts over when it is cut off, so it is given time to finish."""
    for attempt in range(100):
        with monkeypatch.context() as patch:
            crash_after(6 + attempt % 5 if (out / STATE / "config.json").exists() else 200, patch)
            try:
                return run(settings, out, resume=True), attempt
            except Crash:
                continue
    pytest.fail("the run never finished")


def test_crashes_everywhere_change_nothing(tmp_path, monkeypatch):
    settings = config("filter.rule=none")
    alone = run(settings, tmp_path / "alone")
    resumed, crashes = run_with_crashes(settings, tmp_path / "cut", monkeypatch)
    assert crashes > 10
    assert resumed == alone
    assert (tmp_path / "cut/model.safetensors").read_bytes() == (
        tmp_path / "alone/model.safetensors"
    ).read_bytes()
    assert not (tmp_path / "cut" / STATE).exists()
    # A crash during `leave` loses the closing words that were given, so it need not say "whole".
    findings = list(audit(tmp_path / "cut", receipts=[tmp_path / "cut/receipts"]))
    assert ": 2 rounds, ending with model" in findings[-1]


def test_strikes_survive_crashes_and_count_once(tmp_path, monkeypatch):
    settings = config("filter.rule=norm", "rounds=3", "filter.quarantine.strikes=2")
    summary, _ = run_with_crashes(settings, tmp_path, monkeypatch)
    reasons = [round_.excluded["site-3"].split()[0] for round_ in summary.rounds]
    assert reasons == ["update", "update", "in"]
    assert "until round 8" in summary.rounds[2].excluded["site-3"]


@pytest.fixture(scope="module")
def stopped_once(scheme, tmp_path_factory):
    def stop(report):
        raise Crash

    with pytest.raises(Crash):
        run_config(config(), out := tmp_path_factory.mktemp("unfinished"), stop)
    return out


@pytest.fixture
def unfinished(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path, dirs_exist_ok=True)


def test_a_round_whose_sum_was_opened_is_not_trained_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(TorchTrainer, "evaluate", lambda *_: (_ for _ in ()).throw(Crash))
        with pytest.raises(Crash):
            run(config("rounds=1"), tmp_path)
    monkeypatch.setattr(TorchTrainer, "train", lambda *_, **__: pytest.fail("trained again"))
    assert run(config("rounds=1"), tmp_path, resume=True).status == "completed"


def test_an_unfinished_run_is_neither_overwritten_nor_resumed_with_other_settings(unfinished):
    with pytest.raises(SecAggError, match="add --resume"):
        run(config(), unfinished)
    with pytest.raises(SecAggError, match="seed: this run began with 0, and cannot go on with 1"):
        run(config("seed=1"), unfinished, resume=True)
    finished = run(config("aggregation.timeout=9"), unfinished, resume=True)
    assert run(config(), unfinished, resume=True) == finished


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-5],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b"site-0", b"site-1"),
        lambda data: b"",
    ],
)
def test_a_damaged_checkpoint_is_named_and_a_whole_spare_saves_the_run(unfinished, damage):
    path, spare = (unfinished / STATE / f"{name}.safetensors" for name in ("checkpoint", "spare"))
    before, whole = (unfinished / "summary.json").read_bytes(), spare.read_bytes()
    for each in (path, spare):
        each.write_bytes(damage(whole))
    with pytest.raises(SecAggError, match=r"checkpoint\.safetensors is damaged"):
        run(config(), unfinished, resume=True)
    assert (unfinished / "summary.json").read_bytes() == before
    spare.write_bytes(whole)
    first, second = run(config(), unfinished, resume=True).rounds
    assert first.model_dump() == json.loads(before)["rounds"][0]
    assert f"{path} was damaged: going on after round 1" in second.warnings[0]
    assert "whole: 2 rounds" in list(audit(unfinished))[-1]


def test_without_its_checkpoint_a_run_does_not_open_earlier_rounds_again(tmp_path):
    def stop_in_round_two(report):
        if report.round == 2:
            raise Crash

    with pytest.raises(Crash):
        run_config(config("rounds=3"), tmp_path, stop_in_round_two)
    before = (tmp_path / "model.safetensors").read_bytes()
    for name in ("checkpoint", "spare"):
        (tmp_path / STATE / f"{name}.safetensors").unlink()
    with pytest.raises(SecAggError, match="checkpoint is missing or older"):
        run(config("rounds=3"), tmp_path, resume=True)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_a_node_that_goes_away_is_listed_and_the_run_goes_on(tmp_path, monkeypatch):
    everyone = LocalGrid.get_node_ids

    def lose_the_first_node(report):
        monkeypatch.setattr(LocalGrid, "get_node_ids", lambda grid: everyone(grid)[1:])

    summary = run_config(config("attack.count=0"), tmp_path, lose_the_first_node)
    assert summary.rounds[1].status == "completed"
    assert summary.rounds[1].excluded == {"site-0": "vanished: it is not connected"}


def test_a_site_that_was_accepted_need_not_come_back_for_its_round_to_count(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        monkeypatch.setattr("secagg.transports.flower.coordinator._ARRIVAL_SECONDS", 0)
        patch.setattr(TorchTrainer, "evaluate", lambda *_: (_ for _ in ()).throw(Crash))
        with pytest.raises(Crash):
            run(config("rounds=1"), tmp_path)
    everyone = LocalGrid.get_node_ids
    monkeypatch.setattr(LocalGrid, "get_node_ids", lambda grid: everyone(grid)[1:])
    (round_,) = run(config("rounds=1"), tmp_path, resume=True).rounds
    assert (round_.accepted, list(round_.excluded)) == (["site-0", "site-1", "site-2"], ["site-3"])


def test_the_evidence_against_a_liar_outlives_the_runs_keys(tmp_path):
    run(config("attack.name=false-sketch", "aggregation.scheme=mask"), tmp_path)
    assert {path.name for path in tmp_path.glob("evidence/*/*")} == {"statements", "upload-site-3"}


@pytest.mark.parametrize("name", [f"{STATE}/.checkpoint.safetensors", ".summary.json"])
def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(unfinished, name):
    (unfinished / f"{name}.partial").symlink_to("/dev/full")
    with pytest.raises(SecAggError, match=r"cannot write \S+: No space left on device"):
        run(config(), unfinished, resume=True)
    assert run(config(), unfinished, resume=True).status == "completed"
    lines = (unfinished / "links.jsonl").read_text().splitlines()
    assert [json.loads(line)["round"] for line in lines] == [1, 2]


def test_a_run_does_not_go_on_with_the_state_of_a_later_one(unfinished):
    start_run(*open_party(unfinished / STATE / "federation/coordinator"))
    with pytest.raises(SecAggError, match="has begun another run"):
        run(config(), unfinished, resume=True)


def test_the_server_dies_in_round_seven(tmp_path, monkeypatch):
    settings, kept, trained = config("rounds=8", "attack.count=0"), [], []

    def crash_soon_after_six(report):
        kept.append(report)
        if report.round == 6:
            crash_after(12, patch)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        run_config(settings, tmp_path, crash_soon_after_six)
    train = TorchTrainer.train
    monkeypatch.setattr(TorchTrainer, "train", lambda *a: trained.append(a[3]) or train(*a))
    assert run(settings, tmp_path, resume=True).rounds[:6] == kept
    assert set(trained) == {7, 8}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text.replace(b"training 1", b"training 9"),
        lambda text: b"".join(text.splitlines(True)[1:]),
        lambda text: text[:-8000],
        lambda text: text[:-100] + bytes(99) + b"\n",
    ],
    ids=["emptied", "changed", "beheaded", "cut", "zeroed"],
)
def test_a_run_goes_on_with_a_damaged_audit_log_only_from_a_whole_spare(unfinished, damage):
    log, spare = unfinished / "audit.jsonl", unfinished / STATE / SPARE_LOG
    damaged = damage(whole := log.read_bytes())
    for each in (log, spare):
        each.write_bytes(damaged)
    with pytest.raises(SecAggError, match=r"audit\.jsonl is damaged"):
        run(config(), unfinished, resume=True)
    assert log.read_bytes() == damaged
    spare.write_bytes(whole)
    assert f"{log} was damaged" in run(config(), unfinished, resume=True).rounds[1].warnings[0]
    assert log.read_bytes().startswith(whole)
    assert (unfinished / "audit.jsonl.damaged").read_bytes() == damaged
    assert "whole: 2 rounds" in list(audit(unfinished, receipts=[unfinished / "receipts"]))[-1]


@pytest.mark.parametrize("name", ["audit.jsonl", f"{STATE}/{SPARE_LOG}"])
def test_a_log_that_is_deleted_during_the_run_does_not_take_its_copy_along(tmp_path, name):
    with pytest.raises(SecAggError, match="was cut or deleted during the run"):
        run_config(config(), tmp_path, lambda report: (tmp_path / name).unlink())
    run(config(), tmp_path, resume=True)
    assert "whole: 2 rounds" in list(audit(tmp_path))[-1]


def test_a_damaged_spare_is_made_anew_and_never_replaces_the_log(unfinished):
    whole, spare = (unfinished / "audit.jsonl").read_bytes(), unfinished / STATE / SPARE_LOG
    party, _ = open_party(unfinished / STATE / "federation/coordinator")
    for damaged in (whole[:-100], whole.replace(b"training 1", b"training 10")):
        spare.write_bytes(damaged)
        mend_audit_log(party, unfinished / "audit.jsonl", spare, pytest.fail)
        assert spare.read_bytes() == whole


def test_a_record_that_a_crash_cut_short_is_written_again(unfinished):
    with (unfinished / "audit.jsonl").open("ab") as log:
        log.write(b'{"record":{"format":1,"prev')
    run(config(), unfinished, resume=True)
    assert "whole: 2 rounds" in list(audit(unfinished))[-1]


@pytest.mark.parametrize("strategy", ["FedAvgM", "FedYogi"])
def test_a_strategys_state_and_the_sampling_survive_a_crash(tmp_path, strategy):
    def stop(report):
        raise Crash

    settings = config("filter.rule=none", f"strategy.name={strategy}", "strategy.fraction=0.75")
    with pytest.raises(Crash):
        run_config(settings, tmp_path / "cut", stop)
    alone = run(settings, tmp_path / "alone")
    assert run(settings, tmp_path / "cut", resume=True) == alone
    assert [(len(each.accepted), each.excluded) for each in alone.rounds] == [(3, {})] * 2
    plain = config("filter.rule=none", "strategy.fraction=0.75")
    assert run(plain, tmp_path / "plain").model_sha256 != alone.model_sha256


def test_crashes_among_the_tallies_change_nothing(tmp_path, monkeypatch):
    settings = config(
        "filter.rule=none", "data.name=table", "sites=3", "rounds=1", "attack.count=0"
    )
    resumed, _ = run_with_crashes(settings, tmp_path / "cut", monkeypatch)
    assert resumed == run(settings, tmp_path / "alone")
    assert ": 4 rounds, ending with model" in list(audit(tmp_path / "cut"))[-1]


def test_simulated_dropouts_and_stragglers_are_listed(tmp_path):
    faults = ("faults.dropouts=0.15", "faults.stragglers=0.25", "attack.count=0")
    rounds = run(config(*faults, "sites=8", "rounds=3", "filter.rule=none"), tmp_path).rounds
    reasons = " ".join(why for each in rounds for why in (*each.excluded.values(), *each.warnings))
    assert "late: a simulated straggler" in reasons and "vanished: a simulated dropout" in reasons
