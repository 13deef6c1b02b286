"""A backup brings a party back, and holds no secret of the run during which it was made."""

import shutil
import subprocess
from pathlib import Path

import pytest

from secagg import SecAggError
from secagg.protocol.session import SESSION, Session
from secagg.protocol.site.machine import latest_progress
from secagg.runs.checkpoint import require_same_run
from secagg.storage.party_folder import open_party
from tests.commands import agree, enrol_everyone, secagg
from tests.services.test_state_check import Federation


def restore(folder):
    shutil.rmtree(folder)
    subprocess.run(["tar", "-xzf", Path("backup.tar.gz").absolute()], cwd=folder.parent, check=True)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_restored_site_keeps_its_counts_and_joins_the_run_with_new_keys(tmp_path):
    federation = Federation(tmp_path / "federation")
    federation.excluded()
    _, store = open_party(federation.site)
    secret = Session.load(store, SESSION).half_seed
    assert latest_progress(store).state
    secagg(f"backup backup.tar.gz --dir {federation.site}")
    assert Path("backup.tar.gz").stat().st_mode & 0o077 == 0
    federation.excluded()
    restore(federation.site)
    files = [path for path in federation.site.rglob("*") if path.is_file()]
    assert not any(secret in path.read_bytes() for path in files)
    assert (latest_progress(store).begun, latest_progress(store).state) == (1, None)
    assert (federation.site / "key.json").stat().st_mode & 0o077 == 0
    federation.restart_site()
    assert federation.excluded() == {}


def test_a_restored_coordinator_does_not_turn_its_run_back(tmp_path):
    Federation(tmp_path / "federation").excluded()
    secagg("backup backup.tar.gz --dir federation/coordinator")
    restore(Path("federation/coordinator"))
    with pytest.raises(SecAggError, match="as after a restore from a backup"):
        require_same_run(Path("results/secagg-state"), Path("federation/coordinator"))


def test_every_root_and_party_comes_back_and_nothing_else(tmp_path, monkeypatch):
    enrol_everyone()
    agree()
    Path("data").mkdir()
    before = secagg("status east-root"), secagg("status east")
    assert "wrote east, east-root, hub, north," in secagg("backup backup.tar.gz")
    for line, cause in (
        ("backup.tar.gz", "exists"),
        ("east/backup.tar.gz", "would be inside"),
        ("other.tar.gz --dir data", "no root's or party's folder"),
    ):
        with pytest.raises(SecAggError, match=cause):
            secagg(f"backup {line}")
    monkeypatch.chdir("data")
    subprocess.run(["tar", "-xzf", "../backup.tar.gz"], check=True)
    assert len(list(Path().iterdir())) == 7
    assert (secagg("status east-root"), secagg("status east")) == before
    for name in ("north", "east", "west"):
        secagg(f"org renew {name}-root")
    agree("--set rounds=3")
