import json
import tarfile
import time
from pathlib import Path

import pytest

from secagg.protocol.party import Party

DAY = 86_400


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Unpack an archive in the working folder, set the clock by its age, and return its facts."""

    def unpack(name, days_later=1):
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # since 3.11.4
            archive.extractall(tmp_path)
        monkeypatch.chdir(tmp_path)
        facts = json.loads(Path("facts.json").read_text())
        _set_clock(monkeypatch, facts["made"] + days_later * DAY)
        return facts

    return unpack


def _set_clock(monkeypatch, now):
    real, ahead = time.time, now - time.time()

    def clock():
        return real() + ahead

    # A party's default clock was bound when its class was made.
    defaults = tuple(clock if each is real else each for each in Party.__init__.__defaults__)
    monkeypatch.setattr(Party.__init__, "__defaults__", defaults)
    monkeypatch.setattr(time, "time", clock)
